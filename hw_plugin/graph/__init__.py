"""Captures a forward pass by running it, and replays it with no Python between layers."""
