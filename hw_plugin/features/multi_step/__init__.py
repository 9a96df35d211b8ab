"""Multi-step decoding: several forward passes for one step of the scheduler."""
