"""Textbook PyTorch ops and model: slow, plain, and sharing no arithmetic with what they check."""

from fusedformer.reference.blocks import attention_block, feed_forward_block
from fusedformer.reference.loss import beam_step, cross_entropy, linear_cross_entropy
from fusedformer.reference.model import (
    DecoderOnlyTransformer,
    EncoderOnlyTransformer,
    NonAutoregressiveTransformer,
    Transformer,
)
from fusedformer.reference.ops import add_layer_norm, add_rms_norm, attention, feed_forward, varlen_attention
from fusedformer.reference.positions import embed, rope
from fusedformer.reference.torch_nn import TorchTransformer

__all__ = [
    "DecoderOnlyTransformer",
    "EncoderOnlyTransformer",
    "NonAutoregressiveTransformer",
    "TorchTransformer",
    "Transformer",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "attention_block",
    "beam_step",
    "cross_entropy",
    "embed",
    "feed_forward",
    "feed_forward_block",
    "linear_cross_entropy",
    "rope",
    "varlen_attention",
]
