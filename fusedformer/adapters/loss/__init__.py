"""A language model's training loss, computed from the hidden states so that the logits never exist."""

from fusedformer.adapters.old_pickles import Forgotten

LossAdapter = Forgotten  # pickles of 0.2.0 look for it here
