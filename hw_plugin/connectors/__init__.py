"""What leaves the engine: KV for another instance or a store, and encoder outputs."""
