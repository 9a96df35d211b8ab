"""Cuts into the API server and the engine's clients."""
