"""What `swap` did: a row for every norm, MLP, attention and loss, with what runs on the model's device."""

import collections
import dataclasses
import inspect
import math
import re
from typing import NamedTuple

from torch import Tensor, nn

from fusedformer.adapters.conditions import smallest_work
from fusedformer.adapters.tracing import is_projection
from fusedformer.ops.backends import forced_backend, use_kernels


class Entry(NamedTuple):
    """One part of one module."""

    path: str  # as in `named_modules`
    module: str  # the class's name
    part: str
    reason: str | None = None  # why it was left; None if it is fused
    runs: str = "fused"  # where and from what size, if it is


@dataclasses.dataclass(frozen=True)
class SwapReport:
    """Prints as a table, with one row for each kind of module, part and outcome."""

    entries: tuple[Entry, ...]
    notes: tuple[str, ...] = ()  # what `verify` found
    speedup: float | None = None  # stock time over swapped time, if they were timed

    @property
    def fused(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.reason is None]

    @property
    def left(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.reason is not None]

    def __repr__(self) -> str:
        counts = collections.Counter(entry[1:] for entry in self.fused + self.left)
        rows = [("Module", "Count", "Part", "Outcome")]
        for (module, part, reason, runs), count in counts.items():
            rows.append((module, str(count), part, runs if reason is None else f"left: {reason}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] + list(self.notes))


def has_kernels(weight: Tensor) -> bool:
    """Whether any kernel runs on this tensor's device and in its dtype."""
    try:
        return use_kernels("swap", weight if weight.is_floating_point() else weight.new_empty(0).float())
    except RuntimeError:  # they are forced, and cannot run
        return False


def where_it_runs(module: nn.Module, model: nn.Module, at_any_size: bool) -> str:
    """What a fused module runs on its present device."""
    weight = next(module.parameters(), next(model.parameters(), None))
    if weight is None:
        return "fused on a GPU"
    if not has_kernels(weight):
        return "stock: no kernel runs here" if weight.is_cuda else f"stock on {weight.device.type}, fused on a GPU"
    if at_any_size or not weight.is_cuda or forced_backend() is not None:
        return "fused"
    width = next((max(1, min(x.shape)) for x in module.parameters() if x.dim() in (1, 2)), 1)
    half, full = (math.ceil(smallest_work(weight.get_device(), fp32) / width**2) for fp32 in (False, True))
    return f"fused from {half:,} tokens a batch" + (f" ({full:,} in fp32)" if weight.element_size() == 4 else "")


_LOOKS = {
    "norm": re.compile(r"^[^_].*Norm"),
    "attention": re.compile(r"Attention|Attn|DeltaNet"),
    "feed-forward": re.compile(r"MLP|Mlp|FeedForward|FFN|Ffn|Experts|Intermediate|ActDense"),
}


def calls_sdpa(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "scaled_dot_product_attention" in code.co_names


def looks_like(module: nn.Module) -> str | None:
    """The part that a module which we did not recognise seems to be. Only the report goes by names."""
    if next(module.children(), None) is None and any(_LOOKS["norm"].search(x.__name__) for x in type(module).__mro__):
        return "norm"
    if calls_sdpa(module):
        return "attention"
    for part in ("feed-forward", "attention"):
        if _LOOKS[part].search(type(module).__name__) and next(module.parameters(), None) is not None:
            return part
    shapes = [
        (x.in_features, x.out_features) for x in module.children() if is_projection(x) and hasattr(x, "out_features")
    ]
    return "feed-forward" if any(inner > outer and (inner, outer) in shapes for outer, inner in shapes) else None
