"""Encodes an image a slice of time at a go, between steps, so that other requests keep flowing."""
