"""What a Hugging Face model's code says about its attention, where its config says nothing."""

import functools
import inspect
import linecache
import re
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from fusedformer.ops.library import run_at_trace_time

# The helper, which sparse-attention models call, makes the same comparison for them.
_SDPA_BRANCH = re.compile(r"""_attn_implementation (==|!=|in|not in) .*["']sdpa|build_attention_mask_from_topk""")


def uses_interface(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names and hasattr(module, "config")


def eager_function(module: nn.Module) -> Callable[..., Any] | None:
    """The model's own attention, which its `forward` names as the default."""
    forward = inspect.unwrap(type(module).forward)
    names = [name for name in forward.__code__.co_names if name.endswith("eager_attention_forward")]
    return forward.__globals__.get(names[0]) if len(names) == 1 else None


@run_at_trace_time
def has_own_attention(configuration_file: str) -> bool:
    """Some models accept any implementation's name, but attend by themselves and add the mask to their scores."""
    file = configuration_file.replace(".configuration_", ".modeling_")
    names = vars(sys.modules[file]) if file.startswith("transformers.models.") and file in sys.modules else {}
    return "ALL_ATTENTION_FUNCTIONS" not in names and any(
        "Attention" in name and getattr(value, "__module__", None) == file for name, value in names.items()
    )


@run_at_trace_time
def branches_on_sdpa(file: str) -> bool:
    """Whether a model would take another path if "sdpa" had another name."""
    return _search_for_branch(file)


@functools.cache
def _search_for_branch(file: str) -> bool:
    source = "".join(linecache.getlines(getattr(sys.modules.get(file), "__file__", None) or ""))
    return _SDPA_BRANCH.search(source) is not None
