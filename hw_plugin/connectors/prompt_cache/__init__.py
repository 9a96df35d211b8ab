"""The prompt cache on disk, as a backend of vLLM's OffloadingConnector."""
