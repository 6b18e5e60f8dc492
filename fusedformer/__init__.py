"""Fused Transformer kernels for PyTorch, and a thin Transformer built on them."""

import importlib
from typing import TYPE_CHECKING, Any

from fusedformer.kernels.calls import Linear, Norm
from fusedformer.ops.attn.cached import decode_attention
from fusedformer.ops.attn.drop_in import scaled_dot_product_attention
from fusedformer.ops.attn.packed import varlen_attention
from fusedformer.ops.attn.padded import attention
from fusedformer.ops.beams import beam_step
from fusedformer.ops.blocks import attention_block, feed_forward_block
from fusedformer.ops.embedding import embed
from fusedformer.ops.feed_forward import feed_forward
from fusedformer.ops.loss import cross_entropy, linear_cross_entropy
from fusedformer.ops.norm import add_layer_norm, add_rms_norm
from fusedformer.ops.rotary import rope
from fusedformer.ops.support.backends import backend
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.graphed_step import GraphedStep
from fusedformer.transformer.model import Transformer
from fusedformer.transformer.non_autoregressive import NonAutoregressiveTransformer
from fusedformer.transformer.packing import Capacity, Packed
from fusedformer.transformer.variants import DecoderOnlyTransformer, EncoderOnlyTransformer

if TYPE_CHECKING:
    from fusedformer import nn, optim, reference, testing
    from fusedformer.adapters.swapping import restore, swap
    from fusedformer.training.trainer.start import train_translator as train_translator
    from fusedformer.training.translator import Translator as Translator

__version__ = "0.3.0"
__all__ = [
    "Capacity",
    "DecoderOnlyTransformer",
    "EncoderOnlyTransformer",
    "GraphedStep",
    "Linear",
    "NonAutoregressiveTransformer",
    "Norm",
    "Packed",
    "Transformer",
    "TransformerConfig",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "attention_block",
    "backend",
    "beam_step",
    "cross_entropy",
    "decode_attention",
    "embed",
    "feed_forward",
    "feed_forward_block",
    "linear_cross_entropy",
    "nn",
    "optim",
    "reference",
    "restore",
    "rope",
    "scaled_dot_product_attention",
    "swap",
    "testing",
    "varlen_attention",
]

_LAZY_MODULES = ("nn", "optim", "reference", "testing")
# These need the `train` extra, so `__all__` leaves them out.
_TRAIN_EXTRA = {"Translator": "translator", "train_translator": "trainer.start"}


def load_swapped_module(stock: type, adapters: Any) -> Any:
    """What the pickle of a swapped module calls. It keeps this name in every release."""
    return importlib.import_module("fusedformer.adapters.swapping").load_module(stock, adapters)


def __getattr__(name: str) -> Any:
    if name in _TRAIN_EXTRA:
        return getattr(importlib.import_module(f"fusedformer.training.{_TRAIN_EXTRA[name]}"), name)
    if name in ("restore", "swap"):
        return getattr(importlib.import_module("fusedformer.adapters.swapping"), name)
    if name in _LAZY_MODULES:
        return importlib.import_module(f"fusedformer.{name}")
    raise AttributeError(f"module 'fusedformer' has no attribute {name!r}")
