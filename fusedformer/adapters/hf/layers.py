"""A whole Hugging Face layer as calls of the two fused blocks. `known_layers` says where each kind keeps its parts.

Hooks, LoRA and patches may arrive after the swap, so the parts are looked up on each call. A layer that would have
to skip a hooked or unknown child runs its stock code, which calls children that are fused one by one.
"""

import inspect
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer._torch_compat import member
from fusedformer.adapters.adapter import Adapter, Fusions, adapters_of, fall_back, stock_class
from fusedformer.adapters.conditions import engages, is_bare
from fusedformer.adapters.hf.attention import AttentionAdapter
from fusedformer.adapters.hf.known_layers import (
    ATTENTIONS,
    BERT_OUTPUT,
    LAYERS,
    SPLIT_LAYERS,
    Attention,
    Layer,
    SplitLayer,
    SpreadMlp,
    Step,
)
from fusedformer.adapters.hf.layer_attention import Call, Heads, bind_attention, is_empty_cache
from fusedformer.adapters.hf.packing import Packing
from fusedformer.adapters.hf.rope import RotaryTables, one_column_per_pair
from fusedformer.adapters.known_code import KnownCode, digest
from fusedformer.adapters.mlp import Mlp, read_mlp
from fusedformer.adapters.norms import Dropout, add_and_norm, norm_obstacle
from fusedformer.adapters.sublayers import (
    Block,
    Called,
    Sublayer,
    bind_feed_forward,
    combined_rate,
    projection,
    run_sublayers,
)
from fusedformer.ops.support.modules import Linear

_LARGEST_FP16 = torch.finfo(torch.float16).max - 1000  # as transformers clamps


class Parts(NamedTuple):
    attention: Heads
    cross_attention: Heads | None
    feed_forward: Block | Called


@dataclass(frozen=True)
class WholeLayer(Adapter):
    layer: Layer
    attention: Attention

    def fusions(self, module: Any) -> Fusions:
        parts = self.parts(module)
        mlp, problem = self.layer.mlp, parts if isinstance(parts, str) else None
        rows = {"add + norm": problem or norm_obstacle(follow(module, mlp.norm))}
        if isinstance(mlp.branch, SpreadMlp):
            rows |= _spread_mlp(module, mlp.branch).fusions() if problem is None else {"feed-forward": problem}
        return rows

    def covers(self, module: Any) -> tuple[str, ...]:
        return tuple(path for path, _ in self.layer.wrappers)

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        if x.dim() != 3 or arguments.get("output_attentions"):
            return None
        parts = self.parts(module)
        if isinstance(parts, str):
            return fall_back(module, parts)
        return self.run_blocks(module, parts, x, arguments, None)

    def parts(self, module: Any) -> Parts | str:
        """What the blocks need of the layer as it is now, or why its own code must run."""
        row = self.layer
        if not row.code.matches(module):
            return "its code is patched"
        if (problem := _wrapper_obstacle(module, row.wrappers)) is not None:
            return problem
        if module.__dict__.get("chunk_size_feed_forward"):
            return "chunk_size_feed_forward is set"
        if row.relative_bias and not _has_one_wide_dtype(follow(module, row.mlp.norm), follow(module, row.mlp.branch)):
            return "T5 clamps and casts between its sublayers in fp16; use bf16"
        attention = self._heads(module, row.attention)
        cross = None if row.cross_attention is None else self._heads(module, row.cross_attention)
        if isinstance(attention, str):
            return attention
        return cross if isinstance(cross, str) else Parts(attention, cross, _feed_forward(module, row.mlp))

    def _heads(self, layer: nn.Module, step: Step) -> Heads | str:
        row, module = self.attention, follow(layer, step.branch)
        if not _can_skip(module, row.code):
            return f"{step.branch} is replaced or has hooks"
        adapters = adapters_of(module)
        if not (adapters and isinstance(adapters[0], AttentionAdapter)) or adapters[0].obstacle(module) is not None:
            return "its attention is not fused"
        rate = combined_rate(_dropout(module, row.output_dropout), _dropout(layer, step.dropout))
        if rate is None:
            return "a dropout module is replaced or has hooks"
        qkv = tuple(projection(member(module, name, None)) for name in row.qkv)
        out = projection(follow(layer, step.out or f"{step.branch}.{row.out}"))
        first, key, last = _shape(qkv[0]), _shape(qkv[-1]), _shape(out)
        if first is None or key is None or last is None:
            return f"a projection of {step.branch} is no linear layer"
        # Heads are counted as the stock code counts them, from the projections' widths: they may have been pruned.
        size = getattr(module, row.head_size)
        count = last[1] // size
        kv_count = key[0] // size if len(qkv) > 1 else (key[0] // size - count) // 2
        attention_rate = follow(module, row.dropout) if module.training else 0.0
        return Heads(row, module, qkv, out, count, kv_count, attention_rate, rate)

    def run_blocks(
        self, module: Any, parts: Parts, x: Tensor, arguments: dict[str, Any], packing: Packing | None
    ) -> Any:
        """The layer's output, or None for a call that only the stock code can serve."""
        row, keywords = self.layer, arguments
        mask, memory_mask = keywords.pop("attention_mask", None), keywords.pop("encoder_attention_mask", None)
        memory, rope = keywords.pop("encoder_hidden_states", None), keywords.pop("position_embeddings", None)
        cache, old_name = keywords.pop("cache", None), keywords.pop("past_key_values", None)
        cache = old_name if cache is None else cache
        if memory is not None and parts.cross_attention is None:
            return None
        if cache is not None and not is_empty_cache(cache, parts.attention.module):
            return None

        rope = _rope_tables(rope, packing) if self.attention.rope else None
        if self.attention.rope and rope is None:
            return None
        if packing is not None:
            x, memory = packing.tokens.pack(x), None if packing.memory is None else packing.memory.pack(memory)
        bias = memory_bias = None
        if row.relative_bias:
            bias, memory_bias = keywords.pop("position_bias", None), keywords.pop("encoder_decoder_position_bias", None)
            bias = _relative_bias(parts.attention.module, x) if bias is None else bias

        call = Call(x, None, mask, bias, rope, cache, packing, keywords)
        sublayers: list[Sublayer] = [(bind_attention(parts.attention, call), follow(module, row.attention.norm))]
        if memory is not None and parts.cross_attention is not None and row.cross_attention is not None:
            if row.relative_bias and packing is None and memory_mask is not None and memory_bias is None:
                # Beside a bias, even T5's zeros, a mask is finite: an empty source gives the mean of its values.
                memory_bias = x.new_zeros(1, parts.cross_attention.num_heads, x.shape[1], memory.shape[1])
            call = Call(x, memory, memory_mask, memory_bias, None, cache, packing, keywords)
            sublayers.append((bind_attention(parts.cross_attention, call), follow(module, row.cross_attention.norm)))
        sublayers.append((parts.feed_forward, follow(module, row.mlp.norm)))
        norm_first = getattr(module, row.norm_first) if isinstance(row.norm_first, str) else row.norm_first
        out = run_sublayers(x, sublayers, norm_first)

        if row.fp16_clamp is not None and out.dtype == torch.float16:
            clamped = out.clamp(-_LARGEST_FP16, _LARGEST_FP16)
            out = clamped if row.fp16_clamp == "always" else torch.where(out.isfinite().all(), out, clamped)
        if packing is not None and not packing.stays_packed_after(module):
            out = packing.tokens.unpack(out)
        return (out, bias, memory_bias) if row.relative_bias else out


@dataclass(frozen=True)
class BertOutput(Adapter):
    """A projection, then dropout + add + norm with the residual that the caller hands in."""

    def fusions(self, module: Any) -> Fusions:
        return {"add + norm": norm_obstacle(module.LayerNorm)}

    def takes(self, module: Any, x: Any) -> bool:
        """`x` may be the MLP's hidden layer, which is wider than the model."""
        dense = member(module, "dense", None)
        return engages(
            "swap", x, width=dense.out_features**2 // dense.in_features if hasattr(dense, "in_features") else None
        )

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        return add_and_norm(module.LayerNorm, module.dense(x), arguments["input_tensor"], module.dropout)


@dataclass(frozen=True)
class SplitFeedForward(Adapter):
    """The feed-forward sublayer of a layer that spreads it over two modules, as BERT does."""

    layer: SplitLayer
    method: str

    def fusions(self, module: Any) -> Fusions:
        problem = _wrapper_obstacle(module, self.layer.wrappers)
        return _spread_mlp(module, self.layer.mlp.branch).fusions() if problem is None else {"feed-forward": problem}

    def covers(self, module: Any) -> tuple[str, ...]:
        return ("intermediate",)

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        row = self.layer
        if (problem := _wrapper_obstacle(module, row.wrappers)) is not None:
            return fall_back(module, problem)
        sublayers = [(_feed_forward(module, row.mlp), follow(module, row.mlp.norm))]
        if self.method != "forward":
            return run_sublayers(x, sublayers, row.norm_first)
        # The layer's own code calls its attention, and then the block in place of its other two children.
        children = SimpleNamespace(
            attention=module.attention,
            intermediate=lambda hidden: None,
            output=lambda _, hidden: run_sublayers(hidden, sublayers, row.norm_first),
        )
        return inspect.unwrap(stock_class(module).forward)(children, x, **arguments)


def recognise(module: nn.Module) -> Adapter | None:
    """The adapter of a layer, or of a part that has a residual add, if `module` is one that we know."""
    if BERT_OUTPUT.matches(module):
        return BertOutput()
    if RotaryTables.fits(module):
        return RotaryTables()
    for layer in LAYERS:
        if layer.code.matches(module) and all(_holds(module, *wrapper) for wrapper in layer.wrappers):
            for attention in ATTENTIONS:
                if _holds(module, layer.attention.branch, attention.code):
                    return WholeLayer(layer, attention)
    for split in SPLIT_LAYERS:
        is_known = digest(getattr(type(module), split.method, None)) in split.code.digests
        # BLIP-2's Q-Former has BERT's method, but builds the children that it calls only if it will see text.
        if is_known and all(follow(module, path) is not None for path, _ in split.wrappers):
            return SplitFeedForward(split, split.method)
    return None


def follow(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = member(module, name, None)
    return module


def _holds(module: nn.Module, path: str, code: KnownCode) -> bool:
    try:
        return code.matches(module.get_submodule(path))
    except AttributeError:
        return False


def _can_skip(module: nn.Module | None, code: KnownCode) -> bool:
    return module is not None and is_bare(module) and code.matches(module)


def _wrapper_obstacle(layer: nn.Module, wrappers: tuple[tuple[str, KnownCode], ...]) -> str | None:
    for path, code in wrappers:
        if not _can_skip(follow(layer, path), code):
            return f"{path} is replaced or has hooks"
    return None


def _dropout(owner: nn.Module, path: str | None) -> Dropout:
    dropout = 0.0 if path is None else follow(owner, path)
    if isinstance(dropout, nn.Module):
        return 0.0 if type(dropout) is nn.Identity and is_bare(dropout) else dropout
    return dropout if owner.training else 0.0


def _spread_mlp(layer: nn.Module, paths: SpreadMlp) -> Mlp:
    activation = "gelu" if paths.activation is None else follow(layer, paths.activation)
    return Mlp(follow(layer, paths.up), activation, follow(layer, paths.down), _dropout(layer, paths.dropout))


def _feed_forward(layer: nn.Module, step: Step) -> Block | Called:
    dropout = _dropout(layer, step.dropout)
    if isinstance(step.branch, SpreadMlp):
        mlp = _spread_mlp(layer, step.branch)
        block = bind_feed_forward(mlp, dropout)
        return Called(mlp.run, dropout) if block is None else block
    module = follow(layer, step.branch)
    known = read_mlp(module)
    block = None if known is None else bind_feed_forward(known, dropout)
    return Called(module, dropout) if block is None else block


def _shape(layer: Any) -> tuple[int, int] | None:
    """(outputs, inputs)"""
    if isinstance(layer, Linear):
        return layer.weight.shape[0], layer.weight.shape[1]
    if hasattr(layer, "out_features") and hasattr(layer, "in_features"):
        return layer.out_features, layer.in_features
    return (layer.nf, layer.nx) if hasattr(layer, "nf") else None  # GPT-2's Conv1D


def _has_one_wide_dtype(norm: Any, mlp: Any) -> bool:
    dtype = norm.weight.dtype
    return dtype != torch.float16 and mlp.wo.weight.dtype == dtype


def _rope_tables(tables: Any, packing: Packing | None) -> Any:
    """(cos, sin) with one column for each angle, where theirs have two. None if only the stock code can use them."""
    if packing is not None:  # the stack has checked the module that made them
        return tuple(packing.tokens.pack(table[..., : table.shape[-1] // 2]) for table in tables)
    if tables is None or any(table.requires_grad or table.dim() != 3 for table in tables):
        return None
    cos, sin = (one_column_per_pair(table, "halves") for table in tables)
    return None if cos is None or sin is None else (cos, sin)


def _relative_bias(attention: Any, x: Tensor) -> Tensor | None:
    """T5's bias, from its own code: for each pair of positions, or for packed tokens for each distance."""
    if not attention.has_relative_attention_bias:
        return None
    if x.dim() == 3:
        return attention.compute_bias(x.shape[1], x.shape[1], device=x.device)
    reach = attention.relative_attention_max_distance  # all greater distances share its bucket
    return attention.compute_bias(1, 2 * reach + 1, device=x.device, past_seen_tokens=reach)[0, :, 0]
