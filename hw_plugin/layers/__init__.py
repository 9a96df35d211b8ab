"""Puts vLLM's layers on our kernels, through vLLM's own hooks."""
