"""Attention, and what the blocks, the model and the adapters use of it on input that they have checked."""

from fusedformer.kernels.attn.call import Inputs, Options, unstack
from fusedformer.ops.attn.drop_in import torch_is_faster
from fusedformer.ops.attn.function import attend, runs_kernels
from fusedformer.ops.torch_path.attention.padded import attention_weights

__all__ = ["Inputs", "Options", "attend", "attention_weights", "runs_kernels", "torch_is_faster", "unstack"]
