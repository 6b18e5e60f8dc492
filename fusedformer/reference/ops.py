"""The ops as their formulas state them, with the signatures of the fused ones.

Each also takes `keep`, the dropout mask to use in place of a random one.
"""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS = {
    "relu": lambda x: x * (x > 0),
    "gelu": lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x * torch.sigmoid(x),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu2": lambda x: x.clamp(min=0) ** 2,
}


def _wide(x: Tensor) -> Tensor:
    """Like torch's own functions, the formulas round a 16-bit result once and not after every step."""
    return x if x.dtype == torch.float64 else x.float()


def dropout(x: Tensor, rate: float, keep: Tensor | None = None) -> Tensor:
    if keep is None:
        return F.dropout(x, rate)
    return x * keep / (1 - rate)


def _norm(summed: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
    rows = _wide(summed)
    if centred:
        rows = rows - rows.mean(-1, keepdim=True)
    rows = rows / torch.sqrt(rows.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        rows = rows * weight
    return rows if bias is None else rows + bias


def _offset(weight: Tensor | None, offset: float) -> Tensor | None:
    return None if weight is None else _wide(weight) + offset


def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    dropout_p: float = 0.0,
    return_sum: bool = False,
    keep: Tensor | None = None,
) -> Any:
    summed = dropout(x, dropout_p, keep) + (0 if residual is None else residual)
    normed = _norm(summed, _offset(weight, weight_offset), bias, eps, centred=True).to(x.dtype)
    return (normed, summed) if return_sum else normed


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    dropout_p: float = 0.0,
    return_sum: bool = False,
    keep: Tensor | None = None,
) -> Any:
    summed = dropout(x, dropout_p, keep) + (0 if residual is None else residual)
    normed = _norm(summed, _offset(weight, weight_offset), None, eps, centred=False).to(x.dtype)
    return (normed, summed) if return_sum else normed


def feed_forward(
    x: Tensor,
    w_in: Tensor,
    b_in: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    *,
    activation: str = "relu",
    w_gate: Tensor | None = None,
    b_gate: Tensor | None = None,
    dropout_p: float = 0.0,
    keep: Tensor | None = None,
) -> Tensor:
    def activate(values: Tensor) -> Tensor:
        return ACTIVATIONS[activation](_wide(values)).to(values.dtype)

    hidden = F.linear(x, w_in, b_in)
    hidden = activate(hidden) if w_gate is None else activate(F.linear(x, w_gate, b_gate)) * hidden
    return F.linear(dropout(hidden, dropout_p, keep), w_out, b_out)


def attention_weights(
    q: Tensor,
    k: Tensor,
    *,
    causal: bool | str = False,
    key_mask: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    window: tuple[int | None, int | None] | None = None,
    position_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the [B, H, Lq, Lk] softmax weights and their [B, H, Lq] logsumexp."""
    query_count = q.shape[2]
    key_count = k.shape[2]
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias

    own_position = torch.arange(query_count, device=q.device)[:, None]
    if causal == "bottom_right":
        own_position = own_position + key_count - query_count
    ahead = torch.arange(key_count, device=q.device) - own_position
    if position_bias is not None:
        radius = position_bias.shape[1] // 2
        scores = scores + position_bias[:, ahead.clamp(-radius, radius) + radius]
    left, right = window or (None, None)
    visible = scores != -math.inf
    if causal:
        visible = visible & (ahead <= 0)
    if left is not None:
        visible = visible & (ahead >= -left)
    if right is not None:
        visible = visible & (ahead <= right)
    if key_mask is not None:
        visible = visible & key_mask[:, None, None, :]
    if mask is not None:
        visible = visible & mask

    if sinks is not None:  # one more key, which every query sees
        scores = torch.cat([_wide(scores), _wide(sinks)[:, None, None].expand(*scores.shape[:3], 1)], -1)
        visible = F.pad(visible, (0, 1), value=True) & (scores != -math.inf)

    sees_no_key = ~visible.any(-1, keepdim=True)
    scores = _wide(scores).masked_fill(~visible, -math.inf).masked_fill(sees_no_key, 0)
    lse = scores.logsumexp(-1).masked_fill(sees_no_key[..., 0], -math.inf)
    return scores.softmax(-1).masked_fill(sees_no_key, 0)[..., :key_count], lse


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    key_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    keep: Tensor | None = None,
    **options: Any,
) -> Any:
    if key_mask is not None:
        k, v = (tensor.masked_fill(~key_mask[:, None, :, None], 0) for tensor in (k, v))
    weights, lse = attention_weights(q, k, key_mask=key_mask, **options)
    v = v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    out = dropout(weights.to(v.dtype), dropout_p, keep) @ v
    return (out, lse) if return_lse else out


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: bool = False,
    keep: Tensor | None = None,
    **options: Any,
) -> Any:
    """Attention on one sequence at a time. `keep` is [B, H, max_seqlen_q, max_seqlen_k]."""
    outs = []
    lses = []
    spans = zip(itertools.pairwise(cu_seqlens_q.tolist()), itertools.pairwise(cu_seqlens_k.tolist()), strict=True)
    for index, ((q_start, q_end), (k_start, k_end)) in enumerate(spans):
        rows = q[q_start:q_end], k[k_start:k_end], v[k_start:k_end]
        kept = None if keep is None else keep[index, :, : q_end - q_start, : k_end - k_start]
        out, lse = attention(*(x.transpose(0, 1)[None] for x in rows), return_lse=True, keep=kept, **options)
        outs.append(out[0].transpose(0, 1))
        lses.append(lse[0])
    unused = len(q) - int(cu_seqlens_q[-1])
    out = F.pad(torch.cat(outs), (0, 0, 0, 0, 0, unused))
    return (out, F.pad(torch.cat(lses, 1), (0, unused), value=-math.inf)) if return_lse else out
