"""The fused subclass of a Hugging Face class, made from its adapter when first needed."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from fusedformer.adapters.gates import STOCK_CLASSES, class_path
from fusedformer.adapters.hf_adapters import Adapter
from fusedformer.adapters.hf_families import ADAPTERS


@functools.cache
def fused_class(stock: type) -> type:
    """It keeps the stock name and module: transformers saves, shards and records outputs by them."""
    adapter = ADAPTERS[class_path(stock)]
    stock_method = getattr(stock, adapter.method)
    members = {
        "__module__": stock.__module__,
        "__doc__": stock.__doc__,
        "__reduce_ex__": lambda self, protocol: (_blank, (stock,), self.__getstate__()),
        "stock_file": stock.__module__,  # FSDP derives a class of its own, in another module
        "stock_method": stock_method,
        adapter.method: _adapted(adapter, stock_method),
    }
    fused = type(
        stock.__name__, (stock,), members | {name: _method(getattr(adapter, name)) for name in adapter.members}
    )
    STOCK_CLASSES[fused] = stock
    return fused


def _blank(stock: type) -> nn.Module:
    """What pickle and deepcopy fill with a fused module's state."""
    return object.__new__(fused_class(stock))


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda module, *arguments: function(module, *arguments)


def _adapted(adapter: Adapter, stock_method: Callable[..., Any]) -> Callable[..., Any]:
    """The method, with the stock signature: `Trainer` and `generate` read it."""
    parameters = inspect.signature(stock_method).parameters.values()
    _, first, *others = (
        parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    )

    @functools.wraps(stock_method)
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if args else kwargs.get(first)
        if adapter.takes(self, x):
            arguments = {name: value for name, value in kwargs.items() if name != first}
            arguments.update(zip(others, args[1:], strict=False))
            result = adapter.run(self, x, arguments)
            if result is not None:
                return result
        return stock_method(self, *args, **kwargs)

    return method
