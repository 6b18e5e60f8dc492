"""A Hugging Face attention module as a call of `attention_block`, on padded or on packed tokens."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache

from fusedformer.adapters.hf.attention import attention_function, kernel_options
from fusedformer.adapters.hf.known_layers import Attention
from fusedformer.adapters.hf.packing import Packing
from fusedformer.adapters.sublayers import Block, block_norm
from fusedformer.ops.attn.packed import varlen_attention
from fusedformer.ops.blocks import attention_block
from fusedformer.ops.support.modules import Linear


class Heads(NamedTuple):
    """One attention module's projections and settings, as they are for this call."""

    row: Attention
    module: Any
    qkv: tuple[Linear | nn.Module, ...]
    out: Linear | nn.Module
    num_heads: int
    num_kv_heads: int
    attention_dropout_p: float
    dropout_p: float  # on the sublayer's output


class Call(NamedTuple):
    """What a layer hands to an attention module."""

    x: Tensor
    memory: Tensor | None  # in cross-attention
    mask: Any
    bias: Tensor | None  # T5's: [1, H, Lq, Lk], or for packed tokens [H, 2R + 1]
    rope: tuple[Tensor, Tensor] | None
    cache: Any
    packing: Packing | None
    keywords: dict[str, Any]  # whatever else the attention function is given


def is_empty_cache(cache: Any, attention: Any) -> bool:
    """Whether attention would only fill this cache. Decoders make one by default, even in training."""
    if type(cache) is EncoderDecoderCache:
        return not cache.is_updated.get(attention.layer_idx) and is_empty_cache(cache.self_attention_cache, attention)
    return type(cache) is DynamicCache and cache.get_seq_length(attention.layer_idx) == 0


def bind_attention(heads: Heads, call: Call) -> Block:
    row, module = heads.row, heads.module
    options = _padded_options(heads, call) if call.packing is None else _packed_options(heads, call, call.packing)
    if call.rope is not None and (getattr(module, row.rope) if isinstance(row.rope, str) else row.rope):
        options["rope"] = call.rope
    if row.qk_norm:
        options["q_norm"] = block_norm(module.q_norm, call.x, feeds_matmul=True)
        options["k_norm"] = block_norm(module.k_norm, call.x, feeds_matmul=True)
    return partial(
        attention_block,
        qkv=heads.qkv if len(heads.qkv) > 1 else heads.qkv[0],
        out=heads.out,
        num_heads=heads.num_heads,
        num_kv_heads=heads.num_kv_heads,
        memory=call.memory,
        dropout_p=heads.dropout_p,
        **options,
    )


def _scale(heads: Heads) -> float:
    row, module = heads.row, heads.module
    return getattr(module, row.head_size) ** -0.5 if row.scale is None else getattr(module, row.scale)


def _padded_options(heads: Heads, call: Call) -> dict[str, Any]:
    module, keywords = heads.module, call.keywords | {"dropout": heads.attention_dropout_p, "scaling": _scale(heads)}
    if heads.row.window is not None:
        keywords["sliding_window"] = heads.row.window_of(module)
    if call.bias is not None:
        keywords["position_bias"] = call.bias
    if call.cache is None:
        batch, query_count = call.x.shape[:2]
        key_count = query_count if call.memory is None else call.memory.shape[1]
        q_shape = batch, heads.num_heads, query_count, getattr(module, heads.row.head_size)
        options = kernel_options(module, call.mask, call.x, q_shape, key_count, keywords)
        if options is not None and "cu_seqlens" not in options:
            return options | {"scale": keywords["scaling"], "attention_dropout_p": heads.attention_dropout_p}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if call.cache is not None:
            _fill_cache(call, module.layer_idx, k, v)
        return attention_function(module)(module, q, k, v, call.mask, **keywords)[0].transpose(1, 2)

    return {"attend": attend}


def _packed_options(heads: Heads, call: Call, packing: Packing) -> dict[str, Any]:
    queries, causal, window = packing.tokens, heads.module.is_causal, heads.row.window_of(heads.module)
    keys = queries if call.memory is None or packing.memory is None else packing.memory
    options: dict[str, Any] = {"scale": _scale(heads), "causal": causal}
    if window is not None and window < queries.max_seqlen:
        options["window"] = window - 1, 0 if causal else window - 1
    if call.bias is not None:
        options["position_bias"] = call.bias
    lengths = {"cu_seqlens": queries.cu_seqlens, "max_seqlen": queries.max_seqlen}
    if call.memory is not None:
        lengths |= {"memory_cu_seqlens": keys.cu_seqlens, "memory_max_seqlen": keys.max_seqlen}
    if call.cache is None:
        return options | lengths | {"attention_dropout_p": heads.attention_dropout_p}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        _fill_cache(call, heads.module.layer_idx, keys.unpack(k).transpose(1, 2), keys.unpack(v).transpose(1, 2))
        offsets = queries.cu_seqlens, keys.cu_seqlens, queries.max_seqlen, keys.max_seqlen
        return varlen_attention(q, k, v, *offsets, dropout_p=heads.attention_dropout_p, **options)

    return {"attend": attend}


def _fill_cache(call: Call, index: int, k: Tensor, v: Tensor) -> None:
    cache = call.cache
    if call.memory is not None:
        cache.is_updated[index], cache = True, cache.cross_attention_cache
    elif type(cache) is EncoderDecoderCache:
        cache = cache.self_attention_cache
    cache.update(k, v, index)
