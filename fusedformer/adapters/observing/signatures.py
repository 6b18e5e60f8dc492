"""The kind of a call: all that code can tell about its arguments, but their values, batch size and lengths."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.adapters.observing.graph import Argument
from fusedformer.adapters.observing.sizes import BATCH, LENGTH, OTHER, ROWS
from fusedformer.adapters.refusal import Refusal
from fusedformer.ops.support.precision import autocast_dtype

Arguments = dict[int | str, Any]
"""A call's arguments: the positional ones by their index, the others by their keyword."""
Kinds = tuple[tuple[int | str, Any], ...]
"""The same keys, each with the kind of its argument: see `Signature`."""

_KINDS_KEPT = 64
_CONSTANTS = (type(None), bool, str, float)
_TOKEN_AXES = {0: (), 1: (LENGTH,), 2: (BATCH, LENGTH), 3: (BATCH, LENGTH, ROWS)}


class Signature(NamedTuple):
    """Each argument is a constant, or a tuple that begins with its kind. They are plain, since each call makes them.

    ("tensor", shape, dtype, requires_grad), ("int",), ("cache", has_cross_attention), ("tuple", *items) and
    ("dict", *(key, item)). A shape holds the name of each size that counts tokens.
    """

    arguments: Kinds
    device: torch.device
    autocast: torch.dtype | None
    grad_enabled: bool


def remember(findings: dict[Any, Any], key: object, finding: Any) -> None:
    """Keep what was found for a kind of call. Code that makes ever new kinds pushes out the oldest."""
    findings[key] = finding
    for old in list(findings)[:-_KINDS_KEPT]:
        findings.pop(old, None)


def arguments_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    arguments: Arguments = dict(enumerate(args))
    arguments.update(kwargs.items())
    return arguments


def call_with(function: Callable[..., Any], arguments: Arguments) -> Any:
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    return function(*args, **{key: value for key, value in arguments.items() if isinstance(key, str)})


def signature_of(arguments: Arguments, first: int | str, token_shape: Sequence[int] | None = None) -> Signature:
    """`first` is the key of the tokens, [..., width]. If they are packed or ids, `token_shape` is [batch, length]."""
    x = arguments[first]
    leading = x.shape[:-1] if token_shape is None else token_shape
    if len(leading) not in _TOKEN_AXES:
        raise Refusal(f"its input has {x.dim()} axes")
    width = (operator.index(x.shape[-1]),) if x.is_floating_point() else ()
    tokens = "tensor", _TOKEN_AXES[len(leading)] + width, x.dtype, x.requires_grad
    kinds = [(key, tokens if key == first else _kind(value, leading)) for key, value in arguments.items()]
    return Signature(tuple(kinds), x.device, autocast_dtype(x), torch.is_grad_enabled())


def _kind(value: Any, leading: Sequence[int]) -> Any:
    cls = type(value)
    if cls in _CONSTANTS:
        return value
    if isinstance(value, Tensor):
        return "tensor", _named_shape(value, leading), value.dtype, value.requires_grad
    if cls is int:
        return ("int",)
    if cls is tuple or cls is list:
        return "tuple", *[_kind(item, leading) for item in value]
    if cls is dict:
        return "dict", *[(key, _kind(item, leading)) for key, item in value.items()]
    if hasattr(value, "get_seq_length"):
        from fusedformer.adapters.huggingface.caches import has_cross_attention

        return "cache", has_cross_attention(value)
    raise Refusal(f"it was given a {cls.__name__}")


def _named_shape(tensor: Tensor, leading: Sequence[int]) -> tuple[int | str, ...]:
    """Guesses which axes count tokens, from the usual layouts. If it is wrong, the observation fails."""
    shape: list[Any] = list(tensor.shape)
    rank = len(shape)
    if len(leading) == 2 and rank:
        batch, length = leading
        is_float = tensor.is_floating_point()
        lengths: Sequence[int] = ()
        if rank == 4:  # a mask or a bias
            lengths = 2, 3
        elif rank == 3:  # the memory, RoPE's tables, or a matrix of positions
            lengths = (1,) if is_float else (1, 2)
        elif rank == 2:
            lengths = (1,) if shape[0] in (1, batch) else ()
        elif rank == 1 and not is_float:  # positions, or the offsets of documents
            lengths = (0,)
        for axis in lengths:
            if shape[axis] == length:
                shape[axis] = LENGTH
            elif shape[axis] != 1 or rank == 3:
                shape[axis] = OTHER
        if rank > 1 and lengths and shape[0] == batch:
            shape[0] = BATCH
    return tuple([size if isinstance(size, str) else operator.index(size) for size in shape])


def build_arguments(signature: Signature, make: Callable[[Argument, tuple[Any, ...]], Any]) -> Arguments:
    """Arguments of this kind. `make(place, kind)` gives each tensor, int and cache."""

    def build(path: tuple[int | str, ...], kind: Any) -> Any:
        if not isinstance(kind, tuple):
            return kind
        if kind[0] == "tuple":
            return tuple(build((*path, index), item) for index, item in enumerate(kind[1:]))
        if kind[0] == "dict":
            return {key: build((*path, key), item) for key, item in kind[1:]}
        return make(Argument(path), kind)

    return {key: build((key,), kind) for key, kind in signature.arguments}
