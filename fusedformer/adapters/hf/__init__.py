"""Adapters for Hugging Face models. Only imported once transformers is."""
