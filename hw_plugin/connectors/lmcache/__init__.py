"""LMCache on our paged cache."""
