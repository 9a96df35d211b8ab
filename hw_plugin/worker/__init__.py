"""What vLLM calls in the process that holds the model: the worker, its runner and its sampler."""
