"""Settings, slow paths, what a configuration says of its model, and what we rely on in vLLM."""
