"""Attention, and what the blocks, the model and the adapters use of it on input that they have checked."""

from fusedformer.kernels.attn.interface import Gradients, Inputs, Options, Wanted, unstack
from fusedformer.ops.attn.arguments import Sizes, Window, checked_options
from fusedformer.ops.attn.function import (
    LARGEST_HEAD,
    attend,
    attention_backward,
    attention_forward,
    for_kernels,
    runs_kernels,
)
from fusedformer.ops.attn.routes import torch_is_faster
from fusedformer.ops.torch_path.attention.padded import attention_weights

__all__ = [
    "LARGEST_HEAD",
    "Gradients",
    "Inputs",
    "Options",
    "Sizes",
    "Wanted",
    "Window",
    "attend",
    "attention_backward",
    "attention_forward",
    "attention_weights",
    "checked_options",
    "for_kernels",
    "runs_kernels",
    "torch_is_faster",
    "unstack",
]
