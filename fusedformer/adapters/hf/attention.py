"""Fused attention for every model that uses Hugging Face's attention interface.

A swapped attention module runs its own code, but for two names in it: the table of attention functions, and the
rotary function. The config, and so the implementation's name and the masks, stay as they were.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fusedformer._torch_compat import forward_hooks_alone
from fusedformer.adapters.adapter import Adapter, Fusions, fall_back, stock_class
from fusedformer.adapters.conditions import engages, is_dense, is_idle, is_ordinary
from fusedformer.adapters.hf.masks import Documents, documents_in, structure_of, within_documents
from fusedformer.adapters.hf.rope import apply_rotary, rotation_of
from fusedformer.adapters.known_code import digest, global_names, is_own_code, rebound, redecorated, undecorated
from fusedformer.ops.attn import runs_kernels, torch_is_faster
from fusedformer.ops.attn.packed import varlen_attention
from fusedformer.ops.attn.padded import attention
from fusedformer.ops.support.library import run_at_trace_time
from fusedformer.ops.support.precision import matmul_dtype

NAME = "fusedformer"
_TABLE, _ROTARY = "ALL_ATTENTION_FUNCTIONS", "apply_rotary_pos_emb"


class Meaning(NamedTuple):
    """What a stock attention function computes."""

    eager: bool  # it returns the weights, drops out only in training, and takes causality from the mask alone
    extras: tuple[str, ...] = ()  # the keywords that it honours, beyond dropout and scaling


SDPA = Meaning(False, ("position_bias",))
_PLAIN_EAGER = "9646ea6abb", "2d4f03944c", "1bb4d28a33", "a83099c70a", "e068b0c548", "1755ef1dbf", "98972780c2"
_MEANINGS = {
    **dict.fromkeys(("8adc1785bf", "917d61a23d"), SDPA),  # of 5.17 and of 5.27
    **dict.fromkeys(_PLAIN_EAGER, Meaning(True)),  # Llama's, BERT's, ModernBERT's, CLIP's, ViT's, BLIP-2's, GPT-2's
    "48b7cdf158": Meaning(True, ("position_bias",)),  # T5's
    "a400732cf4": Meaning(True, ("softcap",)),  # Gemma 2's
    "c972505c99": Meaning(True, ("s_aux",)),  # GPT-OSS's
}
_TESTED = (5, 17) <= tuple(map(int, transformers.__version__.split(".")[:2])) <= (5, 27)

_UNDERSTOOD = {
    *("dropout", "scaling", "is_causal", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    # Bookkeeping, and what only flash attention reads because the mask says it too.
    *("use_cache", "return_dict", "num_items_in_batch", "shift_labels", "ignore_index", "labels", "logits_to_keep"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "encoder_hidden_states"),
    *("position_ids", "cache_position", "sliding_window", "deterministic", "seq_idx", "token_type_ids"),
}


_TORCH_SDPA = F.scaled_dot_product_attention if inspect.isbuiltin(F.scaled_dot_product_attention) else None
_STOCK_SDPA = sdpa_attention_forward if _TESTED and is_own_code(sdpa_attention_forward, "transformers.") else None


@run_at_trace_time
def _digest(function: Any) -> str:
    return digest(function) or ""


def meaning_of(function: Any) -> Meaning | None:
    """None for code that we have not read, or that is patched."""
    meaning = SDPA if function is _STOCK_SDPA else _MEANINGS.get(_digest(function))
    return None if meaning is SDPA and F.scaled_dot_product_attention is not _TORCH_SDPA else meaning


@run_at_trace_time
def _may_use_weights(file: str) -> bool:
    return _search_for_use_of_weights(file)


@functools.cache
def _search_for_use_of_weights(file: str) -> bool:
    """Unless a model also runs on functions that return none, and records them by hooks, which we can see."""
    models = [x for x in vars(sys.modules[file]).values() if getattr(x, "__module__", None) == file]
    models = [x for x in models if isinstance(x, type) and issubclass(x, transformers.PreTrainedModel)]
    return not any((x._supports_sdpa or x._supports_flash_attn) and x._can_record_outputs for x in models)


@dataclass(frozen=True)
class AttentionAdapter(Adapter):
    file: str  # the Python module that holds its `forward`
    eager_name: str  # of the attention function that the file falls back on
    rotates: bool

    def stock_function(self, module: Any) -> Any:
        file = sys.modules[self.file]
        return getattr(file, _TABLE).get_interface(module.config._attn_implementation, getattr(file, self.eager_name))

    def fusions(self, module: Any) -> Fusions:
        fusions = {"attention": self.obstacle(module)}
        if self.rotates:
            known = rotation_of(getattr(sys.modules[self.file], _ROTARY))
            fusions["RoPE"] = None if known else f"its {_ROTARY} is not code that we know; ff.rope may replace it"
        return fusions

    def obstacle(self, module: Any) -> str | None:
        name, meaning = module.config._attn_implementation, meaning_of(self.stock_function(module))
        if name == NAME:
            return None
        if meaning is None:
            return f"its attention function, {name!r}, is not code that we know; load the model with 'sdpa'"
        if _wants_weights(meaning, module):
            return "its attention weights may be wanted, by its config, its code or a hook; load the model with 'sdpa'"
        if getattr(module, "attn_logit_softcapping", None) and "softcap" not in meaning.extras:
            return f"{name!r} does not apply its soft cap; load the model with 'eager'"
        if meaning.eager and getattr(module, "reorder_and_upcast_attn", False):
            return "reorder_and_upcast_attn is on; load the model with 'sdpa'"
        return None

    def takes(self, module: Any, x: Any) -> bool:
        return False

    def rewrite(self, method: Any) -> Callable[..., Any]:
        file = sys.modules[self.file]
        replacements: dict[str, Any] = {_TABLE: _Table(file)}
        if self.rotates:
            replacements[_ROTARY] = lambda *args, **kwargs: apply_rotary(getattr(file, _ROTARY), *args, **kwargs)
        return redecorated(method, rebound(undecorated(method), replacements))


def recognise_attention(module: nn.Module) -> AttentionAdapter | None:
    return _recognise(stock_class(module).forward) if hasattr(module, "config") else None


@functools.cache
def _recognise(method: Any) -> AttentionAdapter | None:
    forward = undecorated(method)
    if forward is None or _TABLE not in forward.__code__.co_names:
        return None
    names = global_names(forward)
    eager_names = [name for name in names if name.endswith("eager_attention_forward")]
    file = forward.__globals__.get("__name__", "")
    if (
        _TABLE not in names
        or len(eager_names) != 1
        or getattr(sys.modules.get(file), "__dict__", 0) is not forward.__globals__
    ):
        return None
    return AttentionAdapter(file, eager_names[0], [name for name in names if name.startswith(_ROTARY)] == [_ROTARY])


@run_at_trace_time
def _eager_name(method: Any) -> tuple[str, str] | None:
    adapter = _recognise(method)
    return None if adapter is None else (adapter.file, adapter.eager_name)


def eager_function(method: Any) -> Any:
    """The attention function that a module's `forward` falls back on."""
    found = _eager_name(method)
    return found and getattr(sys.modules[found[0]], found[1])


def knows_keywords(keywords: dict[str, Any]) -> bool:
    """Whether "sdpa" honours all that these ask for."""
    return _unknown_keyword(SDPA, keywords) is None


class _Table:
    """A file's table of attention functions, each of which tries the kernels first."""

    def __init__(self, file: ModuleType) -> None:
        self.file = file

    def get_interface(self, name: str, default: Any) -> Any:
        return partial(attend, getattr(self.file, _TABLE).get_interface(name, default))

    def __getitem__(self, name: str) -> Any:
        return partial(attend, getattr(self.file, _TABLE)[name])


def _stock_function(module: Any) -> Any:
    return module.fused_by[0].stock_function(module)


def attention_function(module: nn.Module) -> Callable[..., Any]:
    """What a swapped attention module calls, with the arguments of Hugging Face's attention interface."""
    return partial(attend, _stock_function(module))


def kernel_options(
    module: nn.Module, mask: Any, x: Tensor, q_shape: tuple[int, ...], key_count: int, keywords: dict[str, Any]
) -> dict[str, Any] | None:
    """For a block that is yet to project `x` to queries: the options of its attention, but for scale and dropout.

    None if it should call `attention_function` instead.
    """
    meaning = meaning_of(_stock_function(module))
    if meaning is None or "read_index" in keywords or _obstacle(meaning, module, mask, keywords) is not None:
        return None
    shape = q_shape[0], q_shape[2], key_count
    documents = documents_in(keywords, shape[0] * shape[1], shape[0] * shape[2])
    options = _options(meaning, module, mask, documents, shape, matmul_dtype(x), keywords)
    if x.is_cuda:
        like = x.new_empty((), dtype=matmul_dtype(x))
        q, k = like.expand(q_shape), like.expand(*q_shape[:2], key_count, q_shape[3])
        return None if _stock_is_faster(meaning, q, k, options, keywords) else options
    return options


def attend(
    stock: Any,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *others: Any,
    **keywords: Any,
) -> Any:
    """`stock`'s result, from the kernels where they are the faster. Packed documents stay apart either way."""
    call = module, query, key, value
    packed = keywords.get("cu_seq_lens_q") is not None and "read_index" not in keywords  # a paged KV cache has a mask
    wanted = packed or (len(sizes := query.shape) == 4 and engages("attention", query, width=sizes[1] * sizes[3]))
    meaning = meaning_of(stock) if wanted else None
    if meaning is None:
        return stock(*call, attention_mask, *others, **keywords)
    shape = query.shape[0], query.shape[-2], key.shape[-2]
    documents = documents_in(keywords, shape[0] * shape[1], shape[0] * shape[2]) if packed else None
    obstacle = _obstacle(meaning, module, attention_mask, keywords)
    if obstacle is not None:
        fall_back(module, obstacle)
    elif not others and _fits(query, key, value) and (packed or runs_kernels("attention", query, value)):
        options = _options(meaning, module, attention_mask, documents, shape, key.dtype, keywords)
        if not _stock_is_faster(meaning, query, key, options, keywords):
            rate = keywords.get("dropout", 0.0) if module.training or not meaning.eager else 0.0
            return _run(query, key, value, scale=keywords.get("scaling"), dropout_p=rate, **options), None
    if documents is not None:
        attention_mask = _dense(meaning, module, attention_mask, documents, shape, query.dtype, keywords)
    return stock(*call, attention_mask, *others, **keywords)


def _run(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None = None, max_seqlen: int = 0, **options: Any
) -> Tensor:
    """[B, H, L, D] in, and [B, L, H, D] out."""
    if cu_seqlens is None:
        return attention(q, k, v, **options).transpose(1, 2).contiguous()
    batch, _, length, _ = q.shape
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    out = varlen_attention(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, **options)
    return out.unflatten(0, (batch, length))


def _fits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Their functions also broadcast, as for learned queries that serve a whole batch."""
    return (
        q.dim() == k.dim() == 4
        and is_ordinary(q)
        and k.shape[:-1] == v.shape[:-1]
        and q.shape[0] == k.shape[0]
        and q.shape[1] % k.shape[1] == 0
    )


def _unknown_keyword(meaning: Meaning, keywords: dict[str, Any]) -> str | None:
    for name, value in keywords.items():
        if value is not None and name not in _UNDERSTOOD and name not in meaning.extras:
            return name
    return None


def _obstacle(meaning: Meaning, module: Any, mask: Any, keywords: dict[str, Any]) -> str | None:
    unknown = _unknown_keyword(meaning, keywords)
    if unknown is not None:
        return f"its attention was given {unknown}, which we do not know"
    if not is_dense(mask):
        return f"its mask is a {type(mask).__name__}"
    if keywords.get("output_attentions") or _wants_weights(meaning, module):
        return "the attention weights may be wanted"
    return None


def _wants_weights(meaning: Meaning, module: Any) -> bool:
    if not meaning.eager:
        return False
    hooks = forward_hooks_alone(module)
    is_watched = hooks is None or not all(is_idle(hook) for hook in hooks)
    return is_watched or module.config.output_attentions or _may_use_weights(stock_class(module).__module__)


def is_causal(meaning: Meaning, module: Any, query_count: int, keywords: dict[str, Any]) -> bool:
    """Where there is no mask."""
    causal = keywords.get("is_causal")
    return not meaning.eager and query_count > 1 and (getattr(module, "is_causal", True) if causal is None else causal)


def as_additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask, as "eager" takes it."""
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def _dense(
    meaning: Meaning,
    module: Any,
    mask: Tensor | None,
    documents: Documents,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    keywords: dict[str, Any],
) -> Tensor:
    """The mask that keeps packed documents apart, in the form that the stock function takes."""
    whole = within_documents(mask, documents, shape)
    if mask is None and is_causal(meaning, module, shape[1], keywords):
        return whole.tril()
    return as_additive(whole, dtype) if mask is None and meaning.eager else whole


def _options(
    meaning: Meaning,
    module: Any,
    mask: Tensor | None,
    documents: Documents | None,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    keywords: dict[str, Any],
) -> dict[str, Any]:
    """Their mask and keywords, as options of `attention`, or with `cu_seqlens` of `varlen_attention`."""
    bias = keywords.get("position_bias")
    extras = {"softcap": keywords.get("softcap"), "sinks": module.sinks if "s_aux" in meaning.extras else None}
    extras = {name: value for name, value in extras.items() if value is not None}
    if mask is None:
        causal = is_causal(meaning, module, shape[1], keywords)
        if documents is None:
            return extras | {"causal": "top_left" if causal else False} | ({} if bias is None else {"bias": bias})
        if bias is None and documents.query_offsets is documents.key_offsets and shape[1] == shape[2]:
            return extras | {"causal": causal, "cu_seqlens": documents.query_offsets, "max_seqlen": documents.longest}
    else:
        found = structure_of(mask, documents, shape, finite=mask.dtype != torch.bool or bias is not None)
        if found is not None and (bias is None or "cu_seqlens" not in found):
            return extras | found | ({} if bias is None else {"bias": bias})
    if documents is not None:
        mask = _dense(meaning, module, mask, documents, shape, dtype, keywords)
    assert mask is not None
    if mask.dtype != torch.bool:
        return extras | {"bias": mask if bias is None else bias + mask}
    if bias is None:
        return extras | {"mask": mask}
    return extras | {"bias": torch.where(mask, bias, max(torch.finfo(dtype).min, torch.finfo(bias.dtype).min))}


def _stock_is_faster(meaning: Meaning, q: Tensor, k: Tensor, options: dict[str, Any], keywords: dict[str, Any]) -> bool:
    """Packed and windowed calls do less work in the kernels, and eager attention stores its scores."""
    if meaning.eager or "cu_seqlens" in options or "window" in options:
        return False
    masked = not options.keys() <= {"causal"} or options.get("causal") == "bottom_right"
    return torch_is_faster(q, k, masked=masked, dropout_p=keywords.get("dropout", 0.0))
