"""The two sublayers, composed from the reference ops.

`keep` and `inner_keep` are the masks of the dropout on the sublayer's output, and of the one inside it.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.reference import ops, positions
from fusedformer.reference.arguments import Linear, Norm

_BLOCK_OPTIONS = "pre_norm", "post_norm", "residual", "dropout_p", "return_sum", "keep"


def _norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if not norm.rms:
        return ops.add_layer_norm(x, None, norm.weight, norm.bias, eps=norm.eps, weight_offset=norm.weight_offset)
    normed = ops.add_rms_norm(x, None, norm.weight, eps=norm.eps, weight_offset=norm.weight_offset)
    return normed if norm.bias is None else (normed + norm.bias).to(x.dtype)


def _halves(linear: Linear) -> tuple[Linear, Linear]:
    weight, bias = linear
    half = len(weight) // 2
    if bias is None:
        return (weight[:half], None), (weight[half:], None)
    return (weight[:half], bias[:half]), (weight[half:], bias[half:])


def _block(
    x: Tensor,
    sublayer: Callable[[Tensor], Tensor],
    pre_norm: Norm | None = None,
    post_norm: Norm | None = None,
    residual: Tensor | None = None,
    dropout_p: float = 0.0,
    return_sum: bool = False,
    keep: Tensor | None = None,
) -> Any:
    summed = ops.dropout(sublayer(_norm(x, pre_norm)), dropout_p, keep) + (x if residual is None else residual)
    out = summed if post_norm is None else _norm(summed, post_norm).to(x.dtype)
    return (out, summed) if return_sum else out


def feed_forward_block(
    x: Tensor,
    up: Linear,
    down: Linear,
    *,
    gate: Linear | None = None,
    gate_first: bool | None = None,
    activation: str = "relu",
    activation_dropout_p: float = 0.0,
    inner_keep: Tensor | None = None,
    **block_options: Any,
) -> Any:
    if gate_first is not None:
        first, second = _halves(up)
        gate, up = (first, second) if gate_first else (second, first)
    w_gate, b_gate = gate or (None, None)

    def sublayer(x: Tensor) -> Tensor:
        return ops.feed_forward(
            x,
            up[0],
            up[1],
            down[0],
            down[1],
            w_gate=w_gate,
            b_gate=b_gate,
            activation=activation,
            dropout_p=activation_dropout_p,
            keep=inner_keep,
        )

    return _block(x, sublayer, **block_options)


def attention_block(
    x: Tensor,
    qkv: Linear | Sequence[Linear],
    out: Linear,
    *,
    num_heads: int,
    num_kv_heads: int | None = None,
    memory: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int = 0,
    memory_cu_seqlens: Tensor | None = None,
    memory_max_seqlen: int = 0,
    rope: tuple[Tensor, Tensor] | None = None,
    rope_interleaved: bool = False,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    attention_dropout_p: float = 0.0,
    inner_keep: Tensor | None = None,
    **options: Any,
) -> Any:
    block_options = {name: options.pop(name) for name in _BLOCK_OPTIONS if name in options}
    options |= {"dropout_p": attention_dropout_p, "keep": inner_keep}
    first, *others = cast(Sequence[Linear], [qkv] if isinstance(qkv[0], Tensor) else qkv)
    kv_heads = num_kv_heads or num_heads
    head_counts = [num_heads, kv_heads, kv_heads]

    def sublayer(x: Tensor) -> Tensor:
        source = x if memory is None else memory
        projected = [F.linear(x, *first), *(F.linear(source, *other) for other in others)]
        head_size = sum(part.shape[-1] for part in projected) // sum(head_counts)
        heads = [part.unflatten(-1, (-1, head_size)).transpose(1, -2) for part in projected]
        if others:
            q = heads[0]
            k, v = torch.cat(heads[1:], 1).chunk(2, 1)
        else:
            q, k, v = torch.split(heads[0], head_counts, 1)
        q = _norm(q, q_norm)
        k = _norm(k, k_norm)
        if rope is not None:
            q, k = positions.rope(q, k, *rope, interleaved=rope_interleaved)
        if cu_seqlens is None:
            attended = ops.attention(q, k, v, **options)
        else:
            key_offsets = cu_seqlens if memory_cu_seqlens is None else memory_cu_seqlens
            lengths = max_seqlen, memory_max_seqlen or max_seqlen
            attended = ops.varlen_attention(q, k, v, cu_seqlens, key_offsets, *lengths, **options)
        return F.linear(attended.transpose(1, -2).flatten(-2), *out)

    return _block(x, sublayer, **block_options)
