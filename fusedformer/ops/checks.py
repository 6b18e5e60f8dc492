"""Input checks that both backends share. Every message names the op, the argument and the cause."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_tensor(
    op: str,
    name: str,
    tensor: object,
    *,
    dtypes: Collection[torch.dtype] = FLOAT_DTYPES,
    shape: Sequence[int | str] | None = None,
    device: torch.device | None = None,
) -> None:
    """Require a tensor of one of `dtypes`, on `device`. A string in `shape` names an axis of any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        expected = " or ".join(dict.fromkeys(str(dtype) for dtype in dtypes))
        raise TypeError(f"{op}: {name} has dtype {tensor.dtype}, expected {expected}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{op}: {name} is on {tensor.device}, but the other inputs are on {device}")
    if shape is not None and not _fits(tensor.shape, shape):
        expected = ", ".join(str(size) for size in shape)
        raise ValueError(f"{op}: {name} has shape {list(tensor.shape)}, expected [{expected}]")


def _fits(actual: Sequence[int], expected: Sequence[int | str]) -> bool:
    if len(actual) != len(expected):
        return False
    for size, wanted in zip(actual, expected, strict=True):
        if not isinstance(wanted, str) and size != wanted:
            return False
    return True


def check_rows(op: str, name: str, tensor: Tensor) -> None:
    """Require a floating-point [..., width] tensor."""
    check_tensor(op, name, tensor)
    if tensor.dim() == 0 or tensor.shape[-1] == 0:
        raise ValueError(f"{op}: {name} has shape {list(tensor.shape)}, expected [..., width] with width > 0")


def check_probability(op: str, name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{op}: {name} must be between 0 and 1, not {value}")


def check_choice(op: str, name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{op}: {name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_values(op: str, holds: Tensor, problem: str) -> None:
    """Require a condition on tensor contents: an error on the CPU, an assertion with no sync on a GPU."""
    if holds.is_cpu and not torch.compiler.is_compiling():
        if not holds.all():
            raise ValueError(f"{op}: {problem}")
    else:
        torch._assert_async(holds.all(), f"{op}: {problem}")
