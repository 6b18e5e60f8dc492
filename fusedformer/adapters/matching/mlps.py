"""Linear, activation, linear: plain or gated."""

import functools
from typing import NamedTuple

from fusedformer.adapters.matching.formulas import LAYOUT, REDUCTIONS, SMOOTH, Formula, agree, sampler
from fusedformer.adapters.matching.reader import ProjectionPlan, Reader, Shapes, Sizes
from fusedformer.adapters.observing.graph import Observation, Value, upstream
from fusedformer.adapters.refusal import Refusal
from fusedformer.ops.ffn import ACTIVATIONS

_NO_MLP = "its code computes something other than linear, activation, linear"
_OPS = (SMOOTH - REDUCTIONS) | {"relu"}


class MlpPlan(NamedTuple):
    up: ProjectionPlan
    down: ProjectionPlan
    activation: str
    gate: ProjectionPlan | None
    gate_first: bool | None  # if `up` yields the gate too: whether in its first half
    dropout_p: float


class _Form(NamedTuple):
    activation: str
    up: int  # among the formula's inputs
    gate: int | None = None
    gate_first: bool | None = None


def find_mlp(reader: Reader, output: Value) -> tuple[MlpPlan, Value]:
    """The MLP whose last projection gave `output`, and its input."""
    down = reader.take_projection(output, may_widen=True)
    hidden, dropout_p = reader.peel_dropout(down.source)

    def is_projected(value: Value) -> bool:
        return reader.projection(value) is not None

    piece = reader.cut(hidden, is_projected, _OPS)
    if len(piece.inputs) > 2 or not all(map(is_projected, piece.inputs)):
        raise Refusal(_NO_MLP)
    for value in upstream([hidden], is_projected):  # a ReLU of anything but a projection could be a clamp
        if value.op == "relu" and not is_projected(value):
            before = upstream(value.node.operands if value.node else (), is_projected)
            if not all(is_projected(each) or each.op in LAYOUT for each in before):
                raise Refusal(_NO_MLP)
    layers = [reader.take_projection(value) for value in piece.inputs]
    form = _find_form(piece.formula, piece.shapes, reader.sizes)
    if form is None or layers[0].source is not layers[-1].source:
        raise Refusal(f"{_NO_MLP}, with one of {', '.join(ACTIVATIONS)}")
    gate = None if form.gate is None else layers[form.gate].plan
    return MlpPlan(layers[form.up].plan, down.plan, form.activation, gate, form.gate_first, dropout_p), layers[0].source


@functools.lru_cache(maxsize=256)
def _find_form(formula: Formula, shapes: Shapes, sizes: Sizes) -> _Form | None:
    if shapes[0] != shapes[-1]:
        return None
    sample = sampler()
    inputs = [sample(shape, spread=True) for shape in shapes]
    found = formula.evaluate(inputs, dict(sizes))
    found = found.reshape(-1, found.shape[-1])
    rows = [tensor.reshape(-1, tensor.shape[-1]) for tensor in inputs]
    halves = rows[0].chunk(2, -1)
    for name, activate in ACTIVATIONS.items():
        if len(rows) == 2:
            for gate, up in ((0, 1), (1, 0)):
                if agree(found, activate(rows[gate]) * rows[up]):
                    return _Form(name, up, gate)
        elif found.shape[-1] * 2 == shapes[0][-1]:
            for gate, up in ((0, 1), (1, 0)):
                if agree(found, activate(halves[gate]) * halves[up]):
                    return _Form(name, 0, gate_first=gate == 0)
        elif agree(found, activate(rows[0])):
            return _Form(name, 0)
    return None


class MlpModulePlan(NamedTuple):
    mlp: MlpPlan
    dropout_p: float  # on its output


def match_mlp(observation: Observation) -> MlpModulePlan:
    reader = Reader(observation)
    result = reader.root.result
    if not isinstance(result, Value) or result.shape[:-1] != reader.x.shape[:-1]:
        raise Refusal(_NO_MLP)
    output, dropout_p = reader.peel_dropout(result)
    plan, source = find_mlp(reader, output)
    if source is not reader.x or output.dtype != result.dtype:
        raise Refusal(_NO_MLP)
    reader.finish()
    return MlpModulePlan(plan, dropout_p)
