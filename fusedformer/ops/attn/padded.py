"""Attention on [batch, heads, length, head size] tensors."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.attn.call import Inputs
from fusedformer.ops.attn.arguments import Window, check_operands, per_pair, resolve_options
from fusedformer.ops.attn.function import attend
from fusedformer.ops.checks import check_tensor
from fusedformer.ops.precision import autocast_inputs


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool | str = False,
    key_mask: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Any:
    """`dropout(softmax(cap(scale * q k^T) + bias)) v`, without ever storing the scores. All options combine.

    Args:
        q, k, v: [B, H, Lq, D], [B, Hkv, Lk, D] and [B, Hkv, Lk, Dv], with any strides. Hkv divides H.
        causal: True if Lq equals Lk; otherwise the alignment. For two queries and four keys:

                "top_left"  1 0 0 0     "bottom_right"  1 1 1 0
                            1 1 0 0                     1 1 1 1

        key_mask: [B, Lk], True to attend. What it hides may hold anything, even NaN.
        mask: broadcasts to [B, H, Lq, Lk], True to attend.
        bias: broadcasts to [B, H, Lq, Lk], and gets its gradient.
        window: (left, right) keys that a query sees beside its own position; None is unbounded.
        softcap: squashes scores to `softcap * tanh(score / softcap)`.
        scale: by default 1 / sqrt(D).
        return_lse: also return the scores' differentiable fp32 log-sum-exp, [B, H, Lq].

    A query that sees no key gives zeros, a log-sum-exp of -inf, and no gradient.
    """
    op = "attention"
    q, k, v = autocast_inputs(q, k, v)
    check_tensor(op, "q", q, shape=("B", "H", "Lq", "D"))
    check_operands(op, q, k, v, (q.shape[0], "Hkv", "Lk", q.shape[3]))
    key_count = k.shape[2]
    if key_mask is not None:
        check_tensor(op, "key_mask", key_mask, dtypes=(torch.bool,), shape=(q.shape[0], key_count), device=q.device)
    bias, mask = per_pair(op, "bias", bias, q, key_count), per_pair(op, "mask", mask, q, key_count)
    q, options = resolve_options(
        op, q, k, aligned=q.shape[2] == key_count,
        causal=causal, window=window, softcap=softcap, scale=scale, dropout_p=dropout_p,
    )  # fmt: skip
    out, lse = attend(op, Inputs(q, k, v, bias, key_mask, mask), options, return_lse)
    return (out, lse) if return_lse else out
