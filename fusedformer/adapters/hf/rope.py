"""Hugging Face's `apply_rotary_pos_emb`, on the fused op."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fusedformer._torch_compat import edit_count
from fusedformer.adapters.adapter import Adapter, Fusions, stock_class
from fusedformer.adapters.conditions import engages, is_bare, is_dense
from fusedformer.adapters.hf.masks import read_once
from fusedformer.adapters.known_code import digest, is_own_code
from fusedformer.ops.rotary import rope
from fusedformer.ops.support.backends import can_read_values
from fusedformer.ops.support.precision import autocast_dtype


class Rotation(NamedTuple):
    table: str  # how it holds each pair's angle: in both "halves", in "neighbours", in its "first half" or "once"
    interleaved: bool = False
    promotes: bool = True  # the result has the table's dtype, if that is wider


_ROTATIONS = {
    "c6b0742b10": Rotation("halves"),  # Llama
    "5b451c254b": Rotation("halves"),  # GPT-NeoX
    "9ffe06b79c": Rotation("halves"),  # Phi-3
    "3c734e6f5a": Rotation("halves", promotes=False),  # OLMo
    "9b4d00d94e": Rotation("halves", promotes=False),  # ModernBERT
    "d4fb3a1fb9": Rotation("neighbours", interleaved=True, promotes=False),  # Cohere
    "362658ae44": Rotation("first half", interleaved=True),  # GLM
    "7a1a00df32": Rotation("once"),  # GPT-OSS
}


def rotation_of(function: Any) -> Rotation | None:
    if isinstance(function, nn.Module) and not is_bare(function):  # the `kernels` package makes it a module
        return None
    return _ROTATIONS.get(digest(function) or "")


# The rotary embeddings of Llama, Qwen2 and ModernBERT, in 5.17 and in 5.27.
_DOUBLING_CODE = "12be714bc7", "409fa765b5", "19eb4e9546", "9fa8812781", "ebe100cb99"
_doubled = WeakIdKeyDictionary()  # the tables that it made, each with its count of edits


@dataclass(frozen=True)
class RotaryTables(Adapter):
    """Notes tables that hold each angle twice by construction, so that nobody waits for the GPU to compare halves."""

    @staticmethod
    def fits(module: nn.Module) -> bool:
        function = stock_class(module).forward
        while hasattr(function, "__wrapped__") and is_own_code(function, ("transformers.", "torch.utils.")):
            function = function.__wrapped__  # `no_grad` too
        return digest(function) in _DOUBLING_CODE

    def fusions(self, module: Any) -> Fusions:
        return {}

    def takes(self, module: Any, x: Any) -> bool:
        return not torch.compiler.is_compiling() and engages("rope", x, at_any_size=True)

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        tables = self.proceed(module, x, **arguments)
        for table in tables:
            _doubled[table] = edit_count(table)
        return tables


def one_column_per_pair(table: Tensor, layout: str) -> Tensor | None:
    """The table as `rope` takes it, or None unless both features of each pair are known to turn by one angle."""
    half = table.shape[-1] // 2
    if layout in ("once", "first half"):
        return table if layout == "once" else table[..., :half]
    first, second = (slice(half), slice(half, None)) if layout == "halves" else (slice(0, None, 2), slice(1, None, 2))
    if layout == "halves" and not torch.compiler.is_compiling() and _doubled.get(table, -1) == edit_count(table):
        return table[..., first]
    agree = can_read_values(table) and read_once(table, layout, lambda: table[..., first].equal(table[..., second]))
    return table[..., first] if agree else None


def apply_rotary(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """`stock(q, k, cos, sin)`"""
    is_usual = len(args) == 4 and kwargs in ({}, {"unsqueeze_dim": 1})
    if not (is_usual and _fits(*args)) or (rotation := rotation_of(stock)) is None:
        return stock(*args, **kwargs)
    q, k, *tables = args
    cos, sin = (one_column_per_pair(table, rotation.table) for table in tables)
    if cos is None or sin is None:
        return stock(*args)
    q, k = rope(q, k, cos, sin, interleaved=rotation.interleaved)
    if rotation.promotes and not (torch.is_grad_enabled() and autocast_dtype(q)):  # a KV cache may count on the dtype
        dtype = torch.promote_types(q.dtype, cos.dtype)
        return q.to(dtype), k.to(dtype)
    return q, k


def _fits(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """The compiler fuses the stock function by itself."""
    return (
        len(shape := q.shape) == 4
        and engages("rope", q, width=shape[1] * shape[3])
        and not torch.compiler.is_compiling()
        and all(is_dense(x) for x in (k, cos, sin))
        and (q.shape[0], q.shape[2:], q.dtype) == (k.shape[0], k.shape[2:], k.dtype)
        and cos.shape == sin.shape
        and cos.shape[:-1] in ((1, q.shape[2]), (q.shape[0], q.shape[2]))
        and not (cos.requires_grad or sin.requires_grad)
        and (not cos.is_inference() or cos in _doubled)  # or each layer would wait to compare its halves
    )
