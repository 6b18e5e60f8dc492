"""A whole layer as the typed sublayers, and its call on padded tokens."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedformer.adapters.gating import should_fuse, this_thread
from fusedformer.adapters.matching.attention import AttentionPlan
from fusedformer.adapters.matching.layers import ChildPlan, LayerPlan, SublayerPlan, match_layer
from fusedformer.adapters.matching.mlps import MlpPlan
from fusedformer.adapters.matching.sources import Computed, TokenSlot
from fusedformer.adapters.observing.graph import Argument, Weight
from fusedformer.adapters.observing.signatures import Arguments, call_with
from fusedformer.adapters.observing.sizes import BATCH, LENGTH, OTHER
from fusedformer.adapters.observing.twins import follow
from fusedformer.adapters.parts.attention import AttentionFunction, function_of
from fusedformer.adapters.parts.describing import Part
from fusedformer.adapters.parts.modules import bind_mlp, bind_norm, bind_projection
from fusedformer.adapters.parts.rope import one_column_per_pair
from fusedformer.ops import blocks
from fusedformer.ops.blocks import (
    AttentionBatch,
    AttentionSublayer,
    FeedForwardSublayer,
    Residual,
    Stream,
    as_stream,
    run_layer,
)


class Attention(NamedTuple):
    """An attention sublayer, with the model's own attention function for the calls that need that."""

    plan: AttentionPlan
    function: AttentionFunction
    fused: AttentionSublayer
    around_attend: AttentionSublayer  # for a batch whose `attend` applies the scale and the dropout


class Child(NamedTuple):
    """A sublayer whose branch is a module that has to be called, such as a mixture of experts."""

    plan: ChildPlan
    module: nn.Module
    residual: Residual | None

    def call(self, sources: "Sources", x: Tensor) -> Tensor:
        result = call_with(self.module, {key: sources.get(item, x) for key, item in self.plan.arguments})
        return result if self.plan.place is None else result[self.plan.place]

    def run(self, call: Callable[[Tensor], Tensor], x: Tensor, residual: Tensor | None) -> Stream:
        """Return the next `(x, residual)`, with `call` as the branch."""
        if self.residual is None:
            return call(x), None
        branch = call(self.residual.branch_input(x))
        return as_stream(self.residual.add(branch, x if residual is None else residual))


Sublayer = Attention | AttentionSublayer | FeedForwardSublayer | Child
Input = AttentionBatch | Callable[[Tensor], Tensor] | None
"""What a call gives each sublayer: a batch for attention, the call itself for a child, and nothing for an MLP."""


class Layer(NamedTuple):
    sublayers: list[Sublayer]
    result: Any  # see `LayerPlan`


def bind_layer(module: nn.Module, plan: LayerPlan, is_packed: bool = False) -> Layer:
    residuals = bind_residuals(module, plan.steps)
    return Layer([_bind(module, *each, is_packed) for each in zip(plan.steps, residuals, strict=True)], plan.result)


def bind_residuals(module: nn.Module, steps: Sequence[SublayerPlan]) -> list[Residual]:
    """A sublayer applies the next one's pre-norm, so that this norm and the add before it are one kernel."""
    residuals = []
    is_normed = False
    for index, step in enumerate(steps):
        following = steps[index + 1].pre_norm if index + 1 < len(steps) else None
        norms_next = step.has_residual and step.post_norm is None and following is not None
        pre_norm = None if is_normed else bind_norm(module, step.pre_norm)
        post_norm = bind_norm(module, following if norms_next else step.post_norm)
        residuals.append(Residual(pre_norm, post_norm, step.dropout_p, norms_next))
        is_normed = norms_next
    return residuals


def run_sublayers(sublayers: Sequence[Sublayer], x: Tensor, inputs: Sequence[Input]) -> Tensor:
    """Return the layer's tokens. The sublayers between two children run together, as one Function where they can."""
    residual = None
    steps: list[blocks.Step] = []
    for sublayer, given in zip(sublayers, inputs, strict=True):
        if isinstance(sublayer, Child):
            assert callable(given)
            x, residual = sublayer.run(given, *run_layer(steps, x, residual))
            steps = []
        else:
            assert not callable(given)
            if isinstance(sublayer, Attention):
                sublayer = sublayer.fused if given is None or given.attend is None else sublayer.around_attend
            steps.append(blocks.Step(sublayer, given))
    return run_layer(steps, x, residual)[0]


def _bind(module: nn.Module, step: SublayerPlan, residual: Residual, is_packed: bool) -> Sublayer:
    plan = step.branch
    if isinstance(plan, ChildPlan):
        return Child(plan, follow(module, plan.module), residual if step.has_residual else None)
    if isinstance(plan, MlpPlan):
        return FeedForwardSublayer(bind_mlp(module, plan, is_packed), residual)
    sublayer = functools.partial(
        AttentionSublayer,
        [bind_projection(module, each, is_packed) for each in plan.qkv],
        bind_projection(module, plan.out, is_packed),
        plan.num_heads,
        plan.num_kv_heads,
        residual,
        q_norm=bind_norm(module, plan.q_norm),
        k_norm=bind_norm(module, plan.k_norm),
        rope_interleaved=plan.rope is not None and plan.rope.rotation.interleaved,
    )
    return Attention(
        plan,
        function_of(follow(module, plan.module), plan),
        fused=sublayer(scale=plan.scale, attention_dropout_p=plan.dropout_p),
        around_attend=sublayer(),
    )


class Sources:
    """Finds, in one call, the values that a plan refers to."""

    def __init__(self, module: nn.Module, arguments: Arguments, shape: Sequence[int]) -> None:
        self._module = module
        self._arguments = arguments
        self._shape = shape  # [batch, length]
        self._computed: dict[Computed, Tensor] = {}
        self.memory_length = 0

    def get(self, source: object, tokens: Tensor | None = None) -> Any:
        """Return what `source` stands for. A constant stands for itself."""
        if isinstance(source, Argument):
            return source.of(self._arguments)
        if isinstance(source, TokenSlot):
            return tokens
        if isinstance(source, Weight):
            return follow(self._module, source.path)
        if isinstance(source, Computed):
            if source not in self._computed:
                sizes = {BATCH: self._shape[0], LENGTH: self._shape[1], OTHER: self.memory_length}
                inputs = [self.get(weight) for weight in source.inputs]
                self._computed[source] = source.formula.run(inputs, sizes, self._arguments[0].device)
            return self._computed[source]
        if isinstance(source, tuple):
            return tuple([self.get(item, tokens) for item in source])
        return source

    def memory(self, plan: AttentionPlan) -> Tensor | None:
        memory = self.get(plan.memory)
        if memory is not None:
            self.memory_length = memory.shape[1]
        return memory

    def keywords(self, plan: AttentionPlan) -> dict[str, Any]:
        """Return the keyword arguments of the attention function."""
        keywords = {name: self.get(source) for name, source in plan.keywords}
        keywords["scaling"] = plan.scale
        keywords["dropout"] = plan.dropout_p
        return keywords

    def rope_tables(self, plan: AttentionPlan) -> tuple[Tensor, Tensor] | None:
        """Return cos and sin with one column for each pair, or None if only the model's own code can use them."""
        assert plan.rope is not None
        cos = one_column_per_pair(self.get(plan.rope.cos), plan.rope.rotation.layout)
        sin = one_column_per_pair(self.get(plan.rope.sin), plan.rope.rotation.layout)
        return None if cos is None or sin is None else (cos, sin)

    def cache_writer(self, plan: AttentionPlan) -> Callable[[Tensor, Tensor], None] | None:
        """Return a function that writes keys and values to the KV cache, or None if that holds some already."""
        from fusedformer.adapters.huggingface.caches import writer_of_empty

        assert plan.cache is not None
        return writer_of_empty(self.get(plan.cache.cache), plan.cache.is_cross, plan.cache.layer, plan.cache.dtypes)


@dataclasses.dataclass(frozen=True)
class WholeLayer(Part):
    match = staticmethod(match_layer)
    bind = staticmethod(bind_layer)

    def takes(self, module: nn.Module, x: Any) -> bool:
        """In training the blocks take less host time than the stock layer, so they pay at any size."""
        if not should_fuse("swap", x, at_any_size=module.training) or x.dim() != 3:
            return False
        return is_dynamo_compiling() or this_thread.attend_packed is None

    def apply(self, module: nn.Module, description: Layer, arguments: Arguments) -> Any:
        x = arguments[0]
        sources = Sources(module, arguments, x.shape[:2])
        inputs: list[Input] = []
        for sublayer in description.sublayers:
            if isinstance(sublayer, Attention):
                batch = _padded_batch(sublayer, sources, x)
                if batch is None:
                    return None
                inputs.append(batch)
            elif isinstance(sublayer, Child):
                inputs.append(functools.partial(sublayer.call, sources))
            else:
                inputs.append(None)
        return sources.get(description.result, run_sublayers(description.sublayers, x, inputs))


def _padded_batch(attention: Attention, sources: Sources, x: Tensor) -> AttentionBatch | None:
    """Return the call in the blocks' terms, or None if only the layer's own code can serve it."""
    plan = attention.plan
    memory = sources.memory(plan)
    if memory is not None and memory.shape[0] != x.shape[0]:
        return None
    rope = None
    if plan.rope is not None:
        rope = sources.rope_tables(plan)
        if rope is None:
            return None
    write_cache = None
    if plan.cache is not None:
        write_cache = sources.cache_writer(plan)
        if write_cache is None:
            return None

    mask = sources.get(plan.mask)
    keywords = sources.keywords(plan)
    if write_cache is None:
        key_count = x.shape[1] if memory is None else memory.shape[1]
        options = attention.function.block_options(x, key_count, mask, keywords)
        if options is not None:
            return AttentionBatch(memory=memory, rope=rope, **options)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if write_cache is not None:
            write_cache(k, v)
        return attention.function(q, k, v, mask, **keywords)[0].transpose(1, 2)

    return AttentionBatch(memory=memory, rope=rope, attend=attend)
