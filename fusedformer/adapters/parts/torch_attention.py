"""`nn.MultiheadAttention`'s arithmetic and mask conventions, on the attention kernels."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.adapters.comparing import Example, find_mismatch
from fusedformer.adapters.gating import is_dense
from fusedformer.adapters.installing import Adapter, Fusions
from fusedformer.adapters.observing.signatures import arguments_of
from fusedformer.adapters.refusal import log_refusal
from fusedformer.ops.attn import runs_kernels, torch_is_faster
from fusedformer.ops.attn.padded import attention
from fusedformer.ops.blocks import Projection
from fusedformer.ops.support.backends import KERNEL_DTYPES
from fusedformer.ops.support.guard import is_patched
from fusedformer.ops.support.precision import autocast_dtype


class Masks(NamedTuple):
    """As torch takes them: a boolean is True where a key is hidden, and a float is added to the score."""

    padding: Any
    pairs: Any
    is_causal: bool | None  # a hint that `pairs` is the causal mask


def why_unsupported(module: nn.MultiheadAttention) -> str | None:
    if is_patched(nn.MultiheadAttention.forward, "torch.nn"):
        return "its forward is patched"
    if module.bias_k is not None or module.add_zero_attn:
        return "add_bias_kv and add_zero_attn have no kernel"
    return None


def fits(module: Any, query: Tensor, key: Tensor, value: Tensor, masks: Masks) -> bool:
    """Whether a call is well-formed and within the kernels' reach. Torch runs the others, or says what is wrong."""
    padding, attn_mask, is_causal = masks
    if why_unsupported(module) is not None or (is_causal and attn_mask is None):
        return False
    for tensor in (key, value, padding, attn_mask, module.in_proj_weight, module.q_proj_weight, module.out_proj.weight):
        if not is_dense(tensor) or (tensor is not None and tensor.device != query.device):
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
        and runs_kernels("MultiheadAttention", query[..., : module.head_dim], None)
    )


def _batch_then_length(module: nn.MultiheadAttention, x: Tensor) -> list[int]:
    return list(x.shape[:-1] if module.batch_first else x.shape[:-1][::-1])


def _is_mask(mask: Tensor) -> bool:
    return mask.dtype == torch.bool or mask.dtype in KERNEL_DTYPES


def projections(module: Any, self_attention: bool) -> tuple[Projection, ...]:
    """For q, k and v where k and v have one input. Those with the same input stay stacked, and are one matmul."""
    if module._qkv_same_embed_dim and self_attention:
        return (Projection(module.in_proj_weight, module.in_proj_bias),)
    return _split_projections(module, 2 if module._qkv_same_embed_dim else 3)


def _split_projections(module: Any, count: int) -> tuple[Projection, ...]:
    sizes = [module.embed_dim] * 3 if count == 3 else [module.embed_dim, 2 * module.embed_dim]
    separate = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
    weights = module.in_proj_weight.split(sizes) if module._qkv_same_embed_dim else separate
    biases = [None] * count if module.in_proj_bias is None else module.in_proj_bias.split(sizes)
    return tuple(Projection(weight, bias) for weight, bias in zip(weights, biases, strict=True))


def mask_options(masks: Masks, heads: int) -> dict[str, Any]:
    """Torch's masks as arguments of `attention`."""
    padding, attn_mask, is_causal = masks
    if is_causal and padding is None:  # only then does torch take the hint in place of the mask
        return {"causal": "top_left"}
    options: dict[str, Any] = {}
    if attn_mask is not None:
        attn_mask = attn_mask[None, None] if attn_mask.dim() == 2 else attn_mask.unflatten(0, (-1, heads))
        options = {"mask": ~attn_mask} if attn_mask.dtype == torch.bool else {"bias": attn_mask}
    if padding is not None:
        padding = torch.atleast_2d(padding)
        if padding.dtype == torch.bool:
            options["key_mask"] = ~padding
        else:
            options["bias"] = padding[:, None, None] + options["bias"] if "bias" in options else padding[:, None, None]
    return options


def batch_first(module: nn.MultiheadAttention, x: Tensor) -> Tensor:
    """[B, L, d] from the module's layout."""
    if x.dim() == 2:
        return x[None]
    return x if module.batch_first else x.transpose(0, 1)


def in_layout_of(module: nn.MultiheadAttention, x: Tensor, like: Tensor) -> Tensor:
    if like.dim() == 2:
        return x[0]
    return x if module.batch_first else x.transpose(0, 1).contiguous()


def attend(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, options: dict[str, Any]) -> Tensor:
    """Our kernels, or torch's where those are the faster."""
    if options.keys() <= {"causal"} and torch_is_faster(q, k, dropout_p=dropout_p):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout_p, is_causal="causal" in options)
    return attention(q, k, v, dropout_p=dropout_p, **options)


@dataclass(frozen=True)
class TorchAttention(Adapter):
    """`nn.MultiheadAttention`, when it is called with `need_weights=False`, as the layers call it."""

    check: bool = False

    def fusions(self, module: Any) -> Fusions:
        return {"attention, if need_weights=False": why_unsupported(module)}

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        key, value = arguments.get("key"), arguments.get("value")
        masks = Masks(arguments.get("key_padding_mask"), arguments.get("attn_mask"), arguments.get("is_causal"))
        if (
            arguments.get("need_weights", True)
            or key is None
            or value is None
            or not fits(module, x, key, value, masks)
        ):
            return None
        if self.check and not torch.compiler.is_dynamo_compiling():
            kind = f"MultiheadAttention {x.device} {x.dtype} {autocast_dtype(x)} {module.training}"
            mismatch = find_mismatch(module, kind, x, lambda: Example(arguments_of((x,), arguments)))
            if mismatch is not None:
                return log_refusal(module, mismatch)
        layers = projections(module, x is key) if key is value else _split_projections(module, 3)
        heads: list[Tensor] = []
        for source, (weight, bias, *_) in zip((x, key, value), layers, strict=False):
            projected = batch_first(module, F.linear(source, weight, bias))
            count = weight.shape[0] // module.embed_dim
            heads += projected.unflatten(2, (count, module.num_heads, module.head_dim)).unbind(2)
        q, k, v = (operand.transpose(1, 2) for operand in heads)
        rate = float(module.dropout) if module.training else 0.0
        out = attend(q, k, v, rate, mask_options(masks, module.num_heads)).transpose(1, 2).flatten(2)
        return F.linear(in_layout_of(module, out, x), module.out_proj.weight, module.out_proj.bias), None
