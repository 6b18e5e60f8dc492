"""`nn.MultiheadAttention`'s arithmetic and mask conventions, on the attention kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.adapters.conditions import is_plain
from fusedformer.kernels.attn.call import Inputs, Options
from fusedformer.ops.attn.function import attend, runs_kernels
from fusedformer.ops.backends import KERNEL_DTYPES

OP = "MultiheadAttention"


def module_obstacle(module: nn.MultiheadAttention) -> str | None:
    if module.bias_k is not None or module.add_zero_attn:
        return "add_bias_kv and add_zero_attn have no kernel"
    return None


def fits(
    module: nn.MultiheadAttention, query: Tensor, key: Tensor, value: Tensor, padding: Any, attn_mask: Any
) -> bool:
    """Whether a call is well-formed and within the kernels' reach. Torch runs the others, or says what is wrong."""
    for tensor in (key, value, padding, attn_mask, module.in_proj_weight, module.q_proj_weight):
        if not is_plain(tensor) or (tensor is not None and tensor.device != query.device):
            return False
    if query.dim() not in (2, 3) or key.dim() != query.dim() or key.shape[:-1] != value.shape[:-1]:
        return False
    (*batch, query_count), (*key_batch, key_count) = _batch_then_length(module, query), _batch_then_length(module, key)
    pairs = (query_count, key_count)
    per_head = ((batch[0] if batch else 1) * module.num_heads, *pairs)
    return (
        batch == key_batch
        and (query.shape[-1], key.shape[-1], value.shape[-1]) == (module.embed_dim, module.kdim, module.vdim)
        and (padding is None or (padding.shape == (*batch, key_count) and _is_mask(padding)))
        and (attn_mask is None or (attn_mask.shape == (pairs if attn_mask.dim() == 2 else per_head)))
        and (attn_mask is None or _is_mask(attn_mask))
        and runs_kernels(OP, query[..., : module.head_dim], None)
    )


def _batch_then_length(module: nn.MultiheadAttention, x: Tensor) -> list[int]:
    return list(x.shape[:-1] if module.batch_first else x.shape[:-1][::-1])


def _is_mask(mask: Tensor) -> bool:
    return mask.dtype == torch.bool or mask.dtype in KERNEL_DTYPES


def _project(module: Any, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """q, k and v. Those with one input stay stacked: one product makes them, and one buffer takes their gradient."""
    inputs = [query, key, value]
    if module._qkv_same_embed_dim and key is value:
        inputs = [query] if query is key else [query, key]
    if len(inputs) == 1:
        return [F.linear(query, module.in_proj_weight, module.in_proj_bias)]
    sizes = [module.embed_dim] * 3 if len(inputs) == 3 else [module.embed_dim, 2 * module.embed_dim]
    separate = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
    weights = module.in_proj_weight.split(sizes) if module._qkv_same_embed_dim else separate
    biases = [None] * len(inputs) if module.in_proj_bias is None else module.in_proj_bias.split(sizes)
    return [F.linear(*layer) for layer in zip(inputs, weights, biases, strict=True)]


def _masks(padding: Tensor | None, attn_mask: Tensor | None, heads: int) -> tuple[Tensor | None, ...]:
    """(bias, key_mask, mask). Torch's boolean masks are True where a key is hidden."""
    bias = key_mask = mask = None
    if attn_mask is not None:
        attn_mask = attn_mask[None, None] if attn_mask.dim() == 2 else attn_mask.unflatten(0, (-1, heads))
        bias, mask = (None, ~attn_mask) if attn_mask.dtype == torch.bool else (attn_mask, None)
    if padding is not None:
        padding = torch.atleast_2d(padding)
        if padding.dtype == torch.bool:
            key_mask = ~padding
        else:
            bias = padding[:, None, None] if bias is None else bias + padding[:, None, None]
    return bias, key_mask, mask


def multi_head_attention(
    module: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    padding: Tensor | None,
    attn_mask: Tensor | None,
    is_causal: bool,
) -> Tensor:
    """The module's output, for a call that `fits`."""
    batch_axis = 0 if module.batch_first else 1
    operands: list[Any] = [None, None, None]
    for index, x in enumerate(_project(module, query, key, value)):
        x = x[None] if x.dim() == 2 else x.movedim(batch_axis, 0)
        operands[index] = x.unflatten(2, (x.shape[2] // module.head_dim, module.head_dim)).transpose(1, 2)
    causal = is_causal and padding is None  # only then does torch take the hint in place of the mask
    inputs = Inputs(*operands, *_masks(padding, None if causal else attn_mask, module.num_heads))
    rate = float(module.dropout) if module.training else 0.0
    options = Options(module.head_dim**-0.5, module.num_heads, right=0 if causal else None, dropout_p=rate)
    out = attend(OP, inputs, options)[0].transpose(1, 2).flatten(2)
    out = out[0] if query.dim() == 2 else out.movedim(0, batch_axis)
    return F.linear(out, module.out_proj.weight, module.out_proj.bias)
