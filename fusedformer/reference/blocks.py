"""The two sublayers, composed from the reference ops.

A projection is `(weight, bias)`, and a norm has the fields of `ff.Norm`. `keep` and `inner_keep` are the masks of
the dropout on the sublayer's output, and of the one inside it.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.reference import ops, positions


def _norm(x: Tensor, norm: Any) -> Tensor:
    if norm is None:
        return x
    options = {"eps": norm.eps, "weight_offset": norm.weight_offset}
    if not norm.rms:
        return ops.add_layer_norm(x, None, norm.weight, norm.bias, **options)
    return (ops.add_rms_norm(x, None, norm.weight, **options) + (0 if norm.bias is None else norm.bias)).to(x.dtype)


def _block(
    x: Tensor,
    sublayer: Callable[[Tensor], Tensor],
    pre_norm: Any = None,
    post_norm: Any = None,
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
    up: Any,
    down: Any,
    *,
    gate: Any = None,
    gate_first: bool | None = None,
    activation: str = "relu",
    activation_dropout_p: float = 0.0,
    inner_keep: Tensor | None = None,
    **frame: Any,
) -> Any:
    if gate_first is not None:
        half = len(up[0]) // 2
        first, second = ([None if t is None else t[rows] for t in up] for rows in (slice(half), slice(half, None)))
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

    return _block(x, sublayer, **frame)


def attention_block(
    x: Tensor,
    qkv: Any,
    out: Any,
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
    q_norm: Any = None,
    k_norm: Any = None,
    attention_dropout_p: float = 0.0,
    inner_keep: Tensor | None = None,
    **options: Any,
) -> Any:
    frame_names = "pre_norm", "post_norm", "residual", "dropout_p", "return_sum", "keep"
    frame = {name: options.pop(name) for name in frame_names if name in options}
    options |= {"dropout_p": attention_dropout_p, "keep": inner_keep}
    first, *others = [qkv] if isinstance(qkv[0], Tensor) else qkv
    counts = [num_heads, *[num_kv_heads or num_heads] * 2]

    def sublayer(x: Tensor) -> Tensor:
        projected = [F.linear(x, *first), *(F.linear(x if memory is None else memory, *other) for other in others)]
        size = sum(part.shape[-1] for part in projected) // sum(counts)
        heads = [part.unflatten(-1, (-1, size)).transpose(1, -2) for part in projected]
        q, k, v = torch.split(heads[0], counts, 1) if not others else (heads[0], *torch.cat(heads[1:], 1).chunk(2, 1))
        q, k = _norm(q, q_norm), _norm(k, k_norm)
        if rope is not None:
            q, k = positions.rope(q, k, *rope, interleaved=rope_interleaved)
        if cu_seqlens is None:
            attended = ops.attention(q, k, v, **options)
        else:
            key_offsets = cu_seqlens if memory_cu_seqlens is None else memory_cu_seqlens
            lengths = max_seqlen, memory_max_seqlen or max_seqlen
            attended = ops.varlen_attention(q, k, v, cu_seqlens, key_offsets, *lengths, **options)
        return F.linear(attended.transpose(1, -2).flatten(-2), *out)

    return _block(x, sublayer, **frame)
