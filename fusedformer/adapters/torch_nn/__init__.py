"""Fused subclasses of the Transformer classes of torch.nn."""
