"""Attention on [batch, heads, length, head size] tensors."""

from typing import Literal, Unpack, overload

from torch import Tensor

from fusedformer.ops.attn.arguments import Keywords, Window, checked_options, checked_sizes, with_positive_scale
from fusedformer.ops.attn.function import attend
from fusedformer.ops.support.checks import check_tensor
from fusedformer.ops.support.precision import autocast_inputs

_OP = "attention"


class _Keywords(Keywords, total=False):
    key_mask: Tensor | None
    mask: Tensor | None
    bias: Tensor | None


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[_Keywords]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[_Keywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[_Keywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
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
    position_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`dropout(softmax(cap(scale * q k^T) + bias)) v`, without ever storing the scores. All options combine.

    Args:
        q, k, v: [B, H, Lq, D], [B, Hkv, Lk, D] and [B, Hkv, Lk, Dv], with any strides. Hkv divides H.
        causal: True if Lq equals Lk; otherwise the alignment. For two queries and four keys:

                ```text
                "top_left"  1 0 0 0     "bottom_right"  1 1 1 0
                            1 1 0 0                     1 1 1 1
                ```

        key_mask: [B, Lk], True to attend. What it hides may hold anything, even NaN.
        mask: broadcasts to [B, H, Lq, Lk], True to attend.
        bias: broadcasts to [B, H, Lq, Lk], and gets its gradient.
        window: (left, right) keys that a query sees beside its own position; None is unbounded.
        position_bias: [H, 2R + 1], trainable. Adds `position_bias[h, clamp(j - i, -R, R) + R]` to the score of
            query i and key j, as T5 does. Under "bottom_right", i is the query's position among the keys.
        sinks: [H], trainable. Each head's softmax gets one more score, which has no value (attention sinks).
        softcap: squashes scores to `softcap * tanh(score / softcap)`.
        scale: by default 1 / sqrt(D).
        dropout_p: the probability of dropping a weight.
        return_lse: also return the scores' differentiable fp32 logsumexp, [B, H, Lq].

    A query that sees no key gives zeros, a logsumexp of -inf (or its sink), and no gradient.
    """
    q, k, v = autocast_inputs(q, k, v)
    check_tensor(_OP, "q", q, shape=("B", "H", "Lq", "D"))
    sizes = checked_sizes(_OP, q, k, v, (q.shape[0], "Hkv", "Lk", q.shape[3]))
    q, scale = with_positive_scale(q, scale)
    inputs, options = checked_options(
        _OP,
        sizes,
        operands=(q, k, v),
        causal=causal,
        key_mask=key_mask,
        mask=mask,
        bias=bias,
        window=window,
        position_bias=position_bias,
        sinks=sinks,
        softcap=softcap,
        scale=scale,
        dropout_p=dropout_p,
    )
    out, lse = attend(_OP, inputs, options, return_lse)
    return (out, lse) if return_lse and lse is not None else out
