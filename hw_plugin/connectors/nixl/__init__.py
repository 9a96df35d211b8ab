"""Prefill and decode on separate instances, through vLLM's NIXL connectors."""
