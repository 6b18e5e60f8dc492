"""Autocast, applied once at an op's entry."""

import contextlib
from typing import Any, overload

import torch
from torch import Tensor


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """Return the dtype of matmuls on this tensor's device, if autocast is on there."""
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which a matmul on `tensor` runs."""
    return tensor.dtype if tensor.dtype == torch.float64 else autocast_dtype(tensor) or tensor.dtype


def autocast_inputs(*inputs: Any) -> tuple[Any, ...]:
    """Cast as autocast does for a matmul. What is not a float tensor is left to the input checks."""
    dtype = autocast_dtype(inputs[0]) if isinstance(inputs[0], Tensor) else None
    if dtype is None:
        return inputs
    return tuple(value.to(dtype) if _is_castable(value) else value for value in inputs)


def _is_castable(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return a scope for a torch path that has chosen its dtypes itself."""
    if autocast_dtype(tensor) is None:
        return contextlib.nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)


@overload
def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor: ...
@overload
def cast(tensor: None, dtype: torch.dtype) -> None: ...
def cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Return `tensor.to(dtype)`, or None for None. It spares the call where it would change nothing."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
