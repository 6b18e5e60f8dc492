"""Whether an op treats each token alone. An op that is not listed here does not."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch

from fusedformer.adapters.observing.graph import Node, Value, leaves
from fusedformer.adapters.observing.sizes import BATCH, LENGTH, OTHER, Primes, Symbolic

CASTS = {"to", "float", "double", "half", "bfloat16", "type", "type_as", "contiguous", "clone"}
RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"}
TRANSPOSES = {"transpose", "permute", "t", "T", "mT", "swapaxes", "movedim", "expand", "expand_as", "broadcast_to"}

_ELEMENTWISE = CASTS | {
    *("dropout", "where", "masked_fill", "copy", "fill", "zero", "uniform", "bernoulli", "detach", "data"),
    *("gelu", "silu", "mish", "elu", "leaky_relu", "softplus", "hardtanh", "relu6", "log_sigmoid", "hardswish"),
    *("bool", "long", "int", "invert", "and", "or", "floordiv", "rsub", "requires_grad", "changed through a view"),
    *("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like", "one_hot"),
    *("view_as_complex", "view_as_real"),
}
_CONSTANTS = {"zeros", "ones", "empty", "full", "new_zeros", "new_ones", "new_empty", "new_full"}
_OF_LAST_AXIS = {"linear", "layer_norm", "rms_norm", "embedding"}
_MATMULS = {"matmul", "mm", "bmm", "addmm", "einsum"}
_REDUCTIONS = {"mean", "sum", "var", "std", "amax", "amin", "max", "min", "norm", "linalg_vector_norm", "linalg_norm"}
_RESIZES = _REDUCTIONS | {"argmax", "logsumexp", "unbind", "select", "stack", "repeat", "repeat_interleave", "pad"}
# Each with the position and the default of its `dim`
_ALONG_AN_AXIS = {
    **dict.fromkeys(("softmax", "log_softmax", "cumsum", "gather", "scatter", "scatter_add", "narrow"), (1, None)),
    **dict.fromkeys(("sort", "argsort", "glu"), (1, -1)),
    **dict.fromkeys(("chunk", "split", "tensor_split", "split_with_sizes"), (2, 0)),
    "cat": (1, 0),
    "topk": (2, -1),
    "normalize": (2, 1),
}


def token_axes(shape: Sequence[int], primes: Primes) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size and any(size % prime == 0 for prime in primes.values())]


def count_lengths(value: Value, primes: Primes) -> int:
    """1 for a tensor with a row for each token; 2 for one with an entry for each pair, such as a mask."""
    return len(token_axes(value.shape, lengths_among(primes)))


def lengths_among(primes: Primes) -> Primes:
    return {name: prime for name, prime in primes.items() if name in (LENGTH, OTHER)}


def treats_tokens_alone(node: Node, primes: Primes) -> bool:
    """Whether each token's result depends on that token alone, and not on its place, the batch size or the length."""
    operands = [value for value in node.operands if token_axes(value.shape, primes)]
    results = [value for value in node.results if token_axes(value.shape, primes)]
    has_sizes = bool(leaves((node.args, node.kwargs), Symbolic))
    name = node.name
    if name == "write_cache" or not (operands or results or has_sizes):
        return True
    if name in _CONSTANTS or (name in CASTS and not token_axes(node.operands[0].shape, primes)):
        return True
    if (
        not operands
        or len(results) < len(node.results)
        or any(count_lengths(x, primes) != 1 for x in operands + results)
    ):
        return False
    if name in RESHAPES:
        strides = _token_strides(operands[0].shape, primes)
        return strides is not None and strides == _token_strides(results[0].shape, primes)
    if name in TRANSPOSES:
        return True
    if name in ("getitem", "setitem"):
        return _takes_whole_tokens(node.args[0].shape, node.args[1], primes)
    if has_sizes:
        return False
    if name in _ELEMENTWISE or _is_pointwise(name) or (name in ("max", "min") and len(node.operands) == 2):
        return True
    if any(_token_sizes(value, primes) != _token_sizes(operands[0], primes) for value in operands + results):
        return False
    if name in _OF_LAST_AXIS:
        is_one_axis = name not in ("layer_norm", "rms_norm") or len(node.argument(1, "normalized_shape")) == 1
        last = len(results[0].shape) - 1
        return is_one_axis and operands == node.operands[:1] and last not in token_axes(results[0].shape, primes)
    if name in _ALONG_AN_AXIS:
        position, default = _ALONG_AN_AXIS[name]
        axis = node.argument(position, "dim", node.kwargs.get("axis", default))
        shape = operands[0].shape
        return isinstance(axis, int) and axis % len(shape) not in token_axes(shape, primes)
    return name in _RESIZES or (name in _MATMULS and len(operands) == 1)


@functools.cache
def _is_pointwise(name: str) -> bool:
    op: Any = getattr(torch.ops.aten, name, None)
    overloads = op.overloads() if hasattr(op, "overloads") else ()
    return name not in _REDUCTIONS and any(torch.Tag.pointwise in getattr(op, each).tags for each in overloads)


def _token_sizes(value: Value, primes: Primes) -> list[int]:
    return [value.shape[axis] for axis in token_axes(value.shape, primes)]


def _token_strides(shape: Sequence[int], primes: Primes) -> dict[str, int] | None:
    """How many elements lie between two tokens, and two sequences. None if a length is merged with features."""
    strides = {}
    for axis in token_axes(shape, primes):
        size = shape[axis]
        after = math.prod(shape[axis + 1 :])
        for name, prime in primes.items():  # the batch comes first, as it does in a merged axis
            if size % prime == 0:
                size //= prime
                strides[name] = size * after
                if name != BATCH and size != 1:
                    return None
    return strides


def _takes_whole_tokens(shape: Sequence[int], index: Any, primes: Primes) -> bool:
    tokens: Collection[int] = token_axes(shape, primes)
    indices = [item for item in (index if isinstance(index, tuple) else (index,)) if item is not None]
    if not tokens:  # a look-up in a table
        return not leaves(index, Symbolic)
    if Ellipsis in indices:
        position = indices.index(Ellipsis)
        indices[position : position + 1] = [slice(None)] * (len(shape) - len(indices) + 1)
    for axis, item in enumerate(indices):
        if axis in tokens:
            if item != slice(None):
                return False
        elif not isinstance(item, int | slice) or leaves(item, Symbolic):
            return False
    return True
