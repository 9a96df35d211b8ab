"""Cuts into the engine core and its scheduler."""
