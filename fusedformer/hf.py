"""Importing this lets Hugging Face models load with `attn_implementation="fusedformer"`."""

from fusedformer.adapters.hf.attention import NAME

__all__ = ["NAME"]
