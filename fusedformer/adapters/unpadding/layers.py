"""A layer of an unpadded stack: as the typed sublayers where it can be, and otherwise on its own code."""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer._torch_compat import descendants
from fusedformer.adapters.comparing import Example, find_mismatch, two_rows
from fusedformer.adapters.installing import Adapter, stock_class, stock_forward
from fusedformer.adapters.matching.layers import LayerPlan, match_layer
from fusedformer.adapters.observing.signatures import Arguments, arguments_of, call_with
from fusedformer.adapters.observing.twins import is_recording, recorded_keys
from fusedformer.adapters.parts.describing import Part, describe
from fusedformer.adapters.parts.layer import Attention, Child, Input, Layer, Sources, bind_layer, run_sublayers
from fusedformer.adapters.parts.rope import one_column_per_pair
from fusedformer.adapters.refusal import Refusal
from fusedformer.adapters.unpadding.own_code import OwnCode
from fusedformer.adapters.unpadding.packing import AttentionKey, Packing, RunPadded
from fusedformer.adapters.unpadding.routes import Route
from fusedformer.adapters.unpadding.stack_plan import tokens_in
from fusedformer.ops.blocks import AttentionBatch
from fusedformer.ops.packing import Tokens
from fusedformer.ops.support.precision import autocast_dtype

_TURN = "fusedformer_turn"


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.packing: Packing | None = None


this_stack = _ThreadState()
"""Holds the `Packing` of the stack whose call is in progress."""


class Turn(NamedTuple):
    """A layer's share of an unpadded call. It travels as a keyword, so that checkpointing keeps it for backward."""

    packing: Packing
    route: Route
    stays_packed: bool  # after this layer


class _PackedBlocks(Part):
    match = staticmethod(match_layer)

    @staticmethod
    def bind(module: nn.Module, plan: LayerPlan) -> Layer:
        return bind_layer(module, plan, is_packed=True)


@dataclasses.dataclass(frozen=True)
class PackedLayer(Adapter):
    """Runs on packed tokens if its stack says so, on any device and at any size."""

    def members(self, stock: Any) -> dict[str, Any]:
        def call(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            packing = None if torch.compiler.is_dynamo_compiling() else this_stack.packing
            if packing is not None and layer in packing.routes:
                if packing.calls_left is not None:
                    packing.calls_left -= 1
                kwargs[_TURN] = Turn(packing, packing.routes[layer], bool(packing.calls_left))
            return stock.__call__(layer, *args, **kwargs)

        return {"__call__": call}

    def takes(self, module: nn.Module, x: Any) -> bool:
        return True

    def run(self, module: nn.Module, x: Tensor, arguments: dict[str, Any]) -> Any:
        turn: Turn | None = arguments.pop(_TURN, None)
        if turn is None:
            return None
        packing = turn.packing
        tokens = packing.tokens
        if x.shape[:-1] not in (tokens.shape, tokens.places.shape):
            raise RunPadded("its layers are not given [batch, length, width]")
        given = arguments_of((x,), arguments)
        layer, _, kind, recorded = describe(_PackedBlocks, module, given, tokens.shape)
        if is_recording(recorded if kind else recorded_keys(descendants(module))):
            raise RunPadded("something inside its layers is being recorded")
        if packing.check and packing.has_masks:
            kind = f"{kind or stock_class(module)} {autocast_dtype(x)} {sorted(turn.route.padded)}"
            mismatch = find_mismatch(module, kind, x, functools.partial(_example, turn, given))
            if mismatch is not None:
                raise RunPadded(f"{type(module).__name__} was tried on packed tokens, and {mismatch}")

        rows = x if x.dim() == 2 else tokens.pack(x)
        sources = Sources(module, given, tokens.shape)
        inputs = None if isinstance(layer, Refusal) else _inputs_of(module, layer, sources, turn, given)
        if inputs is None:
            return _run_own_code(module, turn, rows, given)
        rows = run_sublayers(layer.sublayers, rows, inputs)
        return sources.get(layer.result, rows if turn.stays_packed else tokens.unpack(rows))


def _inputs_of(module: nn.Module, layer: Layer, sources: Sources, turn: Turn, given: Arguments) -> list[Input] | None:
    """None for a call that only the layer's own code can serve."""
    if "" in turn.route.padded and any(isinstance(sublayer, Child) for sublayer in layer.sublayers):
        return None
    inputs: list[Input] = []
    for index, sublayer in enumerate(layer.sublayers):
        if isinstance(sublayer, Attention):
            batch = _packed_batch((module, index), sublayer, sources, turn)
            if batch is None:
                return None
            inputs.append(batch)
        elif isinstance(sublayer, Child):
            inputs.append(functools.partial(_call_child, module, sublayer, turn, given))
        else:
            inputs.append(None)
    return inputs


def _packed_batch(key: AttentionKey, attention: Attention, sources: Sources, turn: Turn) -> AttentionBatch | None:
    packing = turn.packing
    plan = attention.plan
    is_cross = plan.memory is not None
    memory = sources.memory(plan)
    if memory is not None:
        if packing.memory is None or memory.shape[:-1] != packing.memory.shape:
            raise RunPadded("its layers attend to something other than encoder_hidden_states")
        memory = packing.once(_pack, packing.memory, memory)
    rope = None
    if plan.rope is not None:
        cos, sin = sources.get((plan.rope.cos, plan.rope.sin))
        rope = packing.once(_packed_tables, packing.tokens, cos, sin, plan.rope.rotation.layout)
    write_cache = None if plan.cache is None else sources.cache_writer(plan)
    if (rope is None) != (plan.rope is None) or (write_cache is None) != (plan.cache is None):
        return None

    mask = sources.get(plan.mask)
    keywords = sources.keywords(plan)
    options = packing.attention_options(key, turn.route, attention.function, is_cross, mask, keywords)
    if options is not None and write_cache is None and attention.function.rate(keywords) == plan.dropout_p:
        return packing.once(_batch, packing, memory, *(rope or (None, None)), *options.values(), *options)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if write_cache is not None:
            keys = packing.memory if is_cross and packing.memory is not None else packing.tokens
            write_cache(keys.unpack(k).transpose(1, 2), keys.unpack(v).transpose(1, 2))
        if options is None:
            stock = functools.partial(attention.function.stock, attention.function.module)
            return packing.attend_padded(stock, is_cross, q, k, v, mask, **keywords)
        rate = attention.function.rate(keywords)
        return packing.batch(is_cross, **options).attention(q, k, v, scale=plan.scale, dropout_p=rate)

    return AttentionBatch(memory=memory, rope=rope, attend=attend)


def _pack(tokens: Tokens, tensor: Tensor) -> Tensor:
    return tokens.pack(tensor)


def _packed_tables(tokens: Tokens, cos: Tensor, sin: Tensor, layout: Any) -> tuple[Tensor, Tensor] | None:
    tables = one_column_per_pair(cos, layout), one_column_per_pair(sin, layout)
    return None if tables[0] is None or tables[1] is None else (tokens.pack(tables[0]), tokens.pack(tables[1]))


def _batch(packing: Packing, memory: Tensor | None, cos: Any, sin: Any, *options: Any) -> AttentionBatch:
    """`options` holds the values, and then their names."""
    named = dict(zip(options[len(options) // 2 :], options, strict=False))
    return packing.batch(memory is not None, memory=memory, rope=None if cos is None else (cos, sin), **named)


def _call_child(module: nn.Module, child: Child, turn: Turn, given: Arguments, rows: Tensor) -> Tensor:
    own_code = OwnCode(module, turn.packing, turn.route, given)
    sources = Sources(module, own_code.arguments, turn.packing.tokens.shape)
    with own_code.running():
        return child.call(sources, rows.unsqueeze(0)).squeeze(0)


def _run_own_code(module: nn.Module, turn: Turn, rows: Tensor, given: Arguments) -> Any:
    tokens = turn.packing.tokens
    own_code = OwnCode(module, turn.packing, turn.route, given)
    forward: Callable[..., Any] = functools.partial(stock_forward(module), module)
    if "" in turn.route.padded:
        x = tokens.unpack(rows)
        with own_code.packing_linears(turn.route.padded[""], {x: rows}):
            result = call_with(forward, given | {0: x})
        rows = tokens.pack(tokens_in(result))
    else:
        with own_code.running():
            result = call_with(forward, own_code.arguments | {0: rows.unsqueeze(0)})
        rows = tokens_in(result).squeeze(0)
    out = rows if turn.stays_packed else tokens.unpack(rows)
    return out if isinstance(result, Tensor) else type(result)([out, *result[1:]])


def _example(turn: Turn, given: Arguments) -> Example:
    """The shortest sequence and the longest. The stock code finds noise in their padding, which must not matter."""
    packing = turn.packing
    masks = [None if each is None else each.mask.cpu() for each in (packing.tokens, packing.memory)]
    lengths = packing.tokens.mask.cpu().sum(1)
    chosen = sorted({int(lengths.argmax()), int(lengths.masked_fill(lengths == 0, lengths.max()).argmin())})
    x = given[0] if given[0].dim() == 3 else packing.tokens.unpack(given[0].detach())
    arguments = two_rows(given | {0: x}, chosen)
    tokens, memory = (None if mask is None else Tokens(mask[chosen], x.device) for mask in masks)
    assert tokens is not None
    noise = torch.randn(arguments[0].shape, generator=torch.Generator().manual_seed(0), device="cpu").to(x)
    arguments[0] = torch.where(tokens.mask[..., None], arguments[0], noise)
    trial = Turn(Packing(tokens, memory, {}, packing.has_holes), turn.route, stays_packed=False)
    return Example(arguments, tokens.mask, {_TURN: trial})
