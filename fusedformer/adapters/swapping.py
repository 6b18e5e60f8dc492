"""Swapping the kernels into a model, and out again.

A module is fused by giving it a subclass of its own class. Nothing else about it changes, and no other instance does.
"""

import dataclasses
import sys
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from fusedformer._torch_compat import ops_called
from fusedformer.adapters import old_pickles, verification
from fusedformer.adapters.adapter import STOCK_CLASSES, Adapter, Fusions, adapters_of, install
from fusedformer.adapters.loss.language_model import loss_adapters
from fusedformer.adapters.mlp import recognise_mlp
from fusedformer.adapters.norms import recognise_norm
from fusedformer.adapters.report import Entry, SwapReport
from fusedformer.adapters.rows import REPLACED_FORWARD, has_kernels, looks_like, rows_of, width_of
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
        losses = [module for module in _with_python_code(model) if fuse_loss and loss_adapters(module)]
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


def _with_python_code(model: nn.Module) -> list[nn.Module]:
    return [x for x in model.modules() if not isinstance(x, torch.jit.ScriptModule | torch.fx.GraphModule)]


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
    modules = _with_python_code(model)
    widths = {x: width_of(owner) for owner in modules if looks_like(owner) == "attention" for x in owner.children()}
    entries = rows_of(model, {x: _swap_module(x, widths.get(x), fuse_loss, undo) for x in reversed(modules)})
    if unpad and _may_hold_transformers():
        from fusedformer.adapters.hf.stacks import unpad_stacks

        entries += unpad_stacks(model, undo)
    if fuse_loss and not any(entry.part == "loss" for entry in entries):
        entries.append(Entry("", type(model).__name__, "loss", "it holds no language model that takes labels"))
    return entries


def _may_hold_transformers() -> bool:
    return "transformers.modeling_utils" in sys.modules


def _recognise(module: nn.Module, width: int | None) -> Adapter | None:
    if type(module) in TORCH_ADAPTERS:
        return TORCH_ADAPTERS[type(module)]
    if _may_hold_transformers():
        from fusedformer.adapters.hf import attention, layers

        adapter = layers.recognise(module) or attention.recognise_attention(module)
        if adapter is not None:
            return adapter
    found = recognise_norm(module, width), recognise_mlp(module)
    return next((adapter for adapter in found if not isinstance(adapter, str)), None)


def _swap_module(module: Any, width: int | None, fuse_loss: bool, undo: ExitStack) -> Fusions:
    cls: Any = type(module)
    if STOCK_CLASSES.keys().isdisjoint(cls.__mro__):
        loss = loss_adapters(module)
        if loss and not fuse_loss:
            return {"loss": "pass fuse_loss=True, if you need no logits in training"}
        adapter = loss.pop(module) if module in loss else _recognise(module, width)
        if adapter is None:
            known = next((base for base in cls.__mro__ if base in TORCH_ADAPTERS), None)
            return {} if known is None else {"its own code": f"it is a subclass of {known.__name__}"}
        if "forward" in vars(module):
            part = "loss" if loss_adapters(module) else looks_like(module) or "its own code"
            return {part: REPLACED_FORWARD}
        # Even a module with nothing to fuse now gets the class: each call looks again, and hooks come and go.
        for target, each in {module: adapter, **loss}.items():
            install(target, each, undo)
    adapters = adapters_of(module)
    return dict(adapters[0].fusions(module)) if adapters else {}
