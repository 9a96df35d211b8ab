"""Cuts into the KV and encoder connectors."""
