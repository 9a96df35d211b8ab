"""The engine core: the scheduler, and the order of its policies."""
