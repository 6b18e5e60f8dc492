"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

import math

import torch
from torch import Tensor

from fusedformer.ops.attn.arguments import with_rank
from fusedformer.ops.attn.padded import attention
from fusedformer.ops.backends import KERNEL_DTYPES
from fusedformer.ops.checks import check_broadcasts, check_tensor
from fusedformer.ops.precision import autocast_inputs

_OP = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Torch's function of this name: leading axes broadcast, and `is_causal` aligns top-left.

    A boolean `attn_mask` is True to attend; a floating-point one is added to the scores.
    """
    query, key, value = autocast_inputs(query, key, value)
    check_tensor(_OP, "query", query)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(_OP, name, tensor, dtypes=(query.dtype,), device=query.device)
        if tensor.dim() < 2:
            raise ValueError(f"{_OP}: {name} has shape {list(tensor.shape)}, expected [..., length, head size]")
    if key.shape[-1] != query.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(
            f"{_OP}: key has shape {list(key.shape)}, expected [..., {value.shape[-2]}, {query.shape[-1]}] "
            "from value's length and query's head size"
        )
    rank = max(query.dim(), key.dim(), value.dim())
    query, key, value = (with_rank(tensor, max(rank, 4)) for tensor in (query, key, value))
    heads, kv_heads = _head_counts(query.shape[-3], key.shape[-3], value.shape[-3], enable_gqa)
    batch = _batch_shape(query, key, value)
    scores_shape = (*batch, heads, query.shape[-2], key.shape[-2])[-rank:]
    if attn_mask is not None:
        check_tensor(_OP, "attn_mask", attn_mask, dtypes=(torch.bool, query.dtype, *KERNEL_DTYPES), device=query.device)
        check_broadcasts(_OP, "attn_mask", attn_mask, scores_shape)
    if heads == 0:  # as in an empty 3-D batch; the product is empty too, and attached to autograd
        return (query @ key.mT @ value).view(*scores_shape[:-1], value.shape[-1])

    query, key, value = _merged(query, batch, heads), _merged(key, batch, kv_heads), _merged(value, batch, kv_heads)
    if attn_mask is not None and len(batch) > 1:
        attn_mask = with_rank(attn_mask, rank)
        shared = all(size == 1 for size in attn_mask.shape[:-3])
        attn_mask = (attn_mask if shared else attn_mask.expand(*batch, -1, -1, -1)).flatten(0, -4)

    is_boolean = attn_mask is not None and attn_mask.dtype == torch.bool
    out = attention(
        query, key, value, causal="top_left" if is_causal else False, scale=scale, dropout_p=dropout_p,
        mask=attn_mask if is_boolean else None, bias=None if is_boolean else attn_mask,
    )  # fmt: skip
    return out if rank == 4 else out.view(*scores_shape[:-1], out.shape[-1])


def _head_counts(query: int, key: int, value: int, enable_gqa: bool) -> tuple[int, int]:
    """(query heads, key and value heads). One broadcast key head is a group like any other."""
    heads = query if enable_gqa else next((count for count in (query, key, value) if count != 1), 1)
    for name, count in (("query", query), ("key", key), ("value", value)):
        if count not in (1, heads) and not (enable_gqa and 0 < count < heads and heads % count == 0):
            relation = "divide" if enable_gqa else "broadcast, without enable_gqa, to"
            raise ValueError(f"{_OP}: {name} has {count} heads, which does not {relation} {heads}")
    return heads, key if key == value else math.lcm(key, value)


def _batch_shape(query: Tensor, key: Tensor, value: Tensor) -> torch.Size:
    shapes = query.shape[:-3], key.shape[:-3], value.shape[:-3]
    if shapes[0] == shapes[1] == shapes[2]:
        return shapes[0]
    try:
        return torch.broadcast_shapes(*shapes)
    except RuntimeError:
        sizes = ", ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{_OP}: the batch axes of query, key and value do not broadcast: {sizes}") from None


def _merged(tensor: Tensor, batch: torch.Size, heads: int) -> Tensor:
    """[B, heads, L, D], with the batch axes broadcast and merged."""
    if tensor.shape[-3] != 1 and tensor.shape[-3] != heads:
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    if tensor.shape[:-2] != (*batch, heads):
        tensor = tensor.expand(*batch, heads, -1, -1)
    return tensor.flatten(0, -4)
