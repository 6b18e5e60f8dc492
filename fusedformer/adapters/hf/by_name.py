"""`attn_implementation="fusedformer"`, which this file registers on import. It stands in for "sdpa"."""

import functools
import linecache
import re
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fusedformer.adapters.adapter import stock_class
from fusedformer.adapters.hf.attention import NAME, SDPA, as_additive, attend, eager_function, is_causal, knows_keywords
from fusedformer.ops.support.library import run_at_trace_time

# The helper, which sparse-attention models call, makes the same comparison for them.
_SDPA_BRANCH = re.compile(r"""_attn_implementation (==|!=|in|not in) .*["']sdpa|build_attention_mask_from_topk""")


def _mask(**request: Any) -> Tensor | None:
    own = _has_own_attention(type(request.get("config")).__module__)
    return (masking_utils.eager_mask if own else masking_utils.sdpa_mask)(**request)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keywords: Any) -> Any:
    if _may_branch_on_sdpa(type(module).__module__):
        raise NotImplementedError(
            f"{NAME}: the code of {type(module).__name__} may depend on the name of its attention implementation; "
            "load it with 'sdpa' or 'eager', and call ff.swap"
        )
    if knows_keywords(keywords) and not keywords.get("output_attentions"):
        return attend(sdpa_attention_forward, module, query, key, value, attention_mask, **keywords)
    eager = eager_function(stock_class(module).forward)
    if eager is None:
        raise NotImplementedError(f"{NAME}: {type(module).__name__} needs attn_implementation='eager' for this call")
    return attend(eager, module, query, key, value, _additive(module, attention_mask, query, key, keywords), **keywords)


def _additive(module: nn.Module, mask: Any, q: Tensor, k: Tensor, keywords: dict[str, Any]) -> Any:
    """The mask of "sdpa", as "eager" takes it."""
    if mask is None and is_causal(SDPA, module, q.shape[2], keywords):
        mask = torch.ones(1, 1, q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
    return mask if mask is None or mask.dtype != torch.bool else as_additive(mask, q.dtype)


@run_at_trace_time
def _has_own_attention(configuration_file: str) -> bool:
    """Some models accept any implementation's name, but attend by themselves and add the mask to their scores."""
    file = configuration_file.replace(".configuration_", ".modeling_")
    names = vars(sys.modules[file]) if file.startswith("transformers.models.") and file in sys.modules else {}
    return "ALL_ATTENTION_FUNCTIONS" not in names and any(
        "Attention" in name and getattr(value, "__module__", None) == file for name, value in names.items()
    )


@run_at_trace_time
def _may_branch_on_sdpa(file: str) -> bool:
    """Whether a model might take another path if "sdpa" had another name. With no source to read, it might."""
    return _search_for_branch(file)


@functools.cache
def _search_for_branch(file: str) -> bool:
    source = "".join(linecache.getlines(getattr(sys.modules.get(file), "__file__", None) or ""))
    return not source or _SDPA_BRANCH.search(source) is not None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
