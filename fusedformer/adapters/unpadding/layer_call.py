"""One layer's call on packed tokens: as the typed sublayers where it can be, and otherwise on the layer's own code."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedformer.adapters.installing import stock_forward
from fusedformer.adapters.matching.layers import LayerPlan, match_layer
from fusedformer.adapters.matching.rotations import TableLayout
from fusedformer.adapters.observing.signatures import Arguments, call_with
from fusedformer.adapters.parts.describing import Part
from fusedformer.adapters.parts.layer import Attention, Child, Input, Layer, Sources, bind_layer, run_sublayers
from fusedformer.adapters.parts.rope import one_column_per_pair
from fusedformer.adapters.unpadding.own_code import OwnCode
from fusedformer.adapters.unpadding.packing import AttentionKey, Packing, RunPadded
from fusedformer.adapters.unpadding.routes import Route
from fusedformer.adapters.unpadding.stack_plan import tokens_in
from fusedformer.ops.blocks import AttentionBatch
from fusedformer.ops.packing import Tokens


class Blocks(NamedTuple):
    """A layer that was recognised."""

    plan: LayerPlan
    layer: Layer
    calls_children: bool


class PackedBlocks(Part):
    match = staticmethod(match_layer)

    @staticmethod
    def bind(module: nn.Module, plan: LayerPlan) -> Blocks:
        layer = bind_layer(module, plan, is_packed=True)
        return Blocks(plan, layer, any(isinstance(sublayer, Child) for sublayer in layer.sublayers))


class LayerCall(NamedTuple):
    """All that the layer needs but its tokens."""

    module: nn.Module
    route: Route
    packing: Packing
    given: Arguments  # by the stack
    blocks: Blocks | None = None  # None if its own code runs
    batches: tuple[AttentionBatch | None, ...] = ()  # for each sublayer; only attention has one

    @property
    def runs_own_code(self) -> bool:
        return self.blocks is None or self.blocks.calls_children

    def run(self, rows: Tensor) -> Any:
        """Return the packed tokens, or the tuple that the layer's own code made of them."""
        if self.blocks is None:
            return self._run_own_code(rows)
        sublayers = self.blocks.layer.sublayers
        inputs: list[Input] = list(self.batches)
        for index, sublayer in enumerate(sublayers):
            if isinstance(sublayer, Child):
                inputs[index] = functools.partial(self._call_child, sublayer)
        return run_sublayers(sublayers, rows, inputs)

    def _call_child(self, child: Child, rows: Tensor) -> Tensor:
        own_code = OwnCode(self.module, self.packing, self.route, self.given)
        sources = Sources(self.module, own_code.arguments, self.packing.tokens.shape)
        with own_code.running():
            return child.call(sources, rows.unsqueeze(0)).squeeze(0)

    def _run_own_code(self, rows: Tensor) -> Any:
        tokens = self.packing.tokens
        own_code = OwnCode(self.module, self.packing, self.route, self.given)
        forward: Callable[..., Any] = functools.partial(stock_forward(self.module), self.module)
        if "" in self.route.padded:
            x = tokens.unpack(rows)
            with own_code.packing_linears(self.route.padded[""], {x: rows}):
                result = call_with(forward, self.given | {0: x})
            return with_tokens(result, tokens.pack(tokens_in(result)))
        with own_code.running():
            result = call_with(forward, own_code.arguments | {0: rows.unsqueeze(0)})
        return with_tokens(result, tokens_in(result).squeeze(0))


def with_tokens(result: Any, tokens: Tensor | None) -> Any:
    """Return a layer's result with other tokens in it."""
    return type(result)([tokens, *result[1:]]) if type(result) in (tuple, list) else tokens


def prepare_call(
    module: nn.Module, route: Route, packing: Packing, given: Arguments, blocks: Blocks | None, sources: Sources
) -> LayerCall:
    """Return a call of the blocks, unless only the layer's own code can serve these arguments."""
    if blocks is None or (blocks.calls_children and "" in route.padded):
        return LayerCall(module, route, packing, given)
    batches = []
    for index, sublayer in enumerate(blocks.layer.sublayers):
        batch = None
        if isinstance(sublayer, Attention):
            batch = _packed_batch((module, index), sublayer, sources, route, packing)
            if batch is None:
                return LayerCall(module, route, packing, given)
        batches.append(batch)
    return LayerCall(module, route, packing, given, blocks, tuple(batches))


def _packed_batch(
    key: AttentionKey, attention: Attention, sources: Sources, route: Route, packing: Packing
) -> AttentionBatch | None:
    plan = attention.plan
    function = attention.function
    is_cross = plan.memory is not None
    memory = sources.memory(plan)
    if memory is not None:
        if packing.memory is None or memory.shape[:-1] != packing.memory.shape:
            raise RunPadded("its layers attend to something other than encoder_hidden_states")
        memory = packing.once(Tokens.pack, packing.memory, memory)
    rope = None
    if plan.rope is not None:
        cos = sources.get(plan.rope.cos)
        sin = sources.get(plan.rope.sin)
        rope = packing.once(_packed_tables, packing.tokens, cos, sin, plan.rope.rotation.layout)
        if rope is None:
            return None
    write_cache = None
    if plan.cache is not None:
        write_cache = sources.cache_writer(plan)
        if write_cache is None:
            return None

    mask = sources.get(plan.mask)
    keywords = sources.keywords(plan)
    options = packing.attention_options(key, route, function, is_cross, mask, keywords)
    if options is not None and write_cache is None and function.rate(keywords) == plan.dropout_p:
        return packing.once(packing.batch, is_cross, memory=memory, rope=rope, **options)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if write_cache is not None:
            keys = packing.keys_of(is_cross)
            write_cache(keys.unpack(k).transpose(1, 2), keys.unpack(v).transpose(1, 2))
        if options is None:
            stock = functools.partial(function.stock, function.module)
            return packing.attend_padded(stock, is_cross, q, k, v, mask, **keywords)
        batch = packing.batch(is_cross, **options)
        return batch.attention(q, k, v, scale=plan.scale, dropout_p=function.rate(keywords))

    return AttentionBatch(memory=memory, rope=rope, attend=attend)


def _packed_tables(tokens: Tokens, cos: Tensor, sin: Tensor, layout: TableLayout) -> tuple[Tensor, Tensor] | None:
    cos_per_pair = one_column_per_pair(cos, layout)
    sin_per_pair = one_column_per_pair(sin, layout)
    if cos_per_pair is None or sin_per_pair is None:
        return None
    return tokens.pack(cos_per_pair), tokens.pack(sin_per_pair)
