"""What an observation holds: each torch function that ran, on which values, inside which calls."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from fusedformer.adapters.observing.sizes import Primes
from fusedformer.ops.support.guard import Snapshot


class Argument(NamedTuple):
    """A place among a call's arguments: a position or a keyword, and then any indices into it."""

    path: tuple[int | str, ...]

    def of(self, arguments: Mapping[Any, Any]) -> Any:
        """`arguments` holds the positional ones by their index."""
        value: Any = arguments
        for key in self.path:
            value = value[key]
        return value


class Weight(NamedTuple):
    """A parameter or a buffer, by its path in the observed module."""

    path: str


class Fault(NamedTuple):
    """Something that a call did beside its ops, or that kept it from being observed."""

    kind: Literal["hooks", "weights", "corner", "size", "value", "write", "foreign", "error"]
    reason: str


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor, between two changes of it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    origin: "Node | Argument | Weight | None"  # None for a tensor from elsewhere
    data: torch.Tensor | None = None  # if it was no fake
    returned_by: list["Call"] = dataclasses.field(default_factory=list)  # from the innermost call outwards
    measured_by: list["Call"] = dataclasses.field(default_factory=list)  # those whose code read its shape

    @property
    def node(self) -> "Node | None":
        return self.origin if isinstance(self.origin, Node) else None

    @property
    def op(self) -> str | None:
        return self.origin.name if isinstance(self.origin, Node) else None


@dataclasses.dataclass(eq=False)
class Node:
    """One torch function. Its arguments hold a `Value` for each tensor, and a `Symbolic` for each size of tokens."""

    index: int
    name: str  # alike for `x + y`, `x += y` and `torch.add`
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    call: "Call"
    hides_gradient: bool  # it ran without autograd in a call that has it
    operands: list[Value] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


@dataclasses.dataclass(eq=False)
class Call:
    """Of a module, or of a function of transformers' attention interface."""

    path: str  # of the module
    module: nn.Module
    parent: "Call | None"
    arguments: dict[int | str, Any]  # the positional ones by their index
    start: int  # the index of its first node
    function: Any = None  # the attention function
    end: int = 0
    result: Any = None
    faults: list[Fault] = dataclasses.field(default_factory=list)
    runs_experts: bool = False  # through transformers' interface, which takes one row for each token

    def faults_of(self, *kinds: str) -> list[Fault]:
        return [fault for fault in self.faults if fault.kind in kinds]

    def lineage(self) -> Iterator["Call"]:
        """This call, and those around it."""
        call: Call | None = self
        while call is not None:
            yield call
            call = call.parent


class Observation(NamedTuple):
    nodes: list[Node]
    calls: list[Call]  # the first is the observed module's own
    primes: Primes
    autocast: torch.dtype | None
    watched: Snapshot  # the globals that the code named
    names: frozenset[str]  # all that it named, attributes too


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """The same tuples, lists, dictionaries and slices, with `function` applied to all else."""
    if type(value) in (tuple, list, torch.Size):
        items = [map_leaves(function, item) for item in value]
        return items if type(value) is list else tuple(items)
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if type(value) is slice:
        return slice(function(value.start), function(value.stop), function(value.step))
    return function(value)


def leaves(value: Any, kind: Any) -> list[Any]:
    """Those of this type."""
    found: list[Any] = []
    map_leaves(lambda leaf: found.append(leaf) if isinstance(leaf, kind) else None, value)
    return found


def places(value: Any, path: tuple[int | str, ...] = ()) -> Iterator[tuple[Argument, Value]]:
    """Each `Value` in a call's arguments or result, with its place."""
    if isinstance(value, Value):
        yield Argument(path), value
    elif type(value) in (tuple, list, dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(item, (*path, key))


def downstream(sources: Iterable[Value], nodes: Iterable[Node]) -> set[Value]:
    """The sources, and all that these nodes compute from them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.update(node.results)
    return found


def upstream(values: Iterable[Value], stops: Callable[[Value], bool] = lambda value: False) -> set[Value]:
    """The values, and all that they are computed from, as far as any at which it `stops`."""
    found: set[Value] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            if value.node is not None and not stops(value):
                pending += value.node.operands
    return found
