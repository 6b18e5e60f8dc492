"""Textbook PyTorch ops and model: slow, plain, and sharing no arithmetic with what they check."""

from fusedformer.reference.ops import add_layer_norm, add_rms_norm, attention, feed_forward, varlen_attention

__all__ = ["add_layer_norm", "add_rms_norm", "attention", "feed_forward", "varlen_attention"]
