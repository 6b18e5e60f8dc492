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


class Rotation:
    """Turns feature i and i + D / 2 of each head, as a pair, by an angle that grows with the position."""

    def __init__(self, positions: Tensor, head_size: int, dtype: torch.dtype) -> None:
        angles = _angles(positions, head_size, dtype)[:, None]
        cos, sin = angles.cos(), angles.sin()
        self._cos, self._sin = torch.cat([cos, cos], 2), torch.cat([-sin, sin], 2)

    def __call__(self, heads: Tensor) -> Tensor:
        """For [T, H, D] queries or keys."""
        return torch.addcmul(heads * self._cos, heads.roll(heads.shape[2] // 2, 2), self._sin).to(heads.dtype)
