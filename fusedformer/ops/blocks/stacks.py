"""A fused block's projections: casting them on the way in, and their gradients on the way back."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.calls import Linear
from fusedformer.ops.projections import cast_and_stack, column_sums, common_dtype, matmul

Tensors = dict[str, Any]


class Stack(NamedTuple):
    """Projections of one source whose outputs lie side by side, such as Q, K and V. Tensors go by their names."""

    name: str
    weights: tuple[str, ...]
    biases: tuple[str, ...]  # all or none
    widths: tuple[int, ...]
    must_join: bool  # into one weight, since the outputs have to share a buffer

    def saved_weights(self, saved: Tensors) -> list[Tensor]:
        return [saved[self.name]] if self.name in saved else [saved[name] for name in self.weights]

    def source_gradient(
        self, grad: Tensor, saved: Tensors, dtype: torch.dtype, add: Tensor | None = None, in_place: bool = False
    ) -> Tensor:
        """`grad @ weights + add`, where `grad` is that of the outputs. `in_place` overwrites `add`."""
        weights = self.saved_weights(saved)
        parts = [grad] if len(weights) == 1 else grad.split_with_sizes(self.widths, 1)
        for part, weight in zip(parts, weights, strict=True):
            add, in_place = matmul(part, weight, dtype, add, in_place), True
        assert add is not None
        return add


def add_stack(tensors: Tensors, projections: dict[str, Linear], join: bool = False) -> Stack:
    """Enter the projections' parameters in `tensors`."""
    weights, biases = zip(*projections.values(), strict=True)
    has_bias = any(bias is not None for bias in biases)
    stack = _stack(tuple(projections), has_bias, tuple([weight.shape[0] for weight in weights]), join)
    tensors.update(zip(stack.weights, weights, strict=True))
    for name, weight, bias in zip(stack.biases, weights, biases, strict=False):
        tensors[name] = weight.new_zeros(len(weight)) if bias is None else bias
    return stack


@functools.lru_cache(maxsize=256)
def _stack(names: tuple[str, ...], has_bias: bool, widths: tuple[int, ...], join: bool) -> Stack:
    biases = tuple(f"{name}.bias" for name in names if has_bias)
    return Stack("+".join(names), tuple(f"{name}.weight" for name in names), biases, widths, join and len(names) > 1)


def prepare(
    stacks: Sequence[Stack], tensors: Tensors, activations: Sequence[str], dtype: torch.dtype
) -> tuple[Tensors, dict[str, list[Linear]], Tensors]:
    """Bring all that a matmul reads to `dtype`, in one launch.

    Returns `tensors` with the `activations` cast, each stack's projections for forward, and the weights for backward.
    A stack that is copied becomes one weight. Backward keeps that only if it is a cast, as autocast would.
    """
    groups: dict[str, Sequence[str]] = {
        name: (name,) for name in activations if name in tensors and tensors[name].dtype != dtype
    }
    for_backward = {}
    for stack in stacks:
        is_cast = any(tensors[name].dtype != dtype for name in stack.weights)
        if is_cast or stack.must_join:
            groups[stack.name] = stack.weights
            if stack.biases:
                groups[stack.name + ".biases"] = stack.biases
        if not is_cast:
            for_backward.update({name: tensors[name] for name in stack.weights})
    if groups:
        sources = [tensors[name] for names in groups.values() for name in names]
        copies = cast_and_stack(sources, [len(names) for names in groups.values()], dtype)
        tensors = tensors | dict(zip(groups, copies, strict=True))

    projections = {}
    for stack in stacks:
        if stack.name in groups:
            projections[stack.name] = [Linear(tensors[stack.name], tensors.get(stack.name + ".biases"))]
            if stack.weights[0] not in for_backward:
                for_backward[stack.name] = tensors[stack.name]
        else:
            biases = [tensors[name] for name in stack.biases] or [None] * len(stack.weights)
            projections[stack.name] = [Linear(tensors[name], bias) for name, bias in zip(stack.weights, biases)]  # noqa: B905
    return tensors, projections, for_backward


class Gradients:
    """Collects a block's gradients by name. Column sums wait for `finish`, which takes them all in one launch."""

    def __init__(self, dtypes: dict[str, torch.dtype]) -> None:
        self.dtypes = dtypes  # of the inputs that want a gradient
        self.found: Tensors = {}
        self._pending: list[tuple[Sequence[str], Sequence[int], Tensor]] = []

    def wants(self, name: str) -> bool:
        return name in self.dtypes

    def wants_any(self, names: Sequence[str]) -> bool:
        return not self.dtypes.keys().isdisjoint(names)

    def of_weights(self, stack: Stack, grad: Tensor, source: Any) -> None:
        """`grad` is that of the stack's outputs. One matmul serves all its weights, if all want it."""
        dtypes = [self.dtypes.get(name) for name in stack.weights]
        if dtypes[0] is not None and dtypes.count(dtypes[0]) == len(dtypes):
            self._enter(stack.weights, stack.widths, matmul(grad.T, source, dtypes[0]))
            return
        for name, dtype, part in zip(stack.weights, dtypes, grad.split_with_sizes(stack.widths, 1), strict=True):
            if dtype is not None:
                self.found[name] = matmul(part.T, source, dtype)

    def sum_biases(self, stack: Stack, matrix: Tensor | None) -> None:
        """`matrix` is the gradient of the stack's outputs, or partial sums of its rows."""
        if matrix is not None and self.wants_any(stack.biases):
            self._pending.append((stack.biases, stack.widths, matrix))

    def sum_columns(self, name: str, partials: Tensor | None) -> None:
        if partials is not None:
            self._pending.append(((name,), (), partials))

    def finish(self) -> Tensors:
        if self._pending:
            dtype = common_dtype([self.dtypes.get(name) for names, _, _ in self._pending for name in names])
            totals = column_sums([matrix for _, _, matrix in self._pending], dtype)
            for (names, widths, _), total in zip(self._pending, totals, strict=True):
                self._enter(names, widths, total)
        return self.found

    def _enter(self, names: Sequence[str], widths: Sequence[int], stacked: Any) -> None:
        self.found.update(zip(names, [stacked] if len(names) == 1 else stacked.split_with_sizes(widths), strict=True))
