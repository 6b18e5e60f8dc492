"""Projections inside a fused block, with any LoRA (Hu et al., 2021).

    low = scale * dropout(x) Aᵀ
    out = x Wᵀ + bias + low Bᵀ

The update is added by the second small matmul, in place. B A is never formed: 16 bits would round most of it away
beside W.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.launching import runtime
from fusedformer.ops.blocks.fused.function import Call, ColumnSums, Outputs, Passes, is_trainable
from fusedformer.ops.norm import dropout_forward
from fusedformer.ops.support.matmuls import (
    as_rows,
    cast_and_stack,
    in_shape_of,
    linear,
    linear_into,
    matmul,
    scaled_matmul,
)

if TYPE_CHECKING:
    from fusedformer.ops.blocks.projection import Projection


class CastLora(NamedTuple):
    a: Tensor
    b: Tensor
    scale: float
    dropout_p: float
    seed: Tensor | None

    def dropped(self, rows: Tensor, add: Tensor | None = None) -> Tensor:
        """Return `dropout(rows) + add`, with the same mask each time."""
        return rows if self.seed is None else dropout_forward(rows, add, self.seed, self.dropout_p)


class SavedGroup(NamedTuple):
    weights: tuple[Tensor, ...]
    loras: tuple[CastLora | None, ...]
    lows: tuple[Tensor | None, ...]


class Group(NamedTuple):
    """Projections of one source, such as Q, K and V, in the dtype of the matmuls. Their outputs lie side by side."""

    weights: tuple[Tensor, ...]  # [out, in]: one for each projection, or one for all if they were copied together
    biases: tuple[Tensor | None, ...]  # one for each weight
    loras: tuple[CastLora | None, ...]  # one for each projection
    widths: tuple[int, ...]
    weights_to_save: tuple[Tensor, ...]  # a copy is kept only if it is a cast, as autocast would keep it

    @property
    def has_lora(self) -> bool:
        return any(lora is not None for lora in self.loras)

    def saved(self, lows: Sequence[Tensor | None] = ()) -> SavedGroup:
        return SavedGroup(self.weights_to_save, self.loras, tuple(lows))

    def project(self, rows: Tensor) -> tuple[Tensor, SavedGroup]:
        """Return the outputs, and what their backward pass needs beside `rows`."""
        if len(self.weights) == 1 and not self.has_lora:
            return linear(rows, self.weights[0], self.biases[0]), self.saved()
        out = runtime.empty((rows.shape[0], sum(self.widths)), rows)
        parts = _columns(out, [weight.shape[0] for weight in self.weights])
        for part, weight, bias in zip(parts, self.weights, self.biases, strict=True):
            linear_into(part, rows, weight, bias)
        lows: list[Tensor | None] = []
        for part, lora in zip(_columns(out, self.widths), self.loras, strict=True):
            low = None
            if lora is not None:
                low = scaled_matmul(lora.dropped(rows), lora.a.T, lora.scale)
                matmul(low, lora.b.T, out.dtype, add=part, in_place=True)
            lows.append(low)
        return out, self.saved(lows)


def _columns(matrix: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
    return [matrix] if len(widths) == 1 else matrix.split_with_sizes(widths, 1)


def cast_operands(
    groups: Sequence[Sequence[Projection]],
    activations: Sequence[Tensor],
    dtype: torch.dtype,
    seeds: Iterator[Tensor],
    join: bool,
) -> tuple[list[Group], list[Tensor]]:
    """Return the groups and the activations in `dtype`, from at most one launch.

    A group that needs a cast becomes one weight. With `join` so does any other that gains by one matmul.
    """
    joins = [_needs_cast(group, dtype) or (join and _gains_by_joining(group)) for group in groups]
    sources = [[activation] for activation in activations]
    for group, is_joined in zip(groups, joins, strict=True):
        sources += _sources_of(group, is_joined)
    ready = iter(_cast_and_concatenate(sources, dtype))
    cast_activations = [next(ready) for _ in activations]
    cast_groups = [_group_of(group, is_joined, ready, seeds) for group, is_joined in zip(groups, joins, strict=True)]
    return cast_groups, cast_activations


def _needs_cast(group: Sequence[Projection], dtype: torch.dtype) -> bool:
    return any(each.weight.dtype != dtype for each in group)


def _gains_by_joining(group: Sequence[Projection]) -> bool:
    """LoRA's base weights are read where they lie, unless they have biases: cuBLAS adds one only to a whole matrix."""
    return all(each.lora is None for each in group) or any(each.bias is not None for each in group)


def _sources_of(group: Sequence[Projection], is_joined: bool) -> list[list[Tensor]]:
    """Return what each of a `Group`'s tensors is made from, in the order in which `_group_of` takes them."""
    sources = []
    if is_joined:
        sources.append([each.matrix for each in group])
        if any(each.bias is not None for each in group):
            sources.append([_bias_or_zeros(each) for each in group])
    for each in group:
        if each.lora is not None:
            sources += [[each.lora.a], [each.lora.b]]
    return sources


def _group_of(group: Sequence[Projection], is_joined: bool, ready: Iterator[Tensor], seeds: Iterator[Tensor]) -> Group:
    weights = tuple([each.matrix for each in group])
    biases = tuple([each.bias for each in group])
    weights_to_save = weights
    if is_joined:
        weights = (next(ready),)
        biases = (next(ready) if any(bias is not None for bias in biases) else None,)
        if _needs_cast(group, weights[0].dtype):
            weights_to_save = weights
    loras: list[CastLora | None] = []
    for each in group:
        if each.lora is None:
            loras.append(None)
        else:
            seed = next(seeds) if each.lora.dropout_p else None
            loras.append(CastLora(next(ready), next(ready), each.lora.scale, each.lora.dropout_p, seed))
    return Group(weights, biases, tuple(loras), tuple([each.out_features for each in group]), weights_to_save)


def _bias_or_zeros(projection: Projection) -> Tensor:
    if projection.bias is not None:
        return projection.bias
    return runtime.call(Tensor.new_zeros, projection.weight, projection.out_features)


def _cast_and_concatenate(sources: list[list[Tensor]], dtype: torch.dtype) -> list[Tensor]:
    """Return `torch.cat(tensors).to(dtype)` for each list, with no copy where that changes nothing."""
    results = [tensors[0] for tensors in sources]
    places = [place for place, tensors in enumerate(sources) if len(tensors) > 1 or tensors[0].dtype != dtype]
    if places:
        tensors = [tensor for place in places for tensor in sources[place]]
        copies = cast_and_stack(tensors, [len(sources[place]) for place in places], dtype)
        for place, copy in zip(places, copies, strict=True):
            results[place] = copy
    return results


def needs_source(group: Sequence[Projection]) -> bool:
    """Whether a gradient is made from the projections' input. Frozen weights need none."""
    return any(each.weight.requires_grad or (each.lora is not None and each.lora.a.requires_grad) for each in group)


def has_trainable_bias(group: Sequence[Projection]) -> bool:
    return any(is_trainable(each.bias) for each in group)


def sum_bias_gradients(group: Sequence[Projection], grad: Tensor | None, sums: ColumnSums) -> None:
    """`grad` is that of the group's outputs, or partial sums of its rows."""
    sums.add(grad, [each.bias for each in group], [each.out_features for each in group])


class GroupBackward:
    """The backward pass of a group, but for its biases. `grad` is the gradient of its outputs."""

    def __init__(self, group: Sequence[Projection], saved: SavedGroup, grad: Tensor) -> None:
        self._group = group
        self._saved = saved
        self._grad = grad
        self._widths = [each.out_features for each in group]
        self._parts = _columns(grad, self._widths)
        self._grad_lows = [
            None if lora is None else scaled_matmul(part, lora.b, lora.scale)
            for part, lora in zip(self._parts, saved.loras, strict=True)
        ]

    def to_weights(self, source: Tensor | None) -> None:
        """Set the gradients of the weights and of LoRA's matrices. `source` may be None unless `needs_source`."""
        if source is not None:
            self._to_base_weights(source)
        for index, each in enumerate(self._group):
            lora = self._saved.loras[index]
            grad_low = self._grad_lows[index]
            if each.lora is None or lora is None or grad_low is None:
                continue
            low = self._saved.lows[index]
            if each.lora.b.requires_grad and low is not None:
                each.lora.b.grad = matmul(self._parts[index].T, low, each.lora.b.dtype)
            if each.lora.a.requires_grad and source is not None:
                each.lora.a.grad = matmul(grad_low.T, lora.dropped(source), each.lora.a.dtype)

    def _to_base_weights(self, source: Tensor) -> None:
        dtype = self._group[0].weight.dtype
        if all(
            each.weight.requires_grad and each.weight.dtype == dtype and not each.transposed for each in self._group
        ):
            together = matmul(self._grad.T, source, dtype)
            pieces = [together] if len(self._group) == 1 else together.split_with_sizes(self._widths)
            for each, piece in zip(self._group, pieces, strict=True):
                each.weight.grad = piece
            return
        for each, part in zip(self._group, self._parts, strict=True):
            if each.weight.requires_grad and each.transposed:
                each.weight.grad = matmul(source.T, part, each.weight.dtype)
            elif each.weight.requires_grad:
                each.weight.grad = matmul(part.T, source, each.weight.dtype)

    def to_source(self, dtype: torch.dtype, add: Tensor | None = None, in_place: bool = False) -> Tensor:
        """Return the gradient of the projections' input, plus `add`, which `in_place` overwrites."""
        weights = self._saved.weights
        parts = [self._grad] if len(weights) == 1 else self._parts
        total = matmul(parts[0], weights[0], dtype, add, in_place)
        for part, weight in zip(parts[1:], weights[1:], strict=True):
            total = matmul(part, weight, dtype, add=total, in_place=True)
        for lora, grad_low in zip(self._saved.loras, self._grad_lows, strict=True):
            if lora is None or grad_low is None:
                continue
            if lora.seed is None:
                total = matmul(grad_low, lora.a, dtype, add=total, in_place=True)
            else:
                total = lora.dropped(matmul(grad_low, lora.a, grad_low.dtype), add=total)
        return total


# A group alone, for a sublayer whose other steps cannot be fused


class _Saved(NamedTuple):
    rows: Tensor | None
    group: SavedGroup


def _forward(call: Call, projections: Sequence[Projection], dtype: torch.dtype, _is_training: bool) -> Outputs:
    (group,), (x,) = cast_operands([projections], [call.x], dtype, call.lora_seeds, join=False)
    rows = as_rows(x)
    out, saved_group = group.project(rows)
    return Outputs(out, None, _Saved(rows if needs_source(projections) else None, saved_group))


def _backward(
    call: Call, projections: Sequence[Projection], saved: _Saved, grad_out: Tensor, _grad_summed: None, sums: ColumnSums
) -> None:
    grad_out = grad_out.contiguous()
    backward = GroupBackward(projections, saved.group, grad_out)
    backward.to_weights(saved.rows)
    sum_bias_gradients(projections, grad_out, sums)
    if call.x.requires_grad:
        call.x.grad = in_shape_of(call.x, backward.to_source(call.x.dtype))


PROJECTIONS = Passes(_forward, _backward)
