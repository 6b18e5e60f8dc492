"""An attention branch: projections, any norms and RoPE on the heads, attention, and the output projection."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.adapters.matching.attention_functions import Semantics, semantics_of
from fusedformer.adapters.matching.formulas import (
    ARITHMETIC,
    LAYOUT,
    REDUCTIONS,
    Formula,
    agree,
    factor_between,
    sampler,
)
from fusedformer.adapters.matching.norms import NormForm, NormPlan, norm_forms, weights_of
from fusedformer.adapters.matching.reader import Piece, ProjectionPlan, Reader
from fusedformer.adapters.matching.rotations import Rotation, rotation_trials
from fusedformer.adapters.matching.sources import source_of
from fusedformer.adapters.matching.tokens import CASTS
from fusedformer.adapters.observing.graph import Argument, Node, Value
from fusedformer.adapters.observing.sizes import BATCH
from fusedformer.adapters.refusal import Refusal

SDPA, WRITTEN_OUT = "torch's SDPA", "matmul, softmax, matmul"  # in place of a function of transformers' interface
_NO_ATTENTION = "its attention is not projections, any norms and RoPE, attention and a projection"
_Shapes = tuple[tuple[int, ...], ...]
_Sizes = tuple[tuple[str, int], ...]


class RopePlan(NamedTuple):
    cos: Argument
    sin: Argument
    rotation: Rotation


class CachePlan(NamedTuple):
    """The keys and values go into an empty KV cache."""

    cache: Argument
    is_cross: bool
    layer: int
    dtypes: tuple[torch.dtype, torch.dtype]


class AttentionPlan(NamedTuple):
    module: str  # the path of the one that calls `function`
    function: Any
    semantics: Semantics
    qkv: tuple[ProjectionPlan, ...]
    out: ProjectionPlan
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    dropout_p: float
    q_norm: NormPlan | None
    k_norm: NormPlan | None
    rope: RopePlan | None
    memory: Argument | None
    mask: Any
    keywords: tuple[tuple[str, Any], ...]  # of `function`, beside the scale and the dropout
    cache: CachePlan | None


class _Core(NamedTuple):
    """Attention itself, on [B, H, L, D]."""

    module: str
    function: Any
    semantics: Semantics
    q: Value
    k: Value  # [B, H, D, L] if it is written out
    v: Value
    mask: Value | None
    keywords: dict[Any, Any]


class _HeadsForm(NamedTuple):
    factor: float
    norm: NormForm | None
    rotation: Rotation | None
    tables: tuple[int, ...]  # cos and sin, among the formula's inputs


def find_attention(reader: Reader, output: Value) -> tuple[AttentionPlan, Value]:
    """The attention branch whose last projection gave `output`, and its input."""
    out = reader.take_projection(output)
    merged = reader.cut(out.source, lambda value: _is_attended(value) or value.op not in LAYOUT, LAYOUT)
    if len(merged.inputs) != 1:
        raise Refusal(_NO_ATTENTION)
    core = _core_of(reader, merged.inputs[0])
    heads_first = core.function in (SDPA, WRITTEN_OUT)
    if any(len(x.shape) != 4 for x in (core.q, core.k, core.v)):
        raise Refusal(_NO_ATTENTION)
    if not _merges_heads(merged.formula, merged.shapes[0], heads_first, reader.sizes):
        raise Refusal(_NO_ATTENTION)

    pieces = [reader.cut(x, lambda value: reader.projection(value) is not None) for x in (core.q, core.k, core.v)]
    projected = [_projection_in(reader, piece) for piece in pieces]
    _, num_heads, _, head_size = core.q.shape
    distinct = list(dict.fromkeys(projected))
    kv_width = (sum(value.shape[-1] for value in distinct) - num_heads * head_size) // 2
    num_kv_heads = kv_width // head_size
    if projected[0] is projected[1] is not projected[2] or projected[0] is projected[2] is not projected[1]:
        raise Refusal(_NO_ATTENTION)
    if num_kv_heads < 1 or kv_width % head_size or num_heads % num_kv_heads:
        raise Refusal(_NO_ATTENTION)

    forms = []
    counts = num_heads, num_kv_heads, num_kv_heads
    for index, (piece, value) in enumerate(zip(pieces, projected, strict=True)):
        first = sum(count for count, other in zip(counts[:index], projected, strict=False) if other is value)
        place = piece.inputs.index(value), first, counts[index], head_size
        is_transposed = index == 1 and core.function == WRITTEN_OUT
        weights = weights_of(piece, head_size)
        forms.append(_find_heads_form(piece.formula, piece.shapes, place, weights, is_transposed, reader.sizes))
    q, k, v = forms
    if q is None or k is None or v != _HeadsForm(1.0, None, None, ()):
        raise Refusal(_NO_ATTENTION)
    rope = _rope_plan(q, pieces[0])
    if rope != _rope_plan(k, pieces[1]):
        raise Refusal("its queries and keys are rotated differently")

    layers = [reader.take_projection(value) for value in distinct]
    source, key_source = layers[0].source, layers[-1].source
    is_memory = isinstance(key_source.origin, Argument) and key_source is not reader.x and rope is None
    if layers[len(layers) // 2].source is not key_source or not (key_source is source or is_memory):
        raise Refusal(_NO_ATTENTION)
    keywords = dict(core.keywords)
    scale = keywords.pop("scaling", None)
    dropout_p = keywords.pop("dropout", 0.0)
    if not isinstance(scale, int | float | None) or not isinstance(dropout_p, int | float):
        raise Refusal("its scale or its dropout is no constant")
    scale = (head_size**-0.5 if scale is None else scale) * q.factor * k.factor
    if scale <= 0:
        raise Refusal("its scale is not positive")
    plan = AttentionPlan(
        module=core.module,
        function=core.function,
        semantics=core.semantics,
        qkv=tuple(layer.plan for layer in layers),
        out=out.plan,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        scale=float(scale),
        dropout_p=float(dropout_p),
        q_norm=None if q.norm is None else q.norm.plan(pieces[0], core.q.dtype),
        k_norm=None if k.norm is None else k.norm.plan(pieces[1], core.k.dtype),
        rope=rope,
        memory=None if key_source is source else key_source.origin,  # type: ignore[arg-type]
        mask=source_of(reader, core.mask),
        keywords=tuple((name, source_of(reader, value)) for name, value in keywords.items() if value is not None),
        cache=_cache_plan(reader, core, k.factor),
    )
    return plan, source


def _is_attended(value: Value) -> bool:
    return any(call.function is not None for call in value.returned_by)


def _core_of(reader: Reader, attended: Value) -> _Core:
    node = attended.node
    for call in attended.returned_by:
        given = call.arguments
        if call.function is not None and call.result[0] is attended and 3 in given and 4 not in given:
            semantics = semantics_of(call.module, call.function)
            if semantics is None:
                raise Refusal("its attention function computes something that we have no kernel for")
            reader.called.append(call)
            keywords = {name: value for name, value in given.items() if isinstance(name, str)}
            return _Core(call.path, call.function, semantics, given[0], given[1], given[2], given[3], keywords)
    if node is None or node.hides_gradient or node.name not in ("scaled_dot_product_attention", "matmul"):
        raise Refusal(_NO_ATTENTION)
    if node.name == "matmul":
        return _written_out(reader, node)
    mask = node.argument(3, "attn_mask")
    is_causal = node.argument(5, "is_causal", False)
    if len(node.args) < 3 or (mask is not None and (len(mask.shape) != 4 or is_causal)):
        raise Refusal(_NO_ATTENTION)
    keywords = {
        "dropout": node.argument(4, "dropout_p", 0.0),
        "scaling": node.kwargs.get("scale"),
        "is_causal": is_causal,
    }
    return _Core(node.call.path, SDPA, Semantics(eager=False), *node.args[:3], mask, keywords)  # type: ignore[call-arg]


def _written_out(reader: Reader, node: Node) -> _Core:
    """`dropout(softmax(q @ k * scale + bias + mask)) @ v`, where the bias and the mask are arguments."""
    weights, dropout_p = reader.peel_dropout(node.operands[0])
    softmax = weights.node
    if softmax is None or softmax.name != "softmax" or softmax.argument(1, "dim") not in (-1, 3):
        raise Refusal(_NO_ATTENTION)
    scores = reader.cut(softmax.operands[0], lambda value: value.op == "matmul", ARITHMETIC | CASTS, pairs=True)
    products = [value.node for value in scores.inputs if value.node is not None]
    added = [value for value in scores.inputs if isinstance(value.origin, Argument) and len(value.shape) == 4]
    masks = [value for value in added if value.shape[1] == 1]
    biases = [value for value in added if value.shape[1] > 1]
    if len(products) != 1 or len(added) != len(scores.inputs) - 1 or len(masks) > 1 or len(biases) > 1:
        raise Refusal(_NO_ATTENTION)
    sample = sampler()
    data = {value: sample(value.shape) for value in scores.inputs}
    found = scores.formula.evaluate(list(data.values()), reader.primes) - sum(data[value] for value in added)
    scale = factor_between(found, data[products[0].results[0]])
    is_sound = all(value.dtype.is_floating_point for value in added) and not products[0].hides_gradient
    if scale is None or not is_sound or softmax.hides_gradient:
        raise Refusal(_NO_ATTENTION)
    keywords = {"dropout": dropout_p, "scaling": scale, "position_bias": biases[0] if biases else None}
    q, k = products[0].operands
    return _Core(
        node.call.path,
        WRITTEN_OUT,
        Semantics(True, ("position_bias",)),
        q,
        k,
        node.operands[1],
        masks[0] if masks else None,
        keywords,
    )


def _projection_in(reader: Reader, piece: Piece) -> Value:
    found = [value for value in piece.inputs if value.node is not None]
    if len(found) != 1 or reader.x in piece.inputs:
        raise Refusal(_NO_ATTENTION)
    return found[0]


@functools.lru_cache(maxsize=256)
def _merges_heads(formula: Formula, shape: tuple[int, ...], heads_first: bool, sizes: _Sizes) -> bool:
    attended = sampler()(shape)
    expected = (attended.transpose(1, 2) if heads_first else attended).flatten(2)
    return agree(formula.evaluate([attended], dict(sizes)).flatten(0, -2), expected.flatten(0, -2))


@functools.lru_cache(maxsize=256)
def _find_heads_form(
    formula: Formula,
    shapes: _Shapes,
    place: tuple[int, int, int, int],
    weights: tuple[int, ...],
    is_transposed: bool,
    sizes: _Sizes,
) -> _HeadsForm | None:
    """`place` says which input is the projection, and of its heads the first, how many, and their size."""
    position, first, count, head_size = place
    sample = sampler()
    inputs = [sample(shape, spread=index == position) for index, shape in enumerate(shapes)]
    if shapes[position][-1] % head_size:
        return None
    heads = inputs[position].reshape(dict(sizes)[BATCH], -1, shapes[position][-1] // head_size, head_size)
    heads = heads[:, :, first : first + count].transpose(1, 2)
    has_norm = bool(weights) or not REDUCTIONS.isdisjoint(formula.ops)
    norms = list(norm_forms(formula, weights)) if has_norm else [None]
    tables = [index for index in range(len(shapes)) if index != position and index not in weights]
    for order, rotation, angles in _rotations(inputs, tables, head_size):
        found = formula.evaluate(inputs, dict(sizes))
        found = found.mT if is_transposed else found
        for norm in norms:
            expected = heads if norm is None else norm.apply(heads, inputs)
            expected = expected if rotation is None else rotation.apply(expected, *angles)
            factor = factor_between(found, expected.repeat_interleave(max(found.shape[1] // count, 1), 1))
            if factor is not None:
                return _HeadsForm(factor, norm, rotation, order)
    return None


def _rotations(
    inputs: list[Tensor], tables: list[int], head_size: int
) -> Iterator[tuple[tuple[int, ...], Rotation | None, tuple[Tensor, ...]]]:
    """Puts each trial's tables among `inputs`. Yields their places, the rotation and its angles."""
    if not tables:
        yield (), None, ()
    elif len(tables) == 2 and inputs[tables[0]].shape == inputs[tables[1]].shape:
        trials = rotation_trials(inputs[tables[0]].shape, head_size, sampler())
        for trial, order in itertools.product(trials, itertools.permutations(tables)):
            inputs[order[0]], inputs[order[1]] = trial.tables
            yield order, trial.rotation, trial.angles


def _rope_plan(form: _HeadsForm, piece: Piece) -> RopePlan | None:
    if form.rotation is None:
        return None
    cos, sin = (piece.inputs[index].origin for index in form.tables)
    if not isinstance(cos, Argument) or not isinstance(sin, Argument):
        raise Refusal(_NO_ATTENTION)
    return RopePlan(cos, sin, form.rotation)


def _cache_plan(reader: Reader, core: _Core, key_factor: float) -> CachePlan | None:
    for node in reader.nodes:
        if node.name == "write_cache" and node.args[:2] == (core.k, core.v) and key_factor == 1:
            reader.cache_writes.append(node)
            return CachePlan(*node.args[2:], (core.k.dtype, core.v.dtype))  # type: ignore[call-arg]
    return None
