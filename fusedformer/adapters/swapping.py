"""Swapping the kernels into a model, and out again.

A module is fused by giving it a subclass of its own class. Nothing else about it changes, and no other instance does.
"""

import dataclasses
import importlib
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from fusedformer._torch_compat import is_scripted
from fusedformer.adapters import comparing, old_pickles
from fusedformer.adapters.cuda_graphs.stack import free_graphs
from fusedformer.adapters.installing import STOCK_CLASSES, Adapter, blank_module, change_class, install, reaches_forward
from fusedformer.adapters.loss.language_model import loss_adapters
from fusedformer.adapters.recognising import (
    Recognised,
    Recogniser,
    called_paths,
    may_hold_transformers,
    torch_adapter,
    width_of,
)
from fusedformer.adapters.report import verification
from fusedformer.adapters.report.entries import UNPADDING, Entry, SwapReport
from fusedformer.adapters.report.rows import looks_like, rows_of, verdict_of
from fusedformer.log import log_once
from fusedformer.ops.support import guard

_REPLACED_FORWARD = "forward is replaced on this instance, by code that does not call its class's"


def swap(
    model: nn.Module,
    fuse_loss: bool = False,
    verify: Any = None,
    *,
    unpad: bool = False,
    cuda_graph: bool = False,
    timed: bool = False,
    check: bool = True,
) -> SwapReport:
    """Make `model` run the fused kernels, in place, and report what was fused and what was left.

    Args:
        fuse_loss: in training, a language model that is given labels computes its loss without ever holding the
            logits, and returns None for them.
        verify: example inputs: a tensor, a tuple of arguments or a dict of keyword arguments. If the outputs
            change by more than rounding explains, the swap is undone and a RuntimeError raised.
        unpad: a Hugging Face model runs its layers on real tokens alone, on any device. Its hidden states at padded
            positions become zeros; see docs/unpadding.md.
        cuda_graph: on a GPU, replay the unpadded layers as CUDA graphs; see docs/cuda-graphs.md.
        timed: also time the stock and the swapped model on those inputs, and put the ratio in the report.
        check: compare the first call of each kind of fused part with the stock code, and under `unpad` raise if a
            gradient shows that padded positions are read.
    """
    _check_model("swap", model)
    if timed and verify is None:
        raise ValueError("swap: timed=True needs example inputs in verify")
    if cuda_graph and not unpad:
        raise ValueError("swap: cuda_graph=True needs unpad=True, since the graphs replay unpadded layers")
    with ExitStack() as undo:
        undo.callback(_forget_descriptions, model)
        _remove_earlier_swap(model, undo)
        comparing.mismatches.clear()
        entries = _swap_modules(model, fuse_loss, unpad, cuda_graph, check, undo)
        report = SwapReport(tuple(entries), verdict=verdict_of(model, entries, unpad))
        if not report.fused:
            details = f"\n{report}" if report.entries else " It has no norm, MLP, attention or loss that we recognise."
            raise ValueError(f"swap: there is nothing to fuse in {type(model).__name__}.{details}")
        if verify is not None:
            report = dataclasses.replace(report, notes=(verification.verify(model, verify),))
        if timed:
            note, speedup = verification.time_both(model, verify)
            report = dataclasses.replace(report, notes=(*report.notes, note), speedup=speedup)
        undo.pop_all()
    stacks = [entry for entry in entries if entry.part == UNPADDING]
    if unpad and all(entry.reason is not None for entry in stacks):
        log_once(f"swap: unpad=True does nothing for {type(model).__name__}, because {stacks[-1].reason}")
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
            change_class(module, STOCK_CLASSES[type(module)], ExitStack())
    _forget_descriptions(model)


def load_module(stock: type, recipes: Any) -> nn.Module:
    """For a pickle. The adapters of transformers' models are imported only where they may be needed."""
    if may_hold_transformers():
        importlib.import_module("fusedformer.adapters.unpadding.finding")
    return blank_module(stock, recipes)


def _check_model(op: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: model must be a torch.nn.Module, not {type(model).__name__}")


def _forget_descriptions(model: nn.Module) -> None:
    for module in model.modules():
        guard.forget(module)
        free_graphs(module)


def _remove_earlier_swap(model: nn.Module, undo: ExitStack) -> None:
    """It may be out of date. The classes of `ff.nn` stay."""
    for module in model.modules():
        old_pickles.restore_attention(module)
        stock = STOCK_CLASSES.get(type(module))
        if stock is not None and type(module).__module__ == stock.__module__:
            guard.forget(module)
            change_class(module, stock, undo)


def _swap_modules(
    model: nn.Module, fuse_loss: bool, unpad: bool, cuda_graph: bool, check: bool, undo: ExitStack
) -> list[Entry]:
    found = _recognise_all(model, check)
    for module, recognised in found.items():
        if _is_fused_by_class(module):
            continue
        if losses := loss_adapters(module):
            found[module] = _install_loss(module, losses, fuse_loss, undo)
        elif recognised.adapter is not None and not reaches_forward(module):
            found[module] = Recognised(fusions=dict.fromkeys(recognised.fusions, _REPLACED_FORWARD))
        elif recognised.adapter is not None:
            install(module, recognised.adapter, undo)
    entries = rows_of(model, found)
    if unpad and may_hold_transformers():
        from fusedformer.adapters.unpadding.finding import unpad_stacks

        all_blocks = {module for module, each in found.items() if each.plan and not called_paths(each.plan)}
        entries += unpad_stacks(model, all_blocks, cuda_graph, check, undo)
    elif unpad:
        entries.append(Entry("", type(model).__name__, UNPADDING, "it holds no model of transformers"))
    if fuse_loss and not any(entry.part == "loss" for entry in entries):
        entries.append(Entry("", type(model).__name__, "loss", "it holds no language model that takes labels"))
    return entries


def _is_fused_by_class(module: nn.Module) -> bool:
    """As the modules of `ff.nn` are, and those whose class someone has derived from a fused one."""
    return not STOCK_CLASSES.keys().isdisjoint(type(module).__mro__)


def _install_loss(model: nn.Module, adapters: dict[nn.Module, Adapter], fuse_loss: bool, undo: ExitStack) -> Recognised:
    if not fuse_loss:
        return Recognised(fusions={"loss": "pass fuse_loss=True, if you need no logits in training"})
    wrapper = getattr(vars(model).get("forward"), "__func__", None)
    if getattr(wrapper, "__globals__", {}).get("__name__", "").startswith("trl."):
        return Recognised(fusions={"loss": "TRL has replaced its forward, and computes the loss by itself"})
    if not reaches_forward(model):
        return Recognised(fusions={"loss": _REPLACED_FORWARD})
    for module, adapter in adapters.items():
        install(module, adapter, undo)
    return Recognised(adapters[model], adapters[model].fusions(model))


def _recognise_all(model: nn.Module, check: bool) -> dict[nn.Module, Recognised]:
    """From the outside in, and before any class changes."""
    recogniser = Recogniser(check)
    found: dict[nn.Module, Recognised] = {}

    def visit(module: nn.Module, is_in_layer: bool, model_width: int | None) -> None:
        if module in found or is_scripted(module) or isinstance(module, torch.fx.GraphModule):
            return
        cls = type(module)
        base = next((base for base in cls.__mro__[1:] if torch_adapter(base, check) is not None), None)
        if is_parametrized(module):  # removing a parametrisation goes back one class
            found[module] = Recognised(reasons={"norm": "its weights are parametrised"})
        elif base is not None and not _is_fused_by_class(module):
            found[module] = Recognised(fusions={"its own code": f"it is a subclass of {base.__name__}"})
        else:
            found[module] = recogniser.recognise(module, is_in_layer, model_width)
        is_layer = found[module].plan is not None
        width = width_of(module) if looks_like(module) == "attention" else None
        for child in module.children():
            visit(child, is_in_layer or is_layer, width)

    visit(model, False, None)
    return found
