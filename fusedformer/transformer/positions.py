"""Sinusoidal and rotary positions, computed from the positions themselves so that length has no limit."""

import torch
from torch import Tensor

from fusedformer.ops.precision import at_least_fp32

_LONGEST_WAVE = 10_000.0


def _angles(positions: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    exponents = torch.arange(0, width, 2, device=positions.device, dtype=at_least_fp32(dtype)) / -width
    return positions[:, None] * _LONGEST_WAVE**exponents


def sinusoids(positions: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """[T, width], with sines in the even columns and cosines in the odd."""
    angles = _angles(positions, width, dtype)
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)[:, :width].to(dtype)


def rotations(positions: Tensor, head_size: int, dtype: torch.dtype) -> Tensor:
    """[T, 2, D]: the factors of a head's features, and of their partners."""
    angles = _angles(positions, head_size, dtype)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos, -sin, sin], 1).unflatten(1, (2, head_size))


def rotate(heads: Tensor, turns: Tensor) -> Tensor:
    """Turn feature i and i + D / 2 of [T, H, D] queries or keys, as a pair, by their `rotations`."""
    cos, sin = turns.chunk(2, 1)
    return torch.addcmul(heads * cos, heads.roll(heads.shape[2] // 2, 2), sin).to(heads.dtype)
