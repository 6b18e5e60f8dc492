"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

import math

import torch
from torch import Tensor

from fusedformer.kernels.attn.interface import Inputs, Options
from fusedformer.ops.attn.arguments import (
    Sizes,
    checked_options,
    overrides_torch_functions,
    with_positive_scale,
    with_rank,
)
from fusedformer.ops.attn.function import attend
from fusedformer.ops.attn.routes import torch_is_faster
from fusedformer.ops.support.backends import KERNEL_DTYPES, forced_backend
from fusedformer.ops.support.checks import check_broadcasts, check_tensor
from fusedformer.ops.support.precision import autocast_inputs, cast
from fusedformer.ops.torch_path.attention.direct import torch_sdpa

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

    A boolean `attn_mask` is True to attend; a floating-point one is added to the scores. Torch's
    `causal_upper_left` and `causal_lower_right` objects work too. Torch's own function gets the calls at which it is
    the faster (plain long attention, and fp32), unless the kernels are forced or deterministic algorithms are on.
    """
    causal: bool | str = "top_left" if is_causal else False
    if overrides_torch_functions(attn_mask) and (alignment := _alignment(attn_mask, query, key, is_causal)):
        causal = alignment
        attn_mask = None
    elif any(_only_torch_understands(tensor) for tensor in (query, key, value, attn_mask)):
        if forced_backend() == "kernels":
            raise RuntimeError(f"{_OP}: the kernels backend is forced, but an input is nested or a tensor subclass")
        return torch_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    query, key, value = autocast_inputs(query, key, value)
    _check_operands(query, key, value)
    out_shape = None
    if not (query.dim() == key.dim() == value.dim() == 4 and query.shape[:2] == key.shape[:2] == value.shape[:2]):
        rank = max(query.dim(), key.dim(), value.dim())
        query, key, value = (with_rank(tensor, max(rank, 4)) for tensor in (query, key, value))
        heads, kv_heads = _head_counts(query.shape[-3], key.shape[-3], value.shape[-3], enable_gqa)
        batch = _batch_shape(query, key, value)
        out_shape = (*batch, heads, query.shape[-2], value.shape[-1])[-rank:]
        query = _merged(query, batch, heads)
        key = _merged(key, batch, kv_heads)
        value = _merged(value, batch, kv_heads)

    mask = bias = None
    if attn_mask is not None:
        merged = _merged_mask(attn_mask, query, (*(out_shape or query.shape)[:-1], key.shape[2]))
        mask, bias = (merged, None) if merged.dtype == torch.bool else (None, merged)
    if isinstance(scale, Tensor) and not scale.requires_grad:  # as torch's own function takes it
        scale = float(scale)
    query, scale = with_positive_scale(query, scale)
    batch_size, heads, query_count, head_size = query.shape
    sizes = Sizes(batch_size, heads, key.shape[1], query_count, key.shape[2], head_size, query.dtype, query.device)
    inputs, options = checked_options(
        _OP, sizes, operands=(query, key, value), causal=causal, mask=mask, bias=bias, scale=scale, dropout_p=dropout_p
    )
    if query.shape[1] == 0:  # no heads, as in an empty 3-D batch: this matmul is as empty, and attached to autograd
        out = query @ key.mT @ value
    elif _goes_to_torch(inputs, options):
        out = torch_sdpa(
            query,
            key,
            value,
            cast(bias, query.dtype) if mask is None else mask,
            dropout_p,
            options.is_causal,
            scale=options.scale,
            enable_gqa=query.shape[1] != key.shape[1],
        )
    else:
        out = attend(_OP, inputs, options)[0]
    return out if out_shape is None else out.view(out_shape)


def _alignment(attn_mask: Tensor | None, query: Tensor, key: Tensor, is_causal: bool) -> str | None:
    """Return what one of torch's causal mask objects means; None for any other tensor."""
    from torch.nn.attention.bias import CausalBias, CausalVariant  # it imports the compiler, which takes a second

    if not isinstance(attn_mask, CausalBias) or any(map(_only_torch_understands, (query, key))):
        return None
    if is_causal:
        raise ValueError(f"{_OP}: attn_mask is a CausalBias, which cannot be combined with is_causal=True")
    sizes = attn_mask.seq_len_q, attn_mask.seq_len_kv
    if attn_mask.variant == CausalVariant.UPPER_LEFT or sizes[0] == sizes[1]:
        return "top_left"
    if sizes != (query.shape[-2], key.shape[-2]):
        raise ValueError(f"{_OP}: attn_mask is for {sizes[0]} queries and {sizes[1]} keys, which the inputs are not")
    return "bottom_right"


def _only_torch_understands(value: object) -> bool:
    """Nested tensors, and subclasses such as DTensor that bring their own implementation of torch's function."""
    if not isinstance(value, Tensor):
        return False
    return value.is_nested or (type(value) is not Tensor and (overrides_torch_functions(value) or _is_sharded(value)))


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def _goes_to_torch(inputs: Inputs, options: Options) -> bool:
    q, k, v = inputs.qkv
    masked = inputs.mask is not None or inputs.bias is not None
    if not torch_is_faster(q, k, masked=masked, dropout_p=options.dropout_p):
        return False
    if options.dropout_p == 1:  # torch's fused CUDA kernels give NaN
        return False
    # Torch has no bottom-right flag, takes no mask beside `is_causal`, and fuses only heads of one size.
    is_expressible = not options.bottom_right and not (masked and options.is_causal)
    return is_expressible and q.shape[3] == v.shape[3]


def _check_operands(query: Tensor, key: Tensor, value: Tensor) -> None:
    check_tensor(_OP, "query", query)
    dtypes = (query.dtype,)
    device = query.device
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
    """Return it with four axes, with the batch axes merged as the operands' are."""
    check_tensor(_OP, "attn_mask", attn_mask, dtypes=(torch.bool, query.dtype, *KERNEL_DTYPES), device=query.device)
    check_broadcasts(_OP, "attn_mask", attn_mask, scores_shape)
    attn_mask = with_rank(attn_mask, max(len(scores_shape), 4))
    if len(scores_shape) > 4 and any(size != 1 for size in attn_mask.shape[:-3]):
        attn_mask = attn_mask.expand(*scores_shape[:-3], -1, -1, -1)
    return attn_mask.flatten(0, -4)


def _head_counts(query: int, key: int, value: int, enable_gqa: bool) -> tuple[int, int]:
    """Return (query heads, key and value heads). One broadcast key head is a group like any other."""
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
    """Return [B, heads, L, D], with the batch axes broadcast and merged."""
    if tensor.shape[-3] != 1 and tensor.shape[-3] != heads:
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    if tensor.shape[:-2] != (*batch, heads):
        tensor = tensor.expand(*batch, heads, -1, -1)
    return tensor.flatten(0, -4)
