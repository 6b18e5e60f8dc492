"""The torch path of attention on padded batches, which the packed and cached paths reduce to."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.attn.call import Inputs, Options, unstack
from fusedformer.ops.dropout import torch_dropout
from fusedformer.ops.library import needs_gradient
from fusedformer.ops.precision import at_least_fp32, cast, without_autocast


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The intersection of two masks, where None shows everything."""
    return second if first is None else first if second is None else first & second


def window_mask(q: Tensor, k: Tensor, length_gap: Tensor | int, options: Options) -> Tensor | None:
    """Which keys each query's window shows. `length_gap` is Lk - Lq, as a number or per sequence."""
    if options.left is None and options.right is None:
        return None
    ahead = torch.arange(k.shape[2], device=q.device) - torch.arange(q.shape[2], device=q.device).view(1, 1, -1, 1)
    if options.bottom_right:
        ahead = ahead - length_gap
    return both(
        None if options.left is None else ahead >= -options.left,
        None if options.right is None else ahead <= options.right,
    )


def softmax_weights(
    q: Tensor, k: Tensor, visible: Tensor | None, bias: Tensor | None, options: Options, return_lse: bool = False
) -> tuple[Tensor, Any]:
    """The [B, H, Lq, Lk] weights, and their log-sum-exp if asked for."""
    scores = _grouped_product(q * options.scale, k.mT)
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    if visible is not None:  # as a term it is usually smaller than the scores, and costs nothing in backward
        bias = torch.where(visible, scores.new_zeros(()) if bias is None else bias, -math.inf)
    if bias is not None:
        scores = scores + bias
    lse = None
    if return_lse:
        blind = (scores == -math.inf).all(-1)
        lse = scores.masked_fill(blind[..., None], 0).logsumexp(-1).masked_fill(blind, -math.inf)
    return torch.ops.aten._safe_softmax(scores, -1), lse


def _grouped_product(per_query_head: Tensor, per_key_head: Tensor) -> Tensor:
    """A batched product in which neighbouring query heads share a key head, without copies of it."""
    batch_size, heads, length, width = per_query_head.shape
    kv_heads = per_key_head.shape[1]
    grouped = per_query_head.reshape(batch_size, kv_heads, heads // kv_heads * length, width)
    return (grouped @ per_key_head).view(batch_size, heads, length, per_key_head.shape[3])


def masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor | None,
    bias: Tensor | None,
    length_gap: Tensor | int,
    options: Options,
    return_lse: bool,
) -> tuple[Tensor, Any]:
    """Attention where hidden keys and values hold finite numbers: torch's fused op if it can, else the formula."""
    dtype, training = q.dtype, needs_gradient(q, k, v, bias)
    # On the CPU the fused op has no dropout, and its backward loses the denominator under a very large bias.
    fused = q.is_cpu and not (return_lse or options.softcap or options.dropout_p or (training and bias is not None))
    if training or not fused:  # that backward is also many times slower in 16 bits
        q, k, v = (tensor.to(at_least_fp32(dtype)) for tensor in (q, k, v))
    is_causal = fused and visible is None and bias is None and options[2:5] == (None, 0, False)
    if not is_causal:
        visible = both(visible, window_mask(q, k, length_gap, options))

    with without_autocast(q):
        if fused:
            if bias is not None:
                bias = bias if bias.dtype == torch.float32 == at_least_fp32(dtype) else bias.to(q.dtype)
                visible = bias if visible is None else torch.where(visible, bias, -math.inf)
            out = F.scaled_dot_product_attention(
                q, k, v, visible, is_causal=is_causal, scale=options.scale, enable_gqa=q.shape[1] != k.shape[1]
            )
            return cast(out, dtype), None
        weights, lse = softmax_weights(q, k, visible, bias, options, return_lse)
        return _grouped_product(torch_dropout(weights, options.dropout_p), v).to(dtype), lse


def torch_padded_attention(inputs: Inputs, options: Options, return_lse: bool) -> tuple[Tensor, Any]:
    q, k, v = unstack(inputs.q, inputs.k, inputs.v, options.kv_heads)
    visible = inputs.mask
    if inputs.key_mask is not None:
        k, v = (torch.where(inputs.key_mask[:, None, :, None], tensor, 0) for tensor in (k, v))
        visible = both(visible, inputs.key_mask[:, None, None, :])
    return masked_attention(q, k, v, visible, inputs.bias, k.shape[2] - q.shape[2], options, return_lse)
