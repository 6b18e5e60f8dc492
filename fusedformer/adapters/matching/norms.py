"""LayerNorm and RMSNorm over the last axis."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.adapters.matching.formulas import REDUCTIONS, SMOOTH, Formula, agree, sampler
from fusedformer.adapters.matching.reader import Piece, Reader, Shapes, Sizes
from fusedformer.adapters.observing.graph import Observation, Value, Weight, upstream
from fusedformer.adapters.refusal import Refusal

_NO_NORM = "its code computes something other than LayerNorm or RMSNorm over the last axis"
_LONGEST_NORM = 24  # ops


class NormPlan(NamedTuple):
    weight: str | None
    bias: str | None
    eps: float
    rms: bool
    weight_offset: float
    dtype: torch.dtype  # of its result


class NormForm(NamedTuple):
    """A norm whose weights are inputs of a formula, by their index."""

    weight: int | None
    bias: int | None
    eps: float
    rms: bool
    weight_offset: float

    def apply(self, x: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        centred = x if self.rms else x - x.mean(-1, keepdim=True)
        out = centred * (centred.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        if self.weight is not None:
            out = out * (self.weight_offset + inputs[self.weight])
        return out if self.bias is None else out + inputs[self.bias]

    def plan(self, piece: Piece, dtype: torch.dtype) -> NormPlan:
        paths = {
            index: value.origin.path for index, value in enumerate(piece.inputs) if isinstance(value.origin, Weight)
        }
        weight = None if self.weight is None else paths[self.weight]
        bias = None if self.bias is None else paths[self.bias]
        return NormPlan(weight, bias, self.eps, self.rms, self.weight_offset, dtype)


def norm_forms(formula: Formula, weights: Sequence[int]) -> Iterator[NormForm]:
    """Each norm that could be made of the formula's constants and all of these inputs."""
    if len(weights) > 2:
        return
    first, second = [*weights, None, None][:2]
    roles = dict.fromkeys([(first, second), (second, first)])  # as the weight and the bias
    epsilons = [*sorted({float(constant) for constant in formula.constants if constant > 0}), 0.0]
    for eps, (weight, bias), rms, offset in itertools.product(epsilons, roles, (True, False), (0.0, 1.0)):
        if not (rms and bias is not None) and not (offset and weight is None):
            yield NormForm(weight, bias, eps, rms, offset)


def weights_of(piece: Piece, width: int) -> tuple[int, ...]:
    """The indices of the inputs that are weights. Each must be one vector."""
    indices = tuple(index for index, value in enumerate(piece.inputs) if isinstance(value.origin, Weight))
    if any(piece.shapes[index] != (width,) for index in indices):
        raise Refusal("its code has a weight that is not one vector, as in a norm over several axes")
    return indices


def norm_between(reader: Reader, source: Value, output: Value) -> NormPlan:
    piece = reader.cut(output, lambda value: value is source)
    weights = weights_of(piece, source.shape[-1])
    if source not in piece.inputs or len(piece.inputs) != len(weights) + 1 or REDUCTIONS.isdisjoint(piece.formula.ops):
        raise Refusal(_NO_NORM)
    form = _find_form(piece.formula, piece.shapes, weights, reader.sizes)
    if form is None:
        raise Refusal(_NO_NORM)
    return form.plan(piece, output.dtype)


@functools.lru_cache(maxsize=256)
def _find_form(formula: Formula, shapes: Shapes, weights: tuple[int, ...], sizes: Sizes) -> NormForm | None:
    sample = sampler()
    inputs = [sample(shape, spread=index not in weights) for index, shape in enumerate(shapes)]
    (x,) = [tensor for index, tensor in enumerate(inputs) if index not in weights]
    found = formula.evaluate(inputs, dict(sizes))
    return next((form for form in norm_forms(formula, weights) if agree(found, form.apply(x, inputs))), None)


def find_norm(reader: Reader, output: Value) -> tuple[NormPlan, Value] | None:
    """If `output` is a norm's result: that norm, and its input."""
    last = output.node
    if last is None:
        return None

    def ends(value: Value) -> bool:
        return value.node is None or value.op not in SMOOTH or value.node.index < last.index - _LONGEST_NORM

    ancestors = upstream([output], ends)
    sources = [value for value in ancestors if value.shape == output.shape and value is not output]
    # The earliest first, or the second half of a LayerNorm would pass for an RMSNorm.
    for source in sorted(sources, key=lambda value: -1 if value.node is None else value.node.index):
        try:
            return norm_between(reader, source, output), reader.peel(source)
        except Refusal:
            continue
    return None


def match_norm(observation: Observation) -> NormPlan:
    reader = Reader(observation)
    if not isinstance(reader.root.result, Value):
        raise Refusal(_NO_NORM)
    plan = norm_between(reader, reader.x, reader.root.result)
    reader.finish()
    return plan
