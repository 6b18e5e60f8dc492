"""Dropout, add and norm modules as one kernel, or called in turn where that would skip something."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.adapters.adapter import STOCK_CLASSES
from fusedformer.adapters.conditions import is_bare, is_plain
from fusedformer.ops.norm import add_layer_norm, add_rms_norm

Dropout = nn.Module | float
"""A dropout module, or the rate that holds for this call."""


class NormSettings(NamedTuple):
    """What a fused norm's `norm_settings(x, dtype)` returns for rows like `x` that are summed in `dtype`."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centred: bool
    out_dtype: torch.dtype
    shape: tuple[int, ...]


def dropout_rate(dropout: Dropout) -> float | None:
    """None if the module has to be called."""
    if not isinstance(dropout, nn.Module):
        return dropout
    if type(dropout) is not nn.Dropout or not is_bare(dropout):
        return None
    return dropout.p if dropout.training else 0.0


def drop(dropout: Dropout, x: Tensor) -> Tensor:
    if isinstance(dropout, nn.Module):
        return dropout(x)
    return F.dropout(x, dropout) if dropout else x


def norm_obstacle(norm: nn.Module) -> str | None:
    """Why a block must call this norm as a module, if it must."""
    if type(norm) not in STOCK_CLASSES or not hasattr(norm, "norm_settings"):
        return "the norm is not a fused one"
    return None if is_bare(norm) else "the norm has hooks"


def run_norm_kernel(
    norm: Any, x: Tensor, residual: Tensor | None = None, rate: float = 0.0, return_sum: bool = False
) -> Any:
    """What `add_layer_norm` or `add_rms_norm` gives with a fused norm's settings, or None if they do not fit `x`."""
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    weight, bias, eps, centred, out_dtype, shape = norm.norm_settings(x, dtype)
    if x.shape[-1:] != shape or (residual is not None and residual.shape != x.shape):
        return None
    for tensor in (x, residual, weight, bias):
        if tensor is not None and not (is_plain(tensor) and _can_meet(x.dtype, tensor.dtype)):
            return None
    if centred:
        return add_layer_norm(
            x, residual, weight, bias, eps=eps, dropout_p=rate, return_sum=return_sum, out_dtype=out_dtype
        )
    return add_rms_norm(x, residual, weight, eps=eps, dropout_p=rate, return_sum=return_sum, out_dtype=out_dtype)


def _can_meet(first: torch.dtype, second: torch.dtype) -> bool:
    return first == second or (torch.float32 in (first, second) and torch.float64 not in (first, second))


def add_and_norm(norm: nn.Module, x: Tensor, residual: Tensor, dropout: Dropout, return_sum: bool = False) -> Any:
    """`norm(dropout(x) + residual)`, and with `return_sum` that sum too."""
    rate = dropout_rate(dropout)
    if rate is None:
        x, rate = drop(dropout, x), 0.0
    if norm_obstacle(norm) is None:
        result = run_norm_kernel(norm, x, residual, rate, return_sum)
        if result is not None:
            return result
    summed = residual + drop(rate, x)
    return (norm(summed), summed) if return_sum else norm(summed)
