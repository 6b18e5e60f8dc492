"""What the logits are, in terms of the hidden states, after each of the uses that the fused loss knows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Formula(NamedTuple):
    """`scale * linear(hidden)`, or with a soft cap `cap * tanh(scale * linear(hidden))`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    cap: float | None = None


# A rule takes a formula, the result of a use, and the use's other arguments. It returns that result's formula, if any.
Rule = Callable[[Formula, Tensor, tuple[Any, ...]], Formula | None]


def _reshape(formula: Formula, result: Tensor, arguments: tuple[Any, ...]) -> Formula | None:
    hidden, weight, bias, scale, cap = formula
    if result.dim() < 2 or result.shape[-1] != weight.shape[0] or any(isinstance(x, torch.dtype) for x in arguments):
        return None
    return Formula(hidden.reshape(*result.shape[:-1], hidden.shape[-1]), weight, bias, scale, cap)


def _cast(formula: Formula, result: Tensor, arguments: tuple[Any, ...]) -> Formula | None:
    """The caller sees to it that no use makes the dtype narrower."""
    return formula if result.device == formula.hidden.device else None


def _slice(formula: Formula, result: Tensor, arguments: tuple[Any, ...]) -> Formula | None:
    hidden, weight, bias, scale, cap = formula
    parts = arguments[0] if isinstance(arguments[0], tuple) else arguments
    if not all(part is ... or isinstance(part, slice) for part in parts):
        return None
    reaches_classes = len(parts) >= hidden.dim() or any(part is ... for part in parts)
    if reaches_classes and parts[-1] is not ... and parts[-1] != slice(None):
        return None
    return Formula(hidden[parts], weight, bias, scale, cap)


def _multiply(formula: Formula, result: Tensor, arguments: tuple[Any, ...]) -> Formula | None:
    hidden, weight, bias, scale, cap = formula
    if not _is_positive(arguments[0]):
        return None
    if cap is None:
        return Formula(hidden, weight, bias, scale * arguments[0])
    return Formula(hidden, weight, bias, scale, cap * arguments[0])


def _divide(formula: Formula, result: Tensor, arguments: tuple[Any, ...]) -> Formula | None:
    return _multiply(formula, result, (1 / arguments[0],)) if _is_positive(arguments[0]) else None


def _is_positive(number: object) -> bool:
    return isinstance(number, int | float) and 0 < number < math.inf


def _add(formula: Formula, result: Tensor, arguments: tuple[Any, ...]) -> Formula | None:
    """A bias for each class, as BART adds one."""
    hidden, weight, bias, scale, cap = formula
    other, classes = arguments[0], weight.shape[0]
    if type(other) not in (Tensor, nn.Parameter, nn.Buffer) or other.shape not in ((classes,), (1, classes)):
        return None
    if scale != 1 or cap is not None or other.dtype != weight.dtype:
        return None
    return Formula(hidden, weight, other.flatten() + (0 if bias is None else bias))


def _tanh(formula: Formula, result: Tensor, arguments: tuple[Any, ...]) -> Formula | None:
    hidden, weight, bias, scale, cap = formula
    return Formula(hidden, weight, bias, scale, 1.0) if cap is None else None


RULES: dict[Any, Rule] = {
    **dict.fromkeys((Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten), _reshape),
    **dict.fromkeys((Tensor.float, Tensor.to, Tensor.contiguous), _cast),
    **dict.fromkeys((Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul), _multiply),
    **dict.fromkeys((Tensor.div, Tensor.__truediv__, torch.div), _divide),
    **dict.fromkeys((Tensor.add, Tensor.__add__, torch.add), _add),
    **dict.fromkeys((Tensor.tanh, torch.tanh), _tanh),
    Tensor.__getitem__: _slice,
}
