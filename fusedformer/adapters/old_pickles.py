"""The private names that whole models refer to, if version 0.1.0 or 0.2.0 swapped and pickled them.

Such a model loads with its stock layers. The config of one from 0.1.0 still names our attention, until `swap` or
`restore` is called.
"""

import importlib
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn


class Forgotten:
    """Stands for any adapter of 0.2.0, or any part of one. Nothing reads it."""


def _blank(stock: type[nn.Module], *_adapters: object) -> nn.Module:
    """Return what pickle fills with the module's state."""
    return object.__new__(stock)


class Replaced(tuple[str, Callable[..., Any]]):
    """An attention module's stock implementation in 0.1.0: its name and its function."""

    def __new__(cls, *fields: Any) -> "Replaced":
        from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

        importlib.import_module("fusedformer.hf")  # which registers the name that the config holds
        AttentionInterface.register("fusedformer_eager", _stock_attention)
        AttentionMaskInterface.register("fusedformer_eager", masking_utils.eager_mask)
        return super().__new__(cls, fields)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)


def _stock_attention(module: Any, *args: Any, **kwargs: Any) -> Any:
    return module.replaced_attention[1](module, *args, **kwargs)


def restore_attention(module: Any) -> None:
    """Give a module that 0.1.0 swapped its stock attention back."""
    replaced = vars(module).pop("replaced_attention", None)
    if replaced is not None and module.config._attn_implementation.startswith("fusedformer"):
        module.config._attn_implementation_internal = replaced[0]


def _torch_class(name: str) -> type[nn.Module]:
    """Return the class of `fusedformer.nn`, which 0.1.0 kept elsewhere."""
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(importlib.import_module("fusedformer.nn"), name)


def _forgotten(*names: str) -> dict[str, object]:
    return dict.fromkeys(names, Forgotten)


# The modules of `fusedformer.adapters` that are gone, and what pickles look for in each.
_MODULES: dict[str, dict[str, object]] = {
    # 0.1.0
    "hf_attention": {"Replaced": Replaced},
    "hf_classes": {"_blank": _blank},
    "torch_modules": {"__getattr__": _torch_class},
    # 0.2.0
    "adapter": {"_blank": _blank},
    "known_code": _forgotten("KnownCode"),
    "mlp": _forgotten("MlpAdapter"),
    "norms": _forgotten("NormAdapter"),
    "hf": {"__path__": []},
    "hf.attention": _forgotten("AttentionAdapter"),
    "hf.heads": _forgotten("Head"),
    "hf.known_layers": _forgotten("Attention", "Layer", "SplitLayer", "SpreadMlp", "Step"),
    "hf.known_stacks": _forgotten("Stack"),
    "hf.layers": _forgotten("BertOutput", "SplitFeedForward", "WholeLayer"),
    "hf.rope": _forgotten("RotaryTables"),
    "hf.unpad": _forgotten("PackedLayer", "Unpadded"),
    "torch_nn": {"__path__": []},
    "torch_nn.attention": _forgotten("Attention"),
    "torch_nn.layers": _forgotten("DecoderLayer", "Encoder", "EncoderLayer"),
}


def register_modules() -> None:
    """Make those modules importable. One that is a file again is left alone."""
    for name, members in _MODULES.items():
        path = Path(__file__).parent.joinpath(*name.split("."))
        if not (path.with_suffix(".py").exists() or (path / "__init__.py").exists()):
            module = types.ModuleType(f"{__package__}.{name}")
            vars(module).update(members)
            sys.modules[module.__name__] = module
