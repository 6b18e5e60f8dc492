"""Fused attention behind Hugging Face's attention interface, registered on import.

The masks are the stock ones, so a model may treat them as it likes. A mask that is only padding and causality
carries a note that says so, and the kernels then never read it.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fusedformer.adapters.conditions import engages, is_plain
from fusedformer.adapters.hf.source import branches_on_sdpa, eager_function, has_own_attention
from fusedformer.kernels import runtime
from fusedformer.ops.attn.function import runs_kernels
from fusedformer.ops.attn.padded import attention
from fusedformer.ops.backends import log_step_down

NAME = "fusedformer"
NAMES = {"sdpa": NAME, "eager": f"{NAME}_eager"}  # by what they stand in for, whose masks differ

_HONOURED = {"dropout", "scaling", "is_causal", "position_bias", "softcap"}
# Bookkeeping, and what only flash attention reads because the mask says it too.
_HARMLESS = {
    *("use_cache", "return_dict", "num_items_in_batch", "shift_labels", "ignore_index", "labels", "logits_to_keep"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "encoder_hidden_states"),
    *("position_ids", "cache_position", "sliding_window", "deterministic", "seq_idx"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
}


class Replaced(NamedTuple):
    """What a swapped attention module ran before. Unpickling one imports this file, which registers the names."""

    name: str
    function: Callable[..., Any]


class _MaskNote(NamedTuple):
    key_mask: Tensor | None
    causal: bool | str
    version: int  # an edit in place voids the note


def _version(mask: Tensor) -> int:
    return 0 if torch.compiler.is_compiling() else mask._version


def _noted_mask(**request: Any) -> Tensor | None:
    if has_own_attention(type(request.get("config")).__module__):
        return masking_utils.eager_mask(**request)
    if str(request.get("device")) == "cpu" and runtime.simulated_gpu is None:  # no kernel would read the note
        return masking_utils.sdpa_mask(**request)
    with nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False):  # so that edits are counted
        mask = masking_utils.sdpa_mask(**request)
    pattern, offset = request.get("mask_function"), request.get("q_offset", 0)
    if mask is None or request.get("kv_offset", 0) != 0:
        return mask
    query_count, key_count = mask.shape[2:]
    causal: bool | str = False
    if pattern is not masking_utils.bidirectional_mask_function:
        if pattern is not masking_utils.causal_mask_function or isinstance(offset, Tensor):
            return mask
        if offset != 0 and offset != key_count - query_count:
            return mask
        causal = "top_left" if offset == 0 else "bottom_right"
    padding = masking_utils.prepare_padding_mask(request.get("attention_mask"), key_count, 0)
    key_mask = None if padding is None else padding[:, :key_count].bool().expand(mask.shape[0], key_count)
    mask.fusedformer_note = _MaskNote(key_mask, causal, _version(mask))
    return mask


def _mask_options(mask: Tensor | None, bias: Tensor | None, q: Tensor, k: Tensor, causal: bool) -> dict[str, Any]:
    """Their mask and position bias, as arguments of `attention`."""
    if mask is None:
        return {"causal": "top_left" if causal else False, "bias": bias}
    if mask.dtype != torch.bool:
        return {"bias": mask if bias is None else bias + mask}
    if mask.shape == (q.shape[0], 1, 1, k.shape[2]):
        return {"key_mask": mask[:, 0, 0], "bias": bias}
    note = getattr(mask, "fusedformer_note", None)
    if note is not None and (note.version != _version(mask) or mask.shape != (q.shape[0], 1, q.shape[2], k.shape[2])):
        note = None
    if note is not None and (bias is None or not note.causal or note.key_mask is None):
        return {"key_mask": note.key_mask, "causal": note.causal, "bias": bias}
    if bias is None:
        return {"mask": mask}
    # Beside a bias they hide keys with a finite score, so a query that sees none takes the mean of all values.
    return {"bias": torch.where(mask, bias, max(torch.finfo(k.dtype).min, torch.finfo(bias.dtype).min))}


def _eager_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, keywords: dict[str, Any]
) -> Any:
    function = eager_function(module)
    if function is None:
        raise NotImplementedError(f"{NAME}: {type(module).__name__} needs attn_implementation='eager' for this call")
    if causal:
        mask = torch.ones(1, 1, q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, q.new_zeros(()), torch.finfo(q.dtype).min)
    return function(module, q, k, v, mask, **keywords)


def _fits(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Their functions also broadcast, as for learned queries that serve a whole batch."""
    return (
        q.dim() == k.dim() == 4
        and k.shape[:-1] == v.shape[:-1]
        and q.shape[0] == k.shape[0]
        and q.shape[1] % k.shape[1] == 0
        and is_plain(mask)
        and runs_kernels(NAME, q, v)
    )


def _fused_attention(
    stands_in_for: str,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    call = module, query, key, value, attention_mask
    replaced = getattr(module, "replaced_attention", None)
    if replaced is not None and replaced.name != stands_in_for:
        replaced = None  # like a model that was never swapped, this one has since been set to our name
    if replaced is None and branches_on_sdpa(type(module).__module__):
        raise NotImplementedError(
            f"{NAME}: the code of {type(module).__name__} depends on the name of its attention implementation; "
            "load it with 'sdpa' or 'eager', and ff.swap will fuse what it can"
        )
    fuses = engages(NAME, query) and _fits(*call[1:])
    if replaced is not None and not fuses:
        return replaced.function(*call, **keywords)

    was = None if replaced is None else replaced.name
    unknown = [name for name, x in keywords.items() if not (x is None or name in _HONOURED or name in _HARMLESS)]
    softcap = keywords.get("softcap")
    wants_weights = keywords.get("output_attentions") or (was == "eager" and len(module._forward_hooks) > 0)
    causal = keywords.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    causal = was != "eager" and attention_mask is None and query.shape[2] > 1 and causal

    if fuses:
        if unknown:
            log_step_down(NAME, f"attention was given the unknown argument {unknown[0]}")
        elif not (wants_weights or (was == "sdpa" and softcap is not None)):  # sdpa drops or refuses a soft cap
            rate = keywords.get("dropout", 0.0) if module.training or was != "eager" else 0.0
            options = _mask_options(attention_mask, keywords.get("position_bias"), query, key, causal)
            out = attention(
                query, key, value, scale=keywords.get("scaling"), softcap=softcap, dropout_p=rate, **options
            )
            return out.transpose(1, 2).contiguous(), None
    if replaced is not None:
        return replaced.function(*call, **keywords)
    if unknown or wants_weights or softcap is not None:
        return _eager_attention(*call, causal, keywords)
    return sdpa_attention_forward(*call, **keywords)


for _stock, _mask in (("sdpa", _noted_mask), ("eager", masking_utils.eager_mask)):
    AttentionInterface.register(NAMES[_stock], partial(_fused_attention, _stock))
    AttentionMaskInterface.register(NAMES[_stock], _mask)
