"""The report's rows: one for every norm, MLP, attention and loss, with what runs on the model's device."""

import inspect
import math
import re
from typing import Any

from torch import Tensor, nn

from fusedformer.adapters.adapter import Fusions, adapters_of, positional_names
from fusedformer.adapters.conditions import smallest_work
from fusedformer.adapters.mlp import recognise_mlp
from fusedformer.adapters.norms import NormAdapter, recognise_norm
from fusedformer.adapters.report import Entry
from fusedformer.adapters.tracing import is_projection
from fusedformer.ops.support.backends import forced_backend, use_kernels

REPLACED_FORWARD = "forward is replaced on this instance; swap before that is done"
_NORM_NAMES = re.compile(r"^[^_].*Norm")
_NAMES = {
    "feed-forward": re.compile(r"MLP|Mlp|FeedForward|FFN|Ffn|Experts|Intermediate|ActDense"),
    "attention": re.compile(r"Attention|Attn|DeltaNet"),
}


def rows_of(model: nn.Module, fusions: dict[nn.Module, Fusions]) -> list[Entry]:
    """`fusions` says what each module's adapter does. A part that no adapter speaks for gets a row that is left."""
    reported = {module: set(parts) for module, parts in fusions.items()}
    for module, parts in fusions.items():
        for adapter in adapters_of(module):
            for path in adapter.covers(module):
                reported[module.get_submodule(path)] |= parts.keys()
    for module in fusions:  # children come first
        part = looks_like(module)
        found = {
            name.replace("projections", "feed-forward")
            for inner in module.modules()
            for name in reported.get(inner, ())
        }
        if part is not None and not any(part in name for name in found):
            fusions[module][part] = _why_left(module, part)
            reported[module].add(part)
    return [
        Entry(path, type(module).__name__, part, reason, "" if reason else _where_it_runs(module, model, part))
        for path, module in model.named_modules()
        for part, reason in fusions.get(module, {}).items()
    ]


def has_kernels(tensor: Tensor) -> bool:
    """Whether any kernel runs on this tensor's device and in its dtype."""
    try:
        return use_kernels("swap", tensor if tensor.is_floating_point() else tensor.new_empty(0).float())
    except RuntimeError:  # they are forced, and cannot run
        return False


def width_of(module: nn.Module) -> int:
    """The model's width, going by the module's first matrix or else by its vectors."""
    shapes = [x.shape for dim in (2, 1) for x in module.parameters() if not nn.parameter.is_lazy(x) and x.dim() == dim]
    return max(1, min(shapes[0])) if shapes else 1


def _where_it_runs(module: nn.Module, model: nn.Module, part: str) -> str:
    weight = next(module.parameters(), next(model.parameters(), None))
    if part == "loss" or weight is None:
        return "fused in training" if part == "loss" else "fused on a GPU"
    if not has_kernels(weight):
        return "stock: no kernel runs here" if weight.is_cuda else f"stock on {weight.device.type}, fused on a GPU"
    if not weight.is_cuda or forced_backend() is not None:
        return "fused"
    adapter = adapters_of(module)[0]
    width = (adapter.width if isinstance(adapter, NormAdapter) else None) or width_of(module)
    if width == 1:
        return "fused in large batches"
    half, full = (math.ceil(smallest_work(weight.get_device(), fp32) / width**2) for fp32 in (False, True))
    sizes = f"fused from {half:,} tokens a batch" + (f" ({full:,} in fp32)" if weight.element_size() == 4 else "")
    return f"{sizes}, unless SDPA is the faster" if part.startswith("attention") else sizes


def looks_like(module: nn.Module) -> str | None:
    """The part that a module seems to be. Nothing is fused on the strength of this: it goes by names."""
    if next(module.children(), None) is None and any(_NORM_NAMES.search(x.__name__) for x in type(module).__mro__):
        return "norm"
    if _calls_sdpa(module):
        return "attention"
    for part, names in _NAMES.items():
        if names.search(type(module).__name__) and next(module.parameters(), None) is not None:
            return part
    layers: list[Any] = [child for child in module.children() if is_projection(child)]
    shapes = [(layer.in_features, layer.out_features) for layer in layers if hasattr(layer, "out_features")]
    return "feed-forward" if any(inner > outer and (inner, outer) in shapes for outer, inner in shapes) else None


def _calls_sdpa(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "scaled_dot_product_attention" in code.co_names


def _why_left(module: nn.Module, part: str) -> str:
    name = type(module).__name__
    if part == "attention":
        if _calls_sdpa(module):
            return "it calls torch's SDPA, which is a fused kernel already"
        return "its code is its own, or is patched; ff.attention may do its work"
    if "forward" in vars(module):
        return REPLACED_FORWARD
    if part == "norm":
        return f"{recognise_norm(module)}; ff.add_layer_norm or ff.add_rms_norm may do its work"
    if "Experts" in name:
        return "we have no kernel for a mixture of experts"
    if "Intermediate" in name or len(positional_names(type(module).forward)) > 1:
        return "it is part of a layer whose code we do not know; an MLP in a module of its own would be fused"
    return f"{recognise_mlp(module)}; ff.feed_forward may do its work"
