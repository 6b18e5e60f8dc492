"""The adapters of norms, MLPs, attention and whole layers, on padded tokens."""
