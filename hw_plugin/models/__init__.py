"""Model families that vLLM does not have."""
