"""Cuts into how vLLM starts its processes and talks to them."""
