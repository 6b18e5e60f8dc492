"""Input checks that both backends share. Every message names the op, the argument and the cause."""

import operator
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from fusedformer import _torch_compat

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDEX_DTYPES = (torch.int64, torch.int32)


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
    for axis, wanted in enumerate(expected):  # noqa: SIM110 (on every call; a generator is twice as slow)
        if type(wanted) is not str and actual[axis] != wanted:
            return False
    return True


def check_broadcasts(op: str, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    sizes = zip(tensor.shape[::-1], shape[::-1], strict=False)
    if tensor.dim() > len(shape) or any(size != 1 and size != whole for size, whole in sizes):
        raise ValueError(f"{op}: {name} has shape {list(tensor.shape)}, which does not broadcast to {list(shape)}")


def check_rows(op: str, name: str, tensor: Tensor) -> None:
    """Require a floating-point [..., width] tensor."""
    check_tensor(op, name, tensor)
    if tensor.dim() == 0 or tensor.shape[-1] == 0:
        raise ValueError(f"{op}: {name} has shape {list(tensor.shape)}, expected [..., width] with width > 0")


def check_seed(op: str, seed: Tensor, device: torch.device) -> None:
    check_tensor(op, "seed", seed, dtypes=(torch.int64,), device=device)
    if seed.numel() == 0:
        raise ValueError(f"{op}: seed is empty")


def check_constant(op: str, name: str, value: object) -> None:
    """Refuse a tensor in the place of a number: it would get no gradient, and a later change would be missed."""
    if value is not None and type(value) is not float and isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a number, not a tensor, which would get no gradient")


def check_probability(op: str, name: str, value: float) -> None:
    check_constant(op, name, value)
    if not 0 <= value <= 1:
        raise ValueError(f"{op}: {name} must be between 0 and 1, not {value}")


def check_choice(op: str, name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{op}: {name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_values(op: str, holds: Tensor, problem: str) -> None:
    """Require a condition on tensor contents: an error on the CPU, an assertion with no sync on a GPU."""
    if holds.is_cpu and not torch.compiler.is_compiling():
        if not holds.all():
            raise ValueError(f"{op}: {problem}")
    else:
        _torch_compat.assert_on_device(holds.all(), f"{op}: {problem}")


def check_integer(op: str, name: str, value: object, least: int, most: int | None = None) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least or (most is not None and value > most):
        span = f"from {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{op}: {name} must be an int {span}, not {value!r}")


def check_offsets(op: str, names: tuple[str, str, str], offsets: Tensor, row_count: int, longest: int) -> None:
    """Require the offsets of packed sequences. `names` are those of the offsets, the rows and the longest length."""
    offsets_name, rows_name, longest_name = names
    if not offsets.is_cpu or torch.compiler.is_compiling():  # one assertion, in few launches
        is_valid = offsets.diff().clamp(0, longest).cumsum(0).clamp(max=row_count) == offsets[1:]
        check_values(op, is_valid, f"{offsets_name} must rise from 0, within {rows_name}, by at most {longest_name}")
        return
    on_host = offsets.tolist()
    lengths = list(map(operator.sub, on_host[1:], on_host))
    if on_host[0] != 0 or min(lengths, default=0) < 0:
        raise ValueError(f"{op}: {offsets_name} must start at 0 and never fall")
    if on_host[-1] > row_count:
        raise ValueError(f"{op}: {offsets_name} ends beyond the rows of {rows_name}")
    if max(lengths, default=0) > longest:
        raise ValueError(f"{op}: {longest_name} is less than the longest sequence")
