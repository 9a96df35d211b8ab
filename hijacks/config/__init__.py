"""Cuts into how vLLM reads its arguments and builds its configuration."""
