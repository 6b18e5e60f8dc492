"""Adapters for the Transformer classes of torch.nn."""
