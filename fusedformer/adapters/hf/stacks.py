"""Which stacks of a model may drop their padding."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fusedformer.adapters.adapter import Adapter, adapters_of, install, stock_class
from fusedformer.adapters.hf.heads import recognise_head
from fusedformer.adapters.hf.known_stacks import STACKS
from fusedformer.adapters.hf.unpad import PackedLayer, Unpadded, whole_layer
from fusedformer.adapters.known_code import is_own_code, undecorated
from fusedformer.adapters.report import Entry

_PART = "unpadding"


def unpad_stacks(model: nn.Module, undo: ExitStack) -> list[Entry]:
    """Runs after every other adapter is installed."""
    entries = []
    for path, top in _outermost_models(model, ""):
        models = {module: name for name, module in top.named_modules(prefix=path) if _defining_class(module)}
        encoders = {module.encoder for module in models if {"encoder", "decoder"} <= _inner_models(module).keys()}
        found = {module: _recognise(module, module in encoders) for module in models}
        # One unknown part may read the padding of all the others. The innermost says best what is unknown.
        problems = [adapter for adapter in found.values() if isinstance(adapter, str)]
        if problems:
            entries.append(Entry(path, type(top).__name__, _PART, problems[-1]))
            continue
        for module, adapter in found.items():
            if isinstance(adapter, Adapter):
                _install_once(module, adapter, undo)
            if isinstance(adapter, Unpadded):
                for layer in adapter.stack.layers_of(module):
                    if (whole := whole_layer(layer)) is not None:
                        _install_once(layer, PackedLayer(whole), undo)
                entries.append(
                    Entry(models[module], type(module).__name__, _PART, adapter.obstacle(module), "unpadded")
                )
    return entries or [Entry("", type(model).__name__, _PART, "it holds no model of transformers")]


def _outermost_models(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """The models that transformers defines. What a user's own code does with their output is the user's to judge."""
    if _defining_class(module) is not None:
        yield path, module
        return
    for name, child in module.named_children():
        yield from _outermost_models(child, f"{path}.{name}" if path else name)


def _defining_class(module: nn.Module) -> type | None:
    """The nearest class that is a model of transformers' own."""
    if not isinstance(module, PreTrainedModel):
        return None
    classes = (cls for cls in stock_class(module).__mro__ if cls.__module__.startswith("transformers.models."))
    return next((cls for cls in classes if cls.forward is not nn.Module.forward), None)


def _inner_models(module: nn.Module) -> dict[str, type]:
    return {name: cls for name, child in module.named_children() if (cls := _defining_class(child))}


def _recognise(model: Any, feeds_decoder: bool) -> Adapter | str | None:
    """The adapter of a stack or a head; None for a model that only joins its stacks; or else what is wrong."""
    cls, inner = _defining_class(model), _inner_models(model)
    assert cls is not None
    if "forward" in vars(model) or not is_own_code(undecorated(stock_class(model).forward), "transformers."):
        return f"the forward of {cls.__name__} is replaced"
    for stack in STACKS:
        if stack.code.matches(model):
            return Unpadded(stack, feeds_decoder)
    if not inner:
        return f"{cls.__name__} is no stack that we know"
    if all(other.__module__ == cls.__module__ for other in inner.values()):
        if cls.__name__.endswith("Model") and "encoder" in inner:
            return None
        if (head := recognise_head(model, cls)) is not None:
            return head
    return f"{cls.__name__} may read padded positions; if it does not, swap the model inside it"


def _install_once(module: Any, adapter: Adapter, undo: ExitStack) -> None:
    if not any(type(other) is type(adapter) for other in adapters_of(module)):
        install(module, adapter, undo)
