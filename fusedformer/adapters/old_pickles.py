"""The names that whole models, pickled by version 0.1.0 after a swap, refer to.

Such a model loads with its stock layers. Its config still names our attention, until `swap` or `restore` is called.
"""

import importlib
from typing import Any

from torch import nn


def _blank(stock: type) -> nn.Module:
    return object.__new__(stock)


class Replaced(tuple[str, Any]):
    """An attention module's stock implementation: its name and its function."""

    def __new__(cls, *fields: Any) -> "Replaced":
        from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

        importlib.import_module("fusedformer.adapters.hf.by_name")
        AttentionInterface.register("fusedformer_eager", _stock_attention)
        AttentionMaskInterface.register("fusedformer_eager", masking_utils.eager_mask)
        return super().__new__(cls, fields)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)


def _stock_attention(module: Any, *args: Any, **kwargs: Any) -> Any:
    return module.replaced_attention[1](module, *args, **kwargs)


def __getattr__(name: str) -> Any:
    """torch.nn's fused classes."""
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(importlib.import_module("fusedformer.nn"), name)


def restore_attention(module: Any) -> None:
    replaced = vars(module).pop("replaced_attention", None)
    if replaced is not None and module.config._attn_implementation.startswith("fusedformer"):
        module.config._attn_implementation_internal = replaced[0]
