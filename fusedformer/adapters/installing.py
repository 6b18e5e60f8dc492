"""What an adapter is, and how it is installed: a module gets a subclass of its own class, and nothing else changes."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from fusedformer.adapters.gating import should_fuse, this_thread
from fusedformer.adapters.refusal import log_refusal
from fusedformer.adapters.wrappers import with_replaced
from fusedformer.ops.support import guard

Fusions = dict[str, str | None]
"""For each part of a module, why it is left as it was, or None if it is fused."""

STOCK_CLASSES: dict[type, type] = {}
"""Each fused class, and the class that it stands in for. A user's subclass of either is in neither role."""


@dataclasses.dataclass(frozen=True)
class Adapter:
    """Takes over a module's `forward`. It holds no module, since one adapter serves all modules of its kind."""

    def fusions(self, module: Any) -> Fusions:
        """The module's rows in the report."""
        return {}

    def takes(self, module: Any, x: Any) -> bool:
        """Whether to try this call, whose first argument is `x`. Small calls pay for this, so it must be quick."""
        return should_fuse("swap", x)

    def run(self, module: Any, x: Any, arguments: dict[str, Any]) -> Any:
        """The result of `forward`, or None to let the stock code run.

        The other `arguments` come by name, so that they can be passed on whatever a library's version calls them.
        """
        raise NotImplementedError

    def proceed(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        """Call what this adapter lies over: one that was installed earlier, or else the stock `forward`."""
        return getattr(module, _beneath(self))(*args, **kwargs)

    def rewrite(self, forward: Any) -> Callable[..., Any]:
        """Returns what runs when `run` does not."""
        return forward

    def members(self, stock: type) -> dict[str, Any]:
        """Any other methods of the fused class."""
        return {}


def install(module: Any, adapter: Adapter, undo: ExitStack) -> None:
    """Lay `adapter` over any that `module` has."""
    stock = stock_class(module)
    change_class(module, _fused_class(stock, (*adapters_of(module), adapter), stock.forward), undo)


def change_class(module: Any, cls: Any, undo: ExitStack) -> None:
    """A wrapper that accelerate or TRL has put around the instance's `forward` goes on to the new class's."""
    old = type(module)
    module.__class__ = cls
    undo.callback(setattr, module, "__class__", old)
    if "forward" in vars(module):
        for name, value in list(vars(module).items()):
            if (redirected := with_replaced(value, old.forward, cls.forward)) is not value:
                vars(module)[name] = redirected
                undo.callback(vars(module).__setitem__, name, value)


def reaches_forward(module: nn.Module) -> bool:
    """Whether a call of the module can get to its class's `forward`."""
    if "forward" not in vars(module):
        return True
    forward = type(module).forward
    return any(with_replaced(value, forward, len) is not value for value in vars(module).values())


def stock_class(module: nn.Module) -> Any:
    """The class that `module` had before the swap."""
    cls = type(module)
    if cls in STOCK_CLASSES:
        return STOCK_CLASSES[cls]
    return STOCK_CLASSES.get(cls.__bases__[-1], cls) if cls.__name__.startswith("FSDP") else cls  # it derives a class


def stock_forward(module: nn.Module) -> Callable[..., Any]:
    """The `forward` beneath all adapters, as it is now."""
    stock: Any = next((STOCK_CLASSES[cls] for cls in type(module).__mro__ if cls in STOCK_CLASSES), type(module))
    return stock.forward


def adapters_of(module: nn.Module) -> tuple[Adapter, ...]:
    """From the first that was installed to the last."""
    return getattr(type(module), "fused_by", ())


def has_adapter(module: nn.Module, kind: type[Adapter]) -> bool:
    return any(isinstance(adapter, kind) for adapter in adapters_of(module))


def positional_names(method: Any) -> list[str]:
    """Without `self`."""
    parameters = inspect.signature(method).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD][1:]


@functools.cache
def _fused_class(stock: Any, adapters: tuple[Adapter, ...], forward: Any) -> type:
    """It keeps the stock name and module: transformers and torch.fx save, shard, record and trace by them."""

    @functools.wraps(stock.__init__)
    def initialise(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        """`type(model)(config)` builds a stock model."""
        if type(self) is fused:
            self.__class__ = stock
        stock.__init__(self, *args, **kwargs)

    members: dict[str, Any] = {
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
        "__init__": initialise,
        "__reduce_ex__": _reduce,
        "fused_by": adapters,
        "forward": forward,
    }
    for adapter in adapters:
        beneath = members["forward"]
        members[_beneath(adapter)] = beneath if positional_names(forward) else _x_optional(beneath)
        members["forward"] = adapted_forward(stock, adapter, forward, beneath)
        members |= adapter.members(stock)
    fused = type(stock.__name__, (stock,), members)
    STOCK_CLASSES[fused] = stock
    return fused


def _beneath(adapter: Adapter) -> str:
    """The name of the fused class's method that this adapter lies over."""
    return f"_beneath_{type(adapter).__name__}"


def _x_optional(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For `forward(self, **kwargs)`, in whose calls an adapter finds None as the first argument."""

    def call(self: nn.Module, x: Any, /, **kwargs: Any) -> Any:
        return forward(self, **kwargs) if x is None else forward(self, x, **kwargs)

    return call


def adapted_forward(stock: Any, adapter: Adapter, recognised: Any, beneath: Any) -> Callable[..., Any]:
    """The method has the stock signature, which `Trainer` and `generate` read."""
    takes = adapter.takes
    beneath = adapter.rewrite(beneath)
    first, *others = positional_names(recognised) or [""]

    @functools.wraps(recognised)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if stock.forward is not recognised:
            log_refusal(self, "its forward has changed since the swap; swap again to fuse the new one")
            return stock.forward(self, *args, **kwargs)
        x = args[0] if args else kwargs.get(first)
        if takes(self, x) and len(args) <= len(others) + 1 and (is_dynamo_compiling() or not this_thread.runs_stock):
            arguments = {key: value for key, value in kwargs.items() if key != first}
            arguments.update(zip(others, args[1:], strict=False))
            result = adapter.run(self, x, arguments)
            if result is not None:
                return result
        return beneath(self, *args, **kwargs)

    return forward


def _reduce(module: nn.Module, _protocol: int) -> tuple[Any, ...]:
    """For pickle and deepcopy. An adapter is stored as its name and fields, so a pickle names no class of ours."""
    from fusedformer import load_swapped_module

    recipes = tuple((type(adapter).__name__, dataclasses.asdict(adapter)) for adapter in adapters_of(module))
    state = {name: value for name, value in module.__getstate__().items() if name != guard.ATTRIBUTE}
    return load_swapped_module, (stock_class(module), recipes), state


def blank_module(stock: Any, recipes: tuple[tuple[str, dict[str, Any]], ...]) -> nn.Module:
    """What a pickle fills with a swapped module's state. With adapters of another release, it is a stock one."""
    kinds = {}
    pending = [Adapter]
    for cls in pending:
        kinds[cls.__name__] = cls
        pending += cls.__subclasses__()
    try:
        adapters = tuple(kinds[name](**fields) for name, fields in recipes)
        return object.__new__(_fused_class(stock, adapters, stock.forward))
    except (KeyError, TypeError):
        return object.__new__(stock)
