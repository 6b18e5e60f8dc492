"""What only transformers has: its attention interface, its RoPE functions and its KV caches."""
