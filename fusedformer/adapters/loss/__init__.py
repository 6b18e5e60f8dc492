"""A language model's training loss, computed from the hidden states so that the logits never exist."""
