"""Sinusoidal positions, and rotary ones (RoPE; Su et al., 2021), from tables that grow at need."""

from collections.abc import Callable

import torch
from torch import Tensor

from fusedformer.ops.support.precision import at_least_fp32
from fusedformer.transformer.batch import Batch
from fusedformer.transformer.config import TransformerConfig

_LONGEST_WAVE = 10_000.0
_SHORTEST_TABLE = 256

Encoding = Callable[[Tensor, int, torch.dtype], Tensor]

# Never dropped, since a CUDA graph may read one. Lengths double, so all together take twice the longest's memory.
_tables: dict[tuple[Encoding, int, int, torch.dtype, torch.device], Tensor] = {}


def _angles(positions: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    exponents = torch.arange(0, width, 2, device=positions.device, dtype=at_least_fp32(dtype)) / -width
    return positions[:, None] * _LONGEST_WAVE**exponents


def sinusoids(positions: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Return [T, width], with sines in the even columns and cosines in the odd."""
    angles = _angles(positions, width, dtype)
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)[:, :width].to(dtype)


def _rotations(positions: Tensor, head_size: int, dtype: torch.dtype) -> Tensor:
    """Return [T, 2, head_size / 2]: cosines and sines."""
    angles = _angles(positions, head_size, dtype)
    return torch.stack([angles.cos(), angles.sin()], 1)


def table_of(encoding: Encoding, length: int, width: int, like: Tensor) -> Tensor:
    """Return the encoding of at least `length` positions, for activations like these."""
    dtype = at_least_fp32(like.dtype)
    device = like.device
    if torch.compiler.is_compiling() or type(like) not in (Tensor, torch.nn.Parameter):
        return encoding(torch.arange(length + 1, device=device), width, dtype)
    length = max(1 << int(length).bit_length(), _SHORTEST_TABLE)
    key = encoding, length, width, dtype, device
    if key in _tables:
        return _tables[key]
    with torch.inference_mode(False):  # training may use it later
        table = encoding(torch.arange(length, device=device), width, dtype)
    if like.is_cuda:
        if torch.cuda.is_current_stream_capturing():  # it holds nothing until that graph is replayed
            return table
        torch.cuda.current_stream(device).synchronize()  # other streams may read it
    return _tables.setdefault(key, table)


def rope_for(config: TransformerConfig, batch: Batch, like: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the cosines and sines that rotate each token's queries and keys, if positions are rotary."""
    if config.positions != "rotary":
        return None
    table = table_of(_rotations, batch.max_length, config.head_size, like)
    cos, sin = table.index_select(0, batch.positions()).unbind(1)
    return cos, sin
