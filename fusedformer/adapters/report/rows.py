"""The report's verdict and rows: one for every norm, MLP, attention and loss, with what runs on the model's device."""

import inspect
import math
import re
from typing import Any

from torch import Tensor, nn

from fusedformer.adapters.gating import smallest_work
from fusedformer.adapters.installing import positional_names
from fusedformer.adapters.parts.modules import NormModule
from fusedformer.adapters.recognising import Recognised, called_paths, is_linear, width_of
from fusedformer.adapters.report.entries import UNPADDING, Entry
from fusedformer.ops.support.backends import forced_backend, use_kernels

_NORM_NAMES = re.compile(r"^[^_].*Norm")
_NAMES = {
    "feed-forward": re.compile(r"MLP|Mlp|FeedForward|FFN|Ffn|Experts|Intermediate|ActDense"),
    "attention": re.compile(r"Attention|Attn|DeltaNet"),
}


def rows_of(model: nn.Module, found: dict[nn.Module, Recognised]) -> list[Entry]:
    """A part that no adapter speaks for gets a row that is left. A layer has none for what its children report."""
    fusions = {module: dict(each.fusions) for module, each in found.items()}
    covered = set()  # by a layer, which does their work
    for module, each in found.items():
        if each.plan is not None:
            called = {inner for path in called_paths(each.plan) for inner in module.get_submodule(path).modules()}
            skipped = [inner for inner in list(module.modules())[1:] if inner in found and inner not in called]
            covered.update(skipped)
            for name in {name for inner in skipped for name in fusions[inner]} - {"add + norm"}:
                fusions[module].pop(name, None)
    for module in reversed(found):  # children come first
        part = looks_like(module)
        reported = {
            name.replace("projections", "feed-forward") for inner in module.modules() for name in fusions.get(inner, ())
        }
        if (
            part is not None
            and (module not in covered or part == "norm")
            and not any(part in name for name in reported)
        ):
            fusions[module][part] = _why_left(module, part, found[module])
    return [
        Entry(
            path,
            type(module).__name__,
            part,
            reason,
            "" if reason else _where_it_runs(module, model, part, found[module], module in covered),
        )
        for path, module in model.named_modules()
        for part, reason in fusions.get(module, {}).items()
    ]


def verdict_of(model: nn.Module, entries: list[Entry], unpad: bool) -> str:
    weight = next(model.parameters(), None)
    device = "cpu" if weight is None else weight.device.type
    fused = {entry.part for entry in entries if entry.reason is None}
    reasons = {entry.part: entry.reason for entry in entries if entry.reason is not None}
    gains = ["skips its padding"] if UNPADDING in fused else []
    if weight is not None and has_kernels(weight) and fused - {UNPADDING, "loss"}:
        gains.append("runs the fused kernels")
    if "loss" in fused:
        gains.append("takes its training loss without holding the logits")
    verdict = f"On {device}, this model {' and '.join(gains) or 'runs its stock code, and gains nothing'}."

    takes_masks = any(
        hasattr(module, "get_input_embeddings") and getattr(module, "main_input_name", "") == "input_ids"
        for module in model.modules()
    )
    if takes_masks and not unpad:
        return f"{verdict} If your batches are padded, unpad=True would gain the most."
    if unpad and UNPADDING not in fused:
        return f"{verdict} It computes its padding, because {reasons[UNPADDING]}."
    if "fuse_loss=True" in reasons.get("loss", ""):
        return f"{verdict} In training, fuse_loss=True would gain more."
    return verdict if device == "cuda" else f"{verdict} The kernels need a GPU."


def has_kernels(tensor: Tensor) -> bool:
    """Whether any kernel runs on this tensor's device and in its dtype."""
    try:
        return use_kernels("swap", tensor if tensor.is_floating_point() else tensor.new_empty(0).float())
    except RuntimeError:  # they are forced, and cannot run
        return False


def _where_it_runs(module: nn.Module, model: nn.Module, part: str, found: Recognised, is_in_layer: bool) -> str:
    weight = next(module.parameters(), next(model.parameters(), None))
    if part == "loss":
        return "fused in training, when its forward is given labels"
    if weight is None:
        return "fused on a GPU"
    if not has_kernels(weight):
        return "stock: no kernel runs here" if weight.is_cuda else f"stock on {weight.device.type}, fused on a GPU"
    if not weight.is_cuda or forced_backend() is not None:
        return "fused"
    width = (found.adapter.width if isinstance(found.adapter, NormModule) else None) or width_of(module)
    if not width:
        return "fused in large batches"
    sizes = from_what_size(weight, width)
    is_layer = is_in_layer or found.plan is not None
    runs = f"fused in training, and in inference {sizes}" if is_layer else f"fused {sizes}"
    return f"{runs}, unless SDPA is the faster" if part.startswith("attention") else runs


def from_what_size(weight: Tensor, width: int) -> str:
    """Returns the words for the smallest batch that keeps this weight's GPU busy."""
    half, full = (math.ceil(smallest_work(weight.get_device(), fp32) / width**2) for fp32 in (False, True))
    return f"from {half:,} tokens a batch" + (f" ({full:,} in fp32)" if weight.element_size() == 4 else "")


def looks_like(module: nn.Module) -> str | None:
    """The part that a module seems to be. Nothing is fused on the strength of this: it goes by names."""
    if next(module.children(), None) is None and any(_NORM_NAMES.search(x.__name__) for x in type(module).__mro__):
        return "norm"
    if _calls_sdpa(module):
        return "attention"
    for part, names in _NAMES.items():
        if names.search(type(module).__name__) and next(module.parameters(), None) is not None:
            return part
    layers: list[Any] = [child for child in module.children() if is_linear(child)]
    shapes = [(layer.in_features, layer.out_features) for layer in layers if hasattr(layer, "out_features")]
    return "feed-forward" if any(inner > outer and (inner, outer) in shapes for outer, inner in shapes) else None


def _calls_sdpa(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "scaled_dot_product_attention" in code.co_names


def _why_left(module: nn.Module, part: str, found: Recognised) -> str:
    name = type(module).__name__
    if part == "attention":
        if _calls_sdpa(module):
            return "it calls torch's SDPA, which is a fused kernel already"
        return "its code is its own, or is patched; ff.attention may do its work"
    if part == "norm":
        reason = found.reasons.get(part, "it takes more than one argument")
        return f"{reason}; ff.add_layer_norm or ff.add_rms_norm may do its work"
    if "Experts" in name:
        return "we have no kernel for a mixture of experts"
    if part not in found.reasons or len(positional_names(type(module).forward)) > 1:
        return "it is part of a layer that is no chain of sublayers; an MLP in a module of its own would be fused"
    return f"{found.reasons[part]}; ff.feed_forward may do its work"
