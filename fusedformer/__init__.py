"""Fused Transformer kernels for PyTorch, and a thin Transformer built on them."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from fusedformer.ops.backends import backend
from fusedformer.ops.norm import add_layer_norm, add_rms_norm

if TYPE_CHECKING:
    from fusedformer import reference, testing

__version__ = "0.1.0"
__all__ = ["add_layer_norm", "add_rms_norm", "backend", "reference", "testing"]

_LAZY_MODULES = ("reference", "testing")


def __getattr__(name: str) -> ModuleType:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"fusedformer.{name}")
    raise AttributeError(f"module 'fusedformer' has no attribute {name!r}")
