"""Finding out what a module computes, by running its `forward` on a `Symbol`.

The code runs apart from the real world: `self` and every global are stand-ins, which refuse all that they do not know.
So nothing of the user's is touched, and a formula that comes out is all that the code does, for any input. It needs no
source file and no weights. What the code read (an epsilon, a flag, a method) is checked again on each call.
"""

import builtins
import copy
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer._torch_compat import member
from fusedformer.adapters.adapter import stock_class
from fusedformer.adapters.conditions import is_bare
from fusedformer.adapters.symbols import Atom, Dtypes, Opaque, Symbol, Training, Untraceable
from fusedformer.ops.support.library import run_at_trace_time

Path = tuple[str, ...]
"""Attribute names, from a module down."""

Result = TypeVar("Result")

_BUILTINS = {"float", "getattr", "hasattr", "int", "isinstance", "len", "list", "range", "tuple"}
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype)
_ABSENT = "<absent>"


def follow(value: Any, path: Path) -> Any:
    for name in path:
        value = member(value, name, _ABSENT)
    return value


def _summary(value: Any) -> Any:
    """What a trace may depend on of a value."""
    if isinstance(value, _CONSTANTS):
        return value
    if isinstance(value, nn.Module):
        return (type(value), len(value)) if isinstance(value, nn.Sequential) else type(value)
    if isinstance(value, Tensor):
        return "tensor", value.dim()
    if isinstance(value, MethodType):
        return value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, tuple(value.keywords.items())
    if isinstance(value, tuple):
        return tuple(_summary(item) for item in value)
    return value if callable(value) else type(value)


@run_at_trace_time
def _still_names(owner: Any, name: str, summary: Any) -> bool:
    return _summary(owner.__globals__.get(name) if isinstance(owner, FunctionType) else getattr(owner, name)) == summary


def is_projection(module: Any) -> bool:
    """A linear layer, perhaps wrapped or quantised. GPT-2's is called Conv1D."""
    return hasattr(module, "in_features") or type(module).__name__ == "Conv1D"


class Trace:
    """Runs a module, or a function, in any number of `Dtypes`, and gathers what the runs read."""

    def __init__(self, root: Any) -> None:
        self.root, self.dtypes = root, Dtypes()
        self.attributes: dict[Path, Any] = {}
        self.names: dict[tuple[Any, str], Any] = {}  # by (function, one of its globals) or (base class, "forward")
        self.skipped: set[Path] = set()  # children whose code is part of the formula, and which so are not called
        self.calls = 0  # of projections and dropouts, in the last run

    def run(self, dtypes: Dtypes) -> tuple[Symbol, Symbol]:
        """(input, output)"""
        self.dtypes, self.calls = dtypes, 0
        x = self._variable(Atom("input"), dtypes.x)
        return x, self.apply(x)

    def apply(self, x: Symbol) -> Symbol:
        x = copy.copy(x)  # the code may change it in place
        try:
            if isinstance(self.root, nn.Module):
                out = self._function(stock_class(self.root).forward)(_StandIn(self, (), self.root), x)
            else:
                out = self._value(self.root)(x)
        except Untraceable:
            raise
        except Exception as error:  # the code may do anything with a stand-in
            raise Untraceable("does more than arithmetic on one tensor") from error
        return out if isinstance(out, Symbol) else _refuse("does not return one tensor")

    def _variable(self, atom: Atom, dtype: torch.dtype) -> Symbol:
        return Symbol({}, dtype, self.dtypes).of(atom)

    def attribute(self, owner: "_StandIn", real: Any, path: Path) -> Any:
        if path[-1] == "training" and isinstance(real, nn.Module):
            return Training(path)
        if path[-1] == "weight" and is_projection(real):  # T5 asks for its dtype
            return self._variable(Atom("weight", path), self.dtypes.weight)
        if isinstance(getattr(type(real), path[-1], None), property):
            raise Untraceable(f"reads the property {path[-1]}")
        value = getattr(real, path[-1], _ABSENT)
        self.attributes[path] = _summary(value)
        if isinstance(value, nn.Module | SimpleNamespace) or dataclasses.is_dataclass(value):  # a child, or a config
            return _StandIn(self, path, value)
        if value is _ABSENT:
            raise AttributeError(path[-1])
        if isinstance(value, MethodType) and value.__self__ is real:
            return functools.partial(self._function(value.__func__), owner)
        if isinstance(value, Tensor):
            weight = self._variable(Atom("weight", path), self.dtypes.weight)
            weight.shape = (Opaque("a weight's shape"),) * value.dim()
            return weight
        return self._value(value)

    def call(self, child: "_StandIn", real: Any, path: Path, x: Symbol) -> Any:
        """Projections and dropout modules stay calls in the formula. Any other child's code is followed."""
        if is_projection(real):
            self.calls += 1
            return x.through("projection", path, self.dtypes.matmul)
        if type(real) is nn.Dropout:
            self.calls += 1
            return x.through("dropout", path)
        self.skipped.add(path)
        return child.forward(x)

    def _value(self, value: Any) -> Any:
        if isinstance(value, _CONSTANTS):
            return value
        if isinstance(value, tuple) and all(isinstance(item, _CONSTANTS) for item in value):
            return value
        if value is math or value is Tensor:
            return math if value is math else Symbol
        if isinstance(value, ModuleType) and value.__name__.startswith("torch"):
            return _Namespace(self._value, value)
        if isinstance(value, functools.partial):
            return functools.partial(self._value(value.func), *value.args, **value.keywords)
        if value is torch.jit.is_scripting:
            return lambda: False
        name = getattr(value, "__name__", type(value).__name__)
        if value is getattr(F, name, None) or value is getattr(torch, name, None):
            return vars(Symbol).get(name) or _refuse(f"uses {name}")
        return self._function(value) if isinstance(value, FunctionType) else _refuse(f"uses {name}")

    def _function(self, function: Any) -> Callable[..., Any]:
        """A copy of `function` whose globals are stand-ins."""
        if type(function) is not FunctionType or set(function.__code__.co_freevars) - {"__class__"}:
            raise Untraceable("is wrapped or patched")
        code = function.__code__
        if code.co_exceptiontable:
            raise Untraceable("has a try or with block")

        def run(*args: Any, **kwargs: Any) -> Any:
            def look_up(name: str) -> Any:
                if name == "super":
                    return lambda *_: self._super(inspect.getclosurevars(function).nonlocals["__class__"], args[0])
                if name not in function.__globals__:
                    return getattr(builtins, name) if name in _BUILTINS else _refuse(f"uses {name}")
                value = function.__globals__[name]
                if not isinstance(value, ModuleType):
                    self.names[function, name] = _summary(value)
                return self._value(value)

            scope = _Globals(look_up)
            twin = FunctionType(code, scope, None, function.__defaults__, function.__closure__)
            twin.__kwdefaults__ = function.__kwdefaults__
            result = twin(*args, **kwargs)
            return result if len(scope) == 1 else _refuse("writes to a global")

        return run

    def _super(self, cls: type, owner: "_StandIn") -> Any:
        bases = type(owner._StandIn__real).__mro__
        base: Any = next(base for base in bases[bases.index(cls) + 1 :] if "forward" in vars(base))
        self.names[base, "forward"] = base.forward
        return SimpleNamespace(forward=functools.partial(self._function(base.forward), owner))


def _refuse(reason: str) -> NoReturn:
    raise Untraceable(reason)


class _Globals(dict[str, Any]):
    def __init__(self, look_up: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={})  # so it can import nothing
        self.look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self.look_up(name)


class _Namespace:
    """`torch`, or a module of it."""

    def __init__(self, stand_in_for: Callable[[Any], Any], module: ModuleType) -> None:
        self.__stand_in_for, self.__module = stand_in_for, module

    def __getattr__(self, name: str) -> Any:
        return self.__stand_in_for(getattr(self.__module, name))


class _StandIn:
    """A module or its config."""

    def __init__(self, trace: Trace, path: Path, real: Any) -> None:
        vars(self).update(_StandIn__trace=trace, _StandIn__path=path, _StandIn__real=real)

    def __getattr__(self, name: str) -> Any:
        return self.__trace.attribute(self, self.__real, (*self.__path, name))

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise Untraceable(f"stores {name}")

    def __call__(self, x: Symbol) -> Any:
        return self.__trace.call(self, self.__real, self.__path, x)

    def __bool__(self) -> bool:
        return bool(self.__real)

    def __iter__(self) -> Iterator[Any]:
        self.__trace.attributes[self.__path] = _summary(self.__real)
        names = {id(child): name for name, child in self.__real.named_children()}
        return iter([getattr(self, names[id(child)]) for child in self.__real])


_HALVES = (torch.float16, torch.bfloat16)
_PAIRS = [(torch.float32,) * 2, *((x, w) for h in _HALVES for x, w in ((h, h), (h, torch.float32), (torch.float32, h)))]
ALL_DTYPES = tuple(Dtypes(x, weight, autocast) for autocast in (False, True) for x, weight in _PAIRS)
"""Every setting that the kernels serve. Code may branch on dtypes, so a formula must come out the same in each."""


class _Conclusion(NamedTuple):
    function: Any  # which keeps its id from being used again
    attributes: tuple[tuple[Path, Any], ...]
    names: tuple[tuple[Any, str, Any], ...]
    skipped: tuple[Path, ...]
    result: Any

    def holds_for(self, root: Any) -> bool:
        for path, summary in self.attributes:
            if _summary(follow(root, path)) != summary:
                return False
        return not self.names or all(_still_names(*name) for name in self.names)


class Recogniser(Generic[Result]):
    """Says what `match` makes of a module's trace, or else why not, as text.

    Quick enough to ask on each call: it traces again only if something that the code read is different.
    """

    def __init__(self, match: Callable[[Trace], Result]) -> None:
        self.match = match
        self.conclusions: dict[int, list[_Conclusion]] = {}

    def __call__(self, root: Any) -> Result | str:
        function = stock_class(root).forward if isinstance(root, nn.Module) else root
        for conclusion in self.conclusions.get(id(function), ()):
            if conclusion.holds_for(root):
                break
        else:
            if torch.compiler.is_dynamo_compiling():
                return "it has changed since the swap, and cannot be traced under torch.compile; swap again"
            conclusion = self._conclude(root, function)
        for path in conclusion.skipped:
            if not is_bare(follow(root, path)):
                return f"its {'.'.join(path)} has hooks"
        return conclusion.result

    def _conclude(self, root: Any, function: Any) -> _Conclusion:
        trace = Trace(root)
        try:
            if isinstance(root, nn.Module) and len(inspect.signature(function).parameters) != 2:
                raise Untraceable("takes more than one argument")
            result: Any = self.match(trace)
        except Untraceable as reason:
            result = f"its code {reason}"
        names = tuple((*key, summary) for key, summary in trace.names.items())
        conclusion = _Conclusion(function, tuple(trace.attributes.items()), names, tuple(trace.skipped), result)
        self.conclusions.setdefault(id(function), []).append(conclusion)
        return conclusion
