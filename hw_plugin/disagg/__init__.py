"""Serving on several instances: routing by rank, and moving KV caches between them."""
