"""What an adapter is, and how it is installed: a module gets a subclass of its own class, and nothing else changes."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from fusedformer.adapters.conditions import engages
from fusedformer.ops.support.backends import log_once
from fusedformer.ops.support.library import run_at_trace_time

Fusions = dict[str, str | None]
"""For each part of a module, why it is left as it was, or None if it is fused."""

STOCK_CLASSES: dict[type, type] = {}
"""Each fused class, and the class that it stands in for. A user's subclass of either is in neither role."""


class Adapter:
    """Takes over one method of a module.

    Adapters are frozen dataclasses of names and numbers. They hold no module, since one adapter serves all modules
    of its kind, and their copies and pickles too.
    """

    method: str = "forward"

    def fusions(self, module: Any) -> Fusions:
        """The module's rows in the report."""
        raise NotImplementedError

    def covers(self, module: Any) -> tuple[str, ...]:
        """The children whose work is in those rows, and which so need none of their own."""
        return ()

    def takes(self, module: Any, x: Any) -> bool:
        """Whether to try this call, whose first argument is `x`. Small calls pay for this, so it must be quick."""
        return engages("swap", x)

    def run(self, module: Any, x: Any, arguments: dict[str, Any]) -> Any:
        """The method's result, or None to let the stock method run.

        The other `arguments` come by name, so that they can be passed on whatever a library's version calls them.
        """
        raise NotImplementedError

    def rewrite(self, method: Any) -> Callable[..., Any]:
        """What runs when `run` does not, in the place of the stock `method`."""
        return method

    def proceed(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        """Call what this adapter lies over: one that was installed earlier, or else the stock method."""
        return getattr(module, f"_beneath_{type(self).__name__}")(*args, **kwargs)


def install(module: Any, adapter: Adapter, undo: ExitStack) -> None:
    """Lay `adapter` over any that `module` has."""
    cls, stock = type(module), stock_class(module)
    adapters = (*adapters_of(module), adapter)
    module.__class__ = _fused_class(stock, adapters, _methods(stock, adapters))
    undo.callback(setattr, module, "__class__", cls)


def stock_class(module: nn.Module) -> Any:
    """The class that `module` had before the swap."""
    cls = type(module)
    if cls in STOCK_CLASSES:
        return STOCK_CLASSES[cls]
    return STOCK_CLASSES.get(cls.__bases__[-1], cls) if cls.__name__.startswith("FSDP") else cls  # it derives a class


def adapters_of(module: nn.Module) -> tuple[Adapter, ...]:
    """From the first that was installed to the last."""
    return getattr(type(module), "fused_by", ())


def positional_names(method: Any) -> list[str]:
    """Without `self`."""
    parameters = inspect.signature(method).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD][1:]


def fall_back(module: nn.Module, reason: str) -> None:
    """Log, once for each class and reason, that something the report called fused is running its stock code."""
    _log_fall_back(type(module).__name__, reason)


@run_at_trace_time
def _log_fall_back(name: str, reason: str) -> None:
    log_once(f"swap: {name} falls back to its stock code, because {reason}")


def _methods(stock: type, adapters: tuple[Adapter, ...]) -> tuple[Any, ...]:
    return tuple(getattr(stock, adapter.method) for adapter in adapters)


@functools.cache
def _fused_class(stock: type, adapters: tuple[Adapter, ...], methods: tuple[Any, ...]) -> type:
    """It keeps the stock name and module: transformers and torch.fx save, shard, record and trace by them."""
    recipe = stock, adapters, tuple(map(_identity, methods))
    members = {
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
        "__reduce_ex__": lambda self, protocol: (_blank, recipe, self.__getstate__()),
        "fused_by": adapters,
    }
    for adapter, recognised in zip(adapters, methods, strict=True):
        beneath = members[f"_beneath_{type(adapter).__name__}"] = members.get(adapter.method, recognised)
        members[adapter.method] = adapted_method(stock, adapter, recognised, beneath)
    fused = type(stock.__name__, (stock,), members)
    STOCK_CLASSES[fused] = stock
    return fused


def _blank(stock: type, adapters: tuple[Adapter, ...], identities: tuple[Any, ...]) -> nn.Module:
    """What pickle and deepcopy fill with a fused module's state. If the code has changed since, it is a stock one."""
    methods = _methods(stock, adapters)
    unchanged = tuple(map(_identity, methods)) == identities
    return object.__new__(_fused_class(stock, adapters, methods) if unchanged else stock)


def _identity(function: Any) -> tuple[Any, ...]:
    """What tells `function` from a patch of it, in another process too."""
    code = getattr(function, "__code__", None)
    own = () if code is None else (code.co_qualname, code.co_code, code.co_names)
    return own + _identity(function.__wrapped__) if hasattr(function, "__wrapped__") else own


def adapted_method(stock: type, adapter: Adapter, recognised: Any, beneath: Any) -> Callable[..., Any]:
    """The method, with the stock signature: `Trainer` and `generate` read it."""
    name, takes, beneath = adapter.method, adapter.takes, adapter.rewrite(beneath)
    first, *others = positional_names(recognised) or [""]

    @functools.wraps(recognised)
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        current = getattr(stock, name)
        if current is not recognised:
            fall_back(self, f"its {name} has changed since the swap; swap again to fuse the new one")
            return current(self, *args, **kwargs)
        x = args[0] if args else kwargs.get(first)
        if takes(self, x) and len(args) <= len(others) + 1:
            arguments = {key: value for key, value in kwargs.items() if key != first}
            arguments.update(zip(others, args[1:], strict=False))
            result = adapter.run(self, x, arguments)
            if result is not None:
                return result
        return beneath(self, *args, **kwargs)

    return method
