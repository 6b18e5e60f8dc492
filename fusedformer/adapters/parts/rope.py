"""A model's RoPE tables, as the fused op takes them."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fusedformer._torch_compat import edit_count
from fusedformer.adapters.gating import is_dense, is_ordinary
from fusedformer.adapters.matching.rotations import TableLayout, match_doubled_tables
from fusedformer.adapters.observing.signatures import arguments_of
from fusedformer.adapters.parts.describing import Part, describe
from fusedformer.adapters.parts.masks import read_once
from fusedformer.ops.support.backends import can_read_values

_doubled = WeakIdKeyDictionary()  # tables that hold each angle twice by construction, each with its count of edits


@dataclasses.dataclass(frozen=True)
class RotaryTables(Part):
    """Notes the tables whose halves are the same by construction, so that nobody waits for the GPU to compare them."""

    match = staticmethod(match_doubled_tables)

    @staticmethod
    def bind(module: nn.Module, plan: bool) -> bool:
        return plan

    def takes(self, module: nn.Module, x: Any) -> bool:
        return not torch.compiler.is_compiling() and isinstance(x, Tensor) and x.is_cuda and is_ordinary(x)

    def run(self, module: nn.Module, x: Tensor, arguments: dict[str, Any]) -> Any:
        given = arguments_of((x,), arguments)
        are_doubled = describe(RotaryTables, module, given).description is True
        tables = self.proceed(module, x, **arguments)
        for table in tables if are_doubled else ():
            _doubled[table] = edit_count(table)
        return tables


def one_column_per_pair(table: Tensor, layout: TableLayout) -> Tensor | None:
    """The table as `rope` takes it, or None unless both features of each pair are known to rotate by one angle."""
    if table.requires_grad or not is_dense(table):
        return None
    half = table.shape[-1] // 2
    if layout in ("once", "first half"):
        return table if layout == "once" else table[..., :half]
    first, second = (slice(half), slice(half, None)) if layout == "halves" else (slice(0, None, 2), slice(1, None, 2))
    if layout == "halves" and not torch.compiler.is_compiling() and _doubled.get(table, -1) == edit_count(table):
        return table[..., first]
    if not can_read_values(table) or (table.is_cuda and table.is_inference()):  # each layer would wait to compare
        return None
    return table[..., first] if read_once(table, layout, lambda: table[..., first].equal(table[..., second])) else None
