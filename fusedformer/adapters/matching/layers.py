"""A whole layer, as a chain of sublayers. One that is not ours may still be a child that the plan calls."""

from typing import Any, NamedTuple

from fusedformer.adapters.matching.attention import AttentionPlan, find_attention
from fusedformer.adapters.matching.mlps import MlpPlan, find_mlp
from fusedformer.adapters.matching.norms import NormPlan, find_norm
from fusedformer.adapters.matching.reader import ProjectionPlan, Reader, why_unexpected
from fusedformer.adapters.matching.sources import Computed, source_of
from fusedformer.adapters.observing.graph import Observation, Value, downstream, leaves, places
from fusedformer.adapters.refusal import Refusal


class ChildPlan(NamedTuple):
    module: str
    arguments: tuple[tuple[int | str, Any], ...]
    place: int | None  # of the tokens, if it returns a tuple


Branch = AttentionPlan | MlpPlan | ChildPlan


class SublayerPlan(NamedTuple):
    """`post_norm(dropout(branch(pre_norm(x))) + x)`, or the branch alone."""

    branch: Branch
    has_residual: bool = False
    pre_norm: NormPlan | None = None
    post_norm: NormPlan | None = None
    dropout_p: float = 0.0


class LayerPlan(NamedTuple):
    steps: tuple[SublayerPlan, ...]
    result: Any  # what the layer returns, with `TokenSlot` for the last step's result

    @property
    def can_compile(self) -> bool:
        """The compiler cannot follow the replay of a `Computed`."""
        branches = [step.branch for step in self.steps]
        sources = [(each.mask, each.keywords) for each in branches if isinstance(each, AttentionPlan)]
        calls = [each.arguments for each in branches if isinstance(each, ChildPlan)]
        return not leaves((self.result, sources, calls), Computed)


def match_layer(observation: Observation) -> LayerPlan:
    reader = Reader(observation)
    result = reader.root.result
    tokens = result[0] if type(result) is tuple and result else result
    if not isinstance(tokens, Value) or len(reader.x.shape) != 3 or tokens.shape != reader.x.shape:
        raise Refusal("it does not return tokens like those that it is given")
    steps: list[SublayerPlan] = []
    value = tokens
    while (source := reader.peel(value)) is not reader.x:
        if value.dtype != reader.x.dtype or source.dtype != reader.x.dtype:
            raise Refusal("its code changes the dtype between its sublayers")
        step, value = _find_step(reader, source)
        steps.insert(0, step)
    if len(steps) < 2 or all(isinstance(step.branch, ChildPlan) for step in steps):
        raise Refusal("it is no chain of attention and feed-forward sublayers")
    plan = LayerPlan(tuple(steps), source_of(reader, result, tokens))
    reader.finish()
    return plan


def _find_step(reader: Reader, output: Value) -> tuple[SublayerPlan, Value]:
    """The sublayer that gave `output`, and its input."""
    post_norm, summed = _unnormed(reader, output)
    reasons = []
    for branch_output, residual in reader.terms(summed):
        residual = reader.peel(residual)
        value, dropout_p = reader.peel_dropout(branch_output)
        for find in (_find_ours, _find_child):
            marks = len(reader.called), len(reader.cache_writes)
            try:
                branch, source = find(reader, value)
                pre_norm = None
                if source is not residual:
                    pre_norm, source = _unnormed(reader, source)
                if source is residual:
                    reader.check_skipped(_position(residual), _position(output))
                    return SublayerPlan(branch, True, pre_norm, post_norm, dropout_p), residual
            except Refusal as refusal:
                reasons.append(str(refusal))
            del reader.called[marks[0] :], reader.cache_writes[marks[1] :]
    try:
        child, source = _find_child(reader, output)
    except Refusal:
        raise Refusal(reasons[0] if reasons else why_unexpected(summed, "something other than sublayers")) from None
    return SublayerPlan(child), source


def _unnormed(reader: Reader, value: Value) -> tuple[NormPlan | None, Value]:
    return find_norm(reader, value) or (None, value)


def _position(value: Value) -> int:
    """The index of the first node after it."""
    return 0 if value.node is None else value.node.index + 1


def _find_ours(reader: Reader, output: Value) -> tuple[Branch, Value]:
    if output.dtype != reader.matmul_dtype:
        raise Refusal("its code changes the dtype between its sublayers")
    try:
        return find_attention(reader, output)
    except Refusal:
        return find_mlp(reader, output)


def _find_child(reader: Reader, output: Value) -> tuple[ChildPlan, Value]:
    """The outermost child that returned `output`, and was given one tensor of tokens."""
    tokens = downstream([reader.x], reader.nodes)
    views = [value for value in tokens if value.returned_by and reader.peel_dropout(value) == (output, 0.0)]
    returns = [(call, value) for value in (output, *views) for call in value.returned_by if call is not reader.root]
    for call, value in sorted(returns, key=lambda pair: reader.calls.index(pair[0])):
        given = {each for each in leaves(call.arguments, Value) if each in tokens}
        place = next(place for place, each in places(call.result) if each is value)
        if call.function is not None or len(given) != 1 or len(place.path) > 1 or isinstance(call.result, dict):
            continue
        source = given.pop()
        if source.shape == value.shape == reader.x.shape and _position(source) <= call.start < _position(output):
            arguments = tuple((key, source_of(reader, item, source)) for key, item in call.arguments.items())
            reader.called.append(call)
            index = int(place.path[0]) if place.path else None
            return ChildPlan(call.path, arguments, index), reader.peel(source)
    raise Refusal(why_unexpected(output, "something other than sublayers"))


class OutputPlan(NamedTuple):
    """`norm(dropout(projection(x)) + residual)`, where the caller hands in the residual, as in BERT."""

    projection: ProjectionPlan
    dropout_p: float
    norm: NormPlan


def match_output(observation: Observation) -> OutputPlan:
    reader = Reader(observation)
    result = reader.root.result
    given = leaves(reader.root.arguments, Value)
    found = find_norm(reader, result) if isinstance(result, Value) and len(given) == 2 else None
    if found is not None:
        for branch, residual in reader.terms(found[1]):
            if residual is given[1] and result.shape == residual.shape:
                value, dropout_p = reader.peel_dropout(branch)
                projection = reader.take_projection(value)
                if projection.source is reader.x:
                    reader.finish()
                    return OutputPlan(projection.plan, dropout_p, found[0])
    raise Refusal("its code computes something other than a projection, dropout, add and norm")
