"""An attention branch: projections, any norms and RoPE on the heads, attention, and the output projection."""

from typing import Any, NamedTuple

import torch

from fusedformer.adapters.matching.attention_core import NO_ATTENTION, SDPA, WRITTEN_OUT, Core, find_core
from fusedformer.adapters.matching.attention_functions import Semantics
from fusedformer.adapters.matching.formulas import LAYOUT
from fusedformer.adapters.matching.heads import HeadRange, HeadsPlan, RopePlan, find_heads, merges_heads
from fusedformer.adapters.matching.norms import NormPlan
from fusedformer.adapters.matching.reader import Piece, ProjectionPlan, Reader
from fusedformer.adapters.matching.sources import source_of
from fusedformer.adapters.observing.graph import Argument, Value
from fusedformer.adapters.refusal import Refusal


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


def find_attention(reader: Reader, output: Value) -> tuple[AttentionPlan, Value]:
    """Returns the attention branch whose last projection gave `output`, and its input."""
    out = reader.take_projection(output)
    core = _core_before(reader, out.source)
    operands = core.q, core.k, core.v
    pieces = [reader.cut(x, lambda value: reader.projection(value) is not None) for x in operands]
    projected = [_projection_in(reader, piece) for piece in pieces]
    ranges = _head_ranges(core, projected)
    transposed = False, core.function == WRITTEN_OUT, False
    q, k, v = (
        find_heads(reader, pieces[index], projected[index], ranges[index], operands[index].dtype, transposed[index])
        for index in range(3)
    )
    if v != HeadsPlan():
        raise Refusal(NO_ATTENTION)
    if q.rope != k.rope:
        raise Refusal("its queries and keys are rotated differently")

    layers = {value: reader.take_projection(value) for value in dict.fromkeys(projected)}
    source, key_source, value_source = (layers[value].source for value in projected)
    memory = None
    if isinstance(key_source.origin, Argument) and key_source not in (source, reader.x) and q.rope is None:
        memory = key_source.origin
    if value_source is not key_source or (memory is None and key_source is not source):
        raise Refusal(NO_ATTENTION)

    keywords = dict(core.keywords)
    scale = keywords.pop("scaling", None)
    dropout_p = keywords.pop("dropout", 0.0)
    if not isinstance(scale, int | float | None) or not isinstance(dropout_p, int | float):
        raise Refusal("its scale or its dropout is no constant")
    head_size = ranges[0].head_size
    scale = (head_size**-0.5 if scale is None else scale) * q.factor * k.factor
    if scale <= 0:
        raise Refusal("its scale is not positive")
    plan = AttentionPlan(
        module=core.module,
        function=core.function,
        semantics=core.semantics,
        qkv=tuple(layer.plan for layer in layers.values()),
        out=out.plan,
        num_heads=ranges[0].length,
        num_kv_heads=ranges[1].length,
        head_size=head_size,
        scale=float(scale),
        dropout_p=float(dropout_p),
        q_norm=q.norm,
        k_norm=k.norm,
        rope=q.rope,
        memory=memory,
        mask=source_of(reader, core.mask),
        keywords=tuple((name, source_of(reader, value)) for name, value in keywords.items() if value is not None),
        cache=_cache_plan(reader, core) if k.factor == 1 else None,
    )
    return plan, source


def _core_before(reader: Reader, merged: Value) -> Core:
    """Returns the attention whose heads lie side by side in `merged`."""

    def is_attended(value: Value) -> bool:
        return value.op not in LAYOUT or any(call.function is not None for call in value.returned_by)

    piece = reader.cut(merged, is_attended, LAYOUT)
    if len(piece.inputs) != 1:
        raise Refusal(NO_ATTENTION)
    core = find_core(reader, piece.inputs[0])
    if any(len(x.shape) != 4 for x in (core.q, core.k, core.v)):
        raise Refusal(NO_ATTENTION)
    heads_first = core.function in (SDPA, WRITTEN_OUT)
    if not merges_heads(piece.formula, piece.shapes[0], heads_first, reader.sizes):
        raise Refusal(NO_ATTENTION)
    return core


def _projection_in(reader: Reader, piece: Piece) -> Value:
    found = [value for value in piece.inputs if value.node is not None]
    if len(found) != 1 or reader.x in piece.inputs:
        raise Refusal(NO_ATTENTION)
    return found[0]


def _head_ranges(core: Core, projected: list[Value]) -> list[HeadRange]:
    """One projection may give q, k and v, or k and v, in that order."""
    q, k, v = projected
    _, num_heads, _, head_size = core.q.shape
    kv_width = (sum(value.shape[-1] for value in {q, k, v}) - num_heads * head_size) // 2
    num_kv_heads = kv_width // head_size
    if (q is k) != (q is v) or num_kv_heads < 1 or kv_width % head_size or num_heads % num_kv_heads:
        raise Refusal(NO_ATTENTION)
    first_key = num_heads if k is q else 0
    first_value = first_key + num_kv_heads if v is k else 0
    return [
        HeadRange(0, num_heads, head_size),
        HeadRange(first_key, num_kv_heads, head_size),
        HeadRange(first_value, num_kv_heads, head_size),
    ]


def _cache_plan(reader: Reader, core: Core) -> CachePlan | None:
    for node in reader.nodes:
        if node.name == "write_cache" and node.args[:2] == (core.k, core.v):
            reader.cache_writes.append(node)
            cache, is_cross, layer = node.args[2:]
            return CachePlan(cache, is_cross, layer, (core.k.dtype, core.v.dtype))
    return None
