"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

import math

import torch
from torch import Tensor

from fusedformer.kernels.attn.call import Inputs
from fusedformer.ops.attn.arguments import resolve_options, with_rank
from fusedformer.ops.attn.function import attend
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
    _check_operands(query, key, value)
    out_shape = None
    if not (query.dim() == key.dim() == value.dim() == 4 and query.shape[:2] == key.shape[:2] == value.shape[:2]):
        rank = max(query.dim(), key.dim(), value.dim())
        query, key, value = (with_rank(tensor, max(rank, 4)) for tensor in (query, key, value))
        heads, kv_heads = _head_counts(query.shape[-3], key.shape[-3], value.shape[-3], enable_gqa)
        batch = _batch_shape(query, key, value)
        out_shape = (*batch, heads, query.shape[-2], value.shape[-1])[-rank:]
        query, key, value = _merged(query, batch, heads), _merged(key, batch, kv_heads), _merged(value, batch, kv_heads)

    mask = bias = None
    if attn_mask is not None:
        merged = _merged_mask(attn_mask, query, (*(out_shape or query.shape)[:-1], key.shape[2]))
        mask, bias = (merged, None) if merged.dtype == torch.bool else (None, merged)
    query, options = resolve_options(
        _OP, query, key, aligned=False, causal="top_left" if is_causal else False,
        window=None, softcap=None, scale=scale, dropout_p=dropout_p,
    )  # fmt: skip
    if query.shape[1] == 0:  # no heads, as in an empty 3-D batch: this product is as empty, and attached to autograd
        out = query @ key.mT @ value
    else:
        out = attend(_OP, Inputs(query, key, value, bias, mask=mask), options)[0]
    return out if out_shape is None else out.view(out_shape)


def _check_operands(query: Tensor, key: Tensor, value: Tensor) -> None:
    check_tensor(_OP, "query", query)
    dtypes, device = (query.dtype,), query.device
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(_OP, name, tensor, dtypes=dtypes, device=device)
        if tensor.dim() < 2 or tensor.shape[-1] == 0:
            raise ValueError(f"{_OP}: {name} has shape {list(tensor.shape)}, expected [..., length, head size > 0]")
    if key.shape[-1] != query.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(
            f"{_OP}: key has shape {list(key.shape)}, expected [..., {value.shape[-2]}, {query.shape[-1]}] "
            "from value's length and query's head size"
        )


def _merged_mask(attn_mask: Tensor, query: Tensor, scores_shape: tuple[int, ...]) -> Tensor:
    """Four axes, with the batch axes merged as the operands' are."""
    check_tensor(_OP, "attn_mask", attn_mask, dtypes=(torch.bool, query.dtype, *KERNEL_DTYPES), device=query.device)
    check_broadcasts(_OP, "attn_mask", attn_mask, scores_shape)
    attn_mask = with_rank(attn_mask, max(len(scores_shape), 4))
    if len(scores_shape) > 4 and any(size != 1 for size in attn_mask.shape[:-3]):
        attn_mask = attn_mask.expand(*scores_shape[:-3], -1, -1, -1)
    return attn_mask.flatten(0, -4)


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
