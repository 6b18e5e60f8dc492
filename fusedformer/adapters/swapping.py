"""Swapping the kernels into a model, and out again.

A module is fused by giving it a subclass of its own class. Nothing else about it changes, and no other instance does.
"""

import sys
from contextlib import ExitStack
from typing import Any

from torch import nn

from fusedformer.adapters import verification
from fusedformer.adapters.adapter import STOCK_CLASSES, Adapter, Fusions, install
from fusedformer.adapters.conditions import class_path
from fusedformer.adapters.hf.families import ADAPTERS
from fusedformer.adapters.hf.loss import Loss
from fusedformer.adapters.report import Entry, SwapReport
from fusedformer.adapters.torch_nn.modules import FUSED_CLASSES


def swap(model: nn.Module, fuse_loss: bool = False, verify: Any = None, *, unpad: bool = False) -> SwapReport:
    """Make `model` run the fused kernels, in place, and report what was fused and what was left.

    Args:
        fuse_loss: in training, a Hugging Face language model that is given labels computes its loss without
            ever holding the logits, and returns None for them.
        verify: example inputs: a tensor, a tuple of arguments or a dict of keyword arguments. If the outputs
            change by more than rounding explains, the swap is undone and a RuntimeError raised.
    """
    _check_model("swap", model)
    language_models = [module for module in model.modules() if fuse_loss and _is_language_model(type(module))]
    before = None if verify is None else verification.observe(model, verify, language_models)
    with ExitStack() as undo:
        entries = _swap_classes(model, fuse_loss, undo)
        if _may_hold_transformers():
            from fusedformer.adapters.hf.configs import swap_attention

            entries = swap_attention(model, undo) + entries
            if unpad:
                from fusedformer.adapters.hf.unpad import unpad_stacks

                entries += unpad_stacks(model, undo)
        if fuse_loss and not any(entry.part == "loss" for entry in entries):
            entries.append(Entry("", type(model).__name__, "loss", "it holds no known language model"))
        report = SwapReport(tuple(entries))
        if not report.fused:
            details = f"\n{report}" if entries else " It has no attention, Transformer layer or norm of a known class."
            raise ValueError(f"swap: there is nothing to fuse in {type(model).__name__}.{details}")
        if before is not None:
            problem = verification.mismatch(model, before, verification.observe(model, verify, language_models))
            if problem is not None:
                raise RuntimeError(f"swap: undone, because {problem}")
        undo.pop_all()
    return report


def restore(model: nn.Module) -> None:
    """Undo `swap`: every fused module in `model` gets its stock class and attention back."""
    _check_model("restore", model)
    for module in model.modules():
        if type(module) not in STOCK_CLASSES and isinstance(module, tuple(STOCK_CLASSES)):
            raise TypeError(f"restore: {type(module).__name__} is derived from a fused class, so it has no stock form")
    for module in model.modules():
        if type(module) in STOCK_CLASSES:
            module.__class__ = STOCK_CLASSES[type(module)]
    if _may_hold_transformers():
        from fusedformer.adapters.hf.configs import restore_attention

        restore_attention(model)


def _check_model(op: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: model must be a torch.nn.Module, not {type(model).__name__}")


def _may_hold_transformers() -> bool:
    return "transformers.modeling_utils" in sys.modules


def _is_language_model(cls: type) -> bool:
    return isinstance(ADAPTERS.get(class_path(cls)), Loss)


def _swap_classes(model: nn.Module, fuse_loss: bool, undo: ExitStack) -> list[Entry]:
    """Children go first, because what a block can fuse depends on them."""
    modules = list(model.named_modules())
    fusions = {path: _swap_class(module, fuse_loss, undo) for path, module in reversed(modules)}
    return [Entry(path, type(module).__name__, *item) for path, module in modules for item in fusions[path].items()]


def _recognise(module: nn.Module, fuse_loss: bool) -> Adapter | None:
    if not _may_hold_transformers():
        return None
    from fusedformer.adapters.hf import layers

    adapter = layers.recognise(module)
    adapter = adapter or ADAPTERS.get(class_path(type(module)))
    return None if isinstance(adapter, Loss) and not fuse_loss else adapter


def _swap_class(module: Any, fuse_loss: bool, undo: ExitStack) -> Fusions:
    cls: Any = type(module)
    if STOCK_CLASSES.keys().isdisjoint(cls.__mro__):
        adapter = _recognise(module, fuse_loss)
        if adapter is None and cls not in FUSED_CLASSES:
            known = next((base for base in cls.__mro__ if base in FUSED_CLASSES), None)
            return {} if known is None else {"its own code": f"it is a subclass of {known.__name__}"}
        if "forward" in vars(module):
            return {"its own code": "forward is replaced on this instance"}
        # Even a module with nothing to fuse now gets the class: each call looks again, and hooks come and go.
        if adapter is None:
            module.__class__ = FUSED_CLASSES[cls]
            undo.callback(setattr, module, "__class__", cls)
        else:
            install(module, adapter, undo)
    return module.fused_by[0].fusions(module) if hasattr(module, "fused_by") else module.fusions()
