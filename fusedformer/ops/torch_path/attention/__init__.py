"""Attention's torch path. Packed batches become padded ones, and long padded ones are cut into blocks."""
