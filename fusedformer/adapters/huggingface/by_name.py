"""`attn_implementation="fusedformer"`, which this file registers on import. It stands in for "sdpa"."""

import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fusedformer.adapters.huggingface.attention import NAME, attend, default_function
from fusedformer.adapters.installing import stock_forward
from fusedformer.adapters.observing.graph import leaves
from fusedformer.adapters.parts.attention import as_additive, is_causal_in_sdpa, unknown_keyword
from fusedformer.ops.support.library import run_at_trace_time


def _mask(**request: Any) -> Tensor | None:
    own = _has_own_attention(type(request.get("config")).__module__)
    return (masking_utils.eager_mask if own else masking_utils.sdpa_mask)(**request)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keywords: Any) -> Any:
    if _may_branch_on_sdpa(type(module).__module__):
        raise NotImplementedError(
            f"{NAME}: the code of {type(module).__name__} may depend on the name of its attention implementation; "
            "load it with 'sdpa' or 'eager', and call ff.swap"
        )
    if unknown_keyword(keywords, ("position_bias",)) is None and not keywords.get("output_attentions"):
        return attend(sdpa_attention_forward, module, query, key, value, attention_mask, **keywords)
    eager = _eager_function(stock_forward(module))
    if eager is None:
        raise NotImplementedError(f"{NAME}: {type(module).__name__} needs attn_implementation='eager' for this call")
    return attend(eager, module, query, key, value, _additive(module, attention_mask, query, key, keywords), **keywords)


@run_at_trace_time
def _eager_function(forward: Any) -> Any:
    return default_function(inspect.unwrap(forward))


def _additive(module: nn.Module, mask: Any, q: Tensor, k: Tensor, keywords: dict[str, Any]) -> Any:
    """The mask of "sdpa", as "eager" takes it."""
    if mask is None and is_causal_in_sdpa(module, q.shape[2], keywords):
        mask = torch.ones(1, 1, q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
    return mask if mask is None or mask.dtype != torch.bool else as_additive(mask, q.dtype)


@run_at_trace_time
def _has_own_attention(configuration_file: str) -> bool:
    """Some models accept any implementation's name, but attend by themselves and add the mask to their scores."""
    file = configuration_file.replace(".configuration_", ".modeling_")
    if not file.startswith("transformers.models.") or file not in sys.modules:
        return False
    members = vars(sys.modules[file]).values()
    defines_layers = any(
        isinstance(value, type) and "Attention" in value.__name__ and value.__module__ == file for value in members
    )
    return defines_layers and not any(isinstance(value, AttentionInterface) for value in members)


@run_at_trace_time
def _may_branch_on_sdpa(file: str) -> bool:
    return _search_for_branch(file)


@functools.cache
def _search_for_branch(file: str) -> bool:
    """Whether a function of the model's file, or one that it imports, holds "sdpa" and reads the implementation's name.

    No call can show this: the branch may lie in any module of the model, and we are handed only one.
    """
    members = list(vars(sys.modules[file]).values()) if file in sys.modules else []
    methods = [
        each for cls in members if isinstance(cls, type) and cls.__module__ == file for each in vars(cls).values()
    ]
    codes = [inspect.unwrap(each).__code__ for each in (*members, *methods) if inspect.isfunction(inspect.unwrap(each))]
    return not codes or any("_attn_implementation" in x.co_names and "sdpa" in leaves(x.co_consts, str) for x in codes)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
