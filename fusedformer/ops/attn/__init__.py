"""Attention: padded, packed and cached entry points over one Function and one torch path."""
