"""Swapping the kernels into a model, and out again.

A module is fused by giving it a subclass of its own class. Nothing else about it changes, and no other instance does.
"""

import dataclasses
import sys
from contextlib import ExitStack
from typing import Any

from torch import nn

from fusedformer._torch_compat import ops_called
from fusedformer.adapters import old_pickles, verification
from fusedformer.adapters.adapter import STOCK_CLASSES, Adapter, Fusions, install, positional_names
from fusedformer.adapters.loss import LossAdapter, recognise_loss
from fusedformer.adapters.mlp import recognise_mlp
from fusedformer.adapters.norms import recognise_norm
from fusedformer.adapters.report import Entry, SwapReport, calls_sdpa, has_kernels, looks_like, where_it_runs
from fusedformer.adapters.torch_nn.layers import ADAPTERS as TORCH_ADAPTERS


def swap(
    model: nn.Module, fuse_loss: bool = False, verify: Any = None, *, unpad: bool = False, timed: bool = False
) -> SwapReport:
    """Make `model` run the fused kernels, in place, and report what was fused and what was left.

    Args:
        fuse_loss: in training, a language model that is given labels computes its loss without ever holding the
            logits, and returns None for them.
        verify: example inputs: a tensor, a tuple of arguments or a dict of keyword arguments. If the outputs
            change by more than rounding explains, the swap is undone and a RuntimeError raised.
        unpad: a Hugging Face model runs its layers on real tokens alone, on any device. Its hidden states at padded
            positions become zeros; see docs/unpadding.md.
        timed: also time the stock and the swapped model on those inputs, and put the ratio in the report.
    """
    _check_model("swap", model)
    if timed and verify is None:
        raise ValueError("swap: timed=True needs example inputs in verify")
    with ExitStack() as undo:
        for module in model.modules():  # an earlier swap may be out of date
            old_pickles.restore_attention(module)
            if "fused_by" in vars(type(module)) and type(module).__module__ == STOCK_CLASSES[type(module)].__module__:
                undo.callback(setattr, module, "__class__", type(module))
                module.__class__ = STOCK_CLASSES[type(module)]
        losses = [module for module in model.modules() if fuse_loss and isinstance(recognise_loss(module), LossAdapter)]
        before = None if verify is None else verification.observe(model, verify, losses, unpad)
        stock_time = verification.seconds_per_step(model, verify) if timed else None
        report = SwapReport(tuple(_swap_modules(model, fuse_loss, unpad, undo)))
        if not report.fused:
            details = f"\n{report}" if report.entries else " It has no norm, MLP, attention or loss that we recognise."
            raise ValueError(f"swap: there is nothing to fuse in {type(model).__name__}.{details}")
        if before is not None:
            report = dataclasses.replace(report, notes=(_verify(model, verify, losses, unpad, before),))
        if stock_time is not None:
            report = _with_times(report, model, stock_time, verification.seconds_per_step(model, verify))
        undo.pop_all()
    return report


def restore(model: nn.Module) -> None:
    """Undo `swap`: every fused module in `model` gets its stock class back."""
    _check_model("restore", model)
    for module in model.modules():
        if type(module) not in STOCK_CLASSES and isinstance(module, tuple(STOCK_CLASSES)):
            raise TypeError(f"restore: {type(module).__name__} is derived from a fused class, so it has no stock form")
    for module in model.modules():
        old_pickles.restore_attention(module)
        if type(module) in STOCK_CLASSES:
            module.__class__ = STOCK_CLASSES[type(module)]


def _check_model(op: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: model must be a torch.nn.Module, not {type(model).__name__}")


def _verify(model: nn.Module, inputs: Any, losses: list[nn.Module], unpad: bool, before: Any) -> str:
    with ops_called("fusedformer") as ops:
        after = verification.observe(model, inputs, losses, unpad)
    problem = verification.mismatch(model, before, after)
    if problem is not None:
        raise RuntimeError(f"swap: undone, because {problem}")
    kernels = ", ".join(sorted({name.removesuffix("_forward") for name in ops}))
    if not kernels or not any(has_kernels(output) for output in after.values()):
        return "verify: the outputs agree, but no kernel ran, so none was checked. Verify on a GPU."
    return f"verify: the outputs agree, with these kernels running: {kernels}."


def _with_times(report: SwapReport, model: nn.Module, stock: float, swapped: float) -> SwapReport:
    step = "forward and backward" if model.training else "forward"
    note = f"timed, {step}: stock {stock * 1e3:.3g} ms, swapped {swapped * 1e3:.3g} ms, {stock / swapped:.2f}x."
    return dataclasses.replace(report, notes=(*report.notes, note), speedup=stock / swapped)


def _swap_modules(model: nn.Module, fuse_loss: bool, unpad: bool, undo: ExitStack) -> list[Entry]:
    """Children go first, because what a layer can fuse depends on them."""
    modules = list(model.named_modules())
    fusions = {module: _swap_module(module, fuse_loss, undo) for _, module in reversed(modules)}
    for _, module in modules:
        for adapter in getattr(type(module), "fused_by", ()):
            for path in adapter.covers(module):
                child = module.get_submodule(path)
                fusions[child] = dict.fromkeys(fusions[module], _COVERED) | fusions[child]
    for _, module in reversed(modules):
        part = looks_like(module)
        if part is not None and not any(_reports(fusions[inner], part) for inner in module.modules()):
            fusions[module][part] = _why_left(module, part)
    entries = [
        Entry(path, type(module).__name__, part, reason, _runs(module, model, part, reason))
        for path, module in modules
        for part, reason in fusions[module].items()
        if reason is not _COVERED
    ]
    if unpad and _may_hold_transformers():
        from fusedformer.adapters.hf.unpad import unpad_stacks

        entries += unpad_stacks(model, undo)
    if fuse_loss and not any(entry.part == "loss" for entry in entries):
        entries.append(Entry("", type(model).__name__, "loss", "it holds no language model that takes labels"))
    return entries


_COVERED = "a row of its parent's says"


def _reports(fusions: Fusions, part: str) -> bool:
    return any(part in name or (part, name) == ("feed-forward", "activation") for name in fusions)


def _runs(module: nn.Module, model: nn.Module, part: str, reason: str | None) -> str:
    if reason is not None or part == "loss":
        return "fused in training" if reason is None else ""
    adapters = getattr(type(module), "fused_by", ())
    return where_it_runs(module, model, at_any_size=any(adapter.saves_host_time for adapter in adapters))


def _why_left(module: nn.Module, part: str) -> str:
    if part == "attention":
        if calls_sdpa(module):
            return "it calls torch's SDPA, which is a fused kernel already"
        return "its code is its own, or is patched; ff.attention may do its work"
    if "forward" in vars(module):
        return "forward is replaced on this instance; swap before that is done"
    if part == "norm":
        return f"{recognise_norm(module)}; ff.add_layer_norm or ff.add_rms_norm may do its work"
    if "Experts" in type(module).__name__:
        return "we have no kernel for a mixture of experts"
    if "Intermediate" in type(module).__name__ or len(positional_names(type(module).forward)) > 1:
        return "it is part of a layer whose code we do not know; an MLP in a module of its own would be fused"
    return f"{recognise_mlp(module)}; ff.feed_forward may do its work"


def _may_hold_transformers() -> bool:
    return "transformers.modeling_utils" in sys.modules


def _recognise(module: nn.Module) -> Adapter | None:
    if type(module) in TORCH_ADAPTERS:
        return TORCH_ADAPTERS[type(module)]
    if _may_hold_transformers():
        from fusedformer.adapters.hf import attention, layers

        adapter = layers.recognise(module) or attention.recognise_attention(module)
        if adapter is not None:
            return adapter
    found = (recognise(module) for recognise in (recognise_norm, recognise_mlp))
    return next((adapter for adapter in found if not isinstance(adapter, str)), None)


def _swap_module(module: Any, fuse_loss: bool, undo: ExitStack) -> Fusions:
    cls: Any = type(module)
    if STOCK_CLASSES.keys().isdisjoint(cls.__mro__):
        loss = recognise_loss(module)
        if isinstance(loss, str) or (loss is not None and not fuse_loss):
            return {"loss": loss if isinstance(loss, str) else "pass fuse_loss=True, if you need no logits in training"}
        adapter = loss or _recognise(module)
        if adapter is None:
            known = next((base for base in cls.__mro__ if base in TORCH_ADAPTERS), None)
            return {} if known is None else {"its own code": f"it is a subclass of {known.__name__}"}
        if "forward" in vars(module):
            part = "loss" if loss else looks_like(module) or "its own code"
            return {part: "forward is replaced on this instance; swap before that is done"}
        # Even a module with nothing to fuse now gets the class: each call looks again, and hooks come and go.
        install(module, adapter, undo)
    adapters = getattr(type(module), "fused_by", ())
    return dict(adapters[0].fusions(module)) if adapters else {}
