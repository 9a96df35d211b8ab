"""Settings, activation, refusals, slow paths, and what the plugin relies on in vLLM."""
