"""The guard: whether a module is still as it was when it was described.

Hooks, patches, PEFT, sharding, `train()` and a changed rate can arrive at any time, and all show in one flat list:
the values in the dictionaries of the module, its descendants and their classes. Comparing that list by identity is
cheap enough for every call. Only when it differs are the settings compared by value.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from fusedformer import _torch_compat
from fusedformer.ops.support.library import run_at_trace_time
from fusedformer.ops.support.settings import (
    DEEPEST_SETTING,
    Containers,
    is_library,
    package_of,
    read_setting,
    tensor_facts,
)

Description = TypeVar("Description")

ATTRIBUTE = "_fusedformer_guard"
_STATES_KEPT = 6  # training and eval, each with an adapter on, off and merged
_FINDINGS_KEPT = 32  # the replicas on each card have their own
# Finding something out takes as long as many calls, so a module that keeps changing is given up on.
_FIRST_FINDINGS = 16
_CALLS_PER_LATER_FINDING = 128


def is_plain(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's `forward` and nothing else, so that nobody would miss the call."""
    if _torch_compat.has_hooks(module) or "forward" in module.__dict__:
        return False
    return type(module).__call__ is nn.Module.__call__


@run_at_trace_time
def is_patched(function: object, package: str) -> bool:
    """Whether `function` was defined outside this package or module. `functools.wraps` does not copy its globals."""
    defined_in = getattr(function, "__globals__", {}).get("__name__", "")
    return not (defined_in + ".").startswith(package + ".")


class Snapshot:
    """What some containers hold now, and what some names in some namespaces mean."""

    def __init__(
        self, containers: Iterable[Iterable[object]], names: Iterable[tuple[dict[str, object], str]] = ()
    ) -> None:
        containers = list(containers)
        self._empty = [each for each in containers if not each]  # most are, such as the tables of hooks
        self._views = [each.values() if isinstance(each, dict) else each for each in containers if each]
        self._views.append([object()])  # marks the end, and so shows a change in length
        self._values = list(itertools.chain.from_iterable(self._views))
        names = list(names)
        self._namespaces = [namespace for namespace, _ in names]
        self._names = [name for _, name in names]
        self._meanings = list(map(dict.get, self._namespaces, self._names))

    def holds(self) -> bool:
        return (
            not any(self._empty)
            and all(map(operator.is_, itertools.chain.from_iterable(self._views), self._values))
            and all(map(operator.is_, map(dict.get, self._namespaces, self._names), self._meanings))
        )


def _are_same(now: list[object], before: list[object]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


class _Reading:
    """A module and its descendants, read once. It does not refer to the module, which refers to it."""

    def __init__(self, root: nn.Module) -> None:
        self._descendants = _torch_compat.descendants(root)
        modules = [root, *self._descendants]
        tensors = [tensor for module in modules for tensor in _torch_compat.own_tensors(module)]
        self._classes = list(map(type, modules))
        self._tensors = [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)]
        self._facts = list(map(tensor_facts, self._tensors))
        self._attributes = _attributes(root)

        containers: Containers = {id(module): vars(module) for module in self._descendants}
        self.settings = (*_settings_of_modules(modules, containers), *_settings_of_classes(self._classes, containers))
        self.members = [*map(id, self._descendants), *map(id, tensors)]
        self._snapshot = Snapshot(containers.values())

    def holds(self, root: nn.Module) -> bool:
        return (
            _are_same(_attributes(root), self._attributes)
            and self._snapshot.holds()
            and [type(root), *map(type, self._descendants)] == self._classes
            and list(map(tensor_facts, self._tensors)) == self._facts
        )


def _settings_of_modules(modules: list[nn.Module], containers: Containers) -> Iterator[object]:
    """A hook counts by its identity alone, since it is called whatever it holds."""
    for hooks in _torch_compat.global_hooks():
        yield read_setting(hooks, containers, depth=1)
    read: dict[int, object] = {}  # by id, since many modules hold one config
    for module in modules:
        yield type(module)
        for name, value in vars(module).items():
            if name != ATTRIBUTE and not _is_bookkeeping(name):
                if id(value) not in read:
                    read[id(value)] = read_setting(value, containers, 1 if name.endswith("_hooks") else DEEPEST_SETTING)
                yield name, read[id(value)]


def _settings_of_classes(classes: list[type[nn.Module]], containers: Containers) -> Iterator[object]:
    for cls in dict.fromkeys(base for each in classes for base in each.__mro__ if base not in nn.Module.__mro__):
        containers[id(cls)] = vars(cls).values()
        is_users = not is_library(package_of(cls))
        for name, member in vars(cls).items():
            if callable(member) or not name.startswith("__"):
                may_change = is_users or isinstance(member, FunctionType)  # a user's patch may lie on any class
                yield read_setting(member, containers, DEEPEST_SETTING if may_change else 0)


def _is_bookkeeping(name: str) -> bool:
    """Whether this attribute of `nn.Module` only concerns saving, or says more about hooks that others list."""
    return "state_dict_" in name or name.endswith(("_hooks_with_kwargs", "_hooks_always_called", "_buffers_set"))


def _attributes(module: nn.Module) -> list[object]:
    attributes = vars(module).copy()
    attributes.pop(ATTRIBUTE, None)
    return list(attributes.values())


class State:
    """What has been worked out about a module in one state. The same state always gives the same object."""

    def __init__(self, reading: _Reading, findings: dict[Any, Any]) -> None:
        self.reading = reading
        self.findings = findings  # from its settings alone: shared with replicas, and kept if parameters are replaced
        self.descriptions: dict[Any, Any] = {}  # which may hold its very parameters and children


class _Guard:
    def __init__(self, module: nn.Module, findings: dict[object, dict[Any, Any]]) -> None:
        self.owner = weakref.ref(module)
        self.states: list[State] = []  # the latest first
        self.findings = findings  # by settings
        self.credit = _FIRST_FINDINGS * _CALLS_PER_LATER_FINDING  # each call earns one

    def __reduce__(self) -> tuple[object, ...]:
        """A copy or a pickle of the module starts with nothing."""
        return tuple, ()

    def find(self, module: nn.Module) -> State:
        """Return the state of a module that has changed since the latest one, and make it the latest."""
        earlier = next((state for state in self.states[1:] if state.reading.holds(module)), None)
        state = earlier or self._read(module)
        # A state with other parameters is dropped, or it would keep their memory.
        others = [each for each in self.states if each is not state and each.reading.members == state.reading.members]
        self.states = [state, *others[: _STATES_KEPT - 1]]
        return state

    def _read(self, module: nn.Module) -> State:
        reading = _Reading(module)
        findings = self.findings.pop(reading.settings, {})
        self.findings[reading.settings] = findings  # now the newest
        for settings in list(self.findings)[:-_FINDINGS_KEPT]:
            self.findings.pop(settings, None)
        for state in self.states:
            if state.findings is findings and state.reading.members == reading.members:
                state.reading = reading
                return state
        return State(reading, findings)


def state_of(module: nn.Module) -> State:
    """Return the module's present state."""
    guard = module.__dict__.get(ATTRIBUTE)
    if type(guard) is not _Guard or guard.owner() is not module:  # a replica starts with its original's attributes
        guard = module.__dict__[ATTRIBUTE] = _Guard(module, guard.findings if type(guard) is _Guard else {})
    guard.credit += 1
    if guard.states and guard.states[0].reading.holds(module):
        return guard.states[0]
    return guard.find(module)


def settings_of(module: nn.Module) -> object:
    """Return a value that is equal for two modules that differ only in the values of their weights."""
    return _Reading(module).settings


def can_afford_finding(module: nn.Module) -> bool:
    """Whether the calls of `state_of` repay working out something more. If so, that is charged to them."""
    guard = module.__dict__[ATTRIBUTE]
    credit = min(guard.credit, _FIRST_FINDINGS * _CALLS_PER_LATER_FINDING)
    if credit >= _CALLS_PER_LATER_FINDING:
        guard.credit = credit - _CALLS_PER_LATER_FINDING
    return credit >= _CALLS_PER_LATER_FINDING


def forget(module: nn.Module) -> None:
    """Free all that was worked out about the module."""
    module.__dict__.pop(ATTRIBUTE, None)


class Guarded(Generic[Description]):
    """Keeps `describe(module)` for as long as the module is as it was."""

    def __init__(self, describe: Callable[[Any], Description]) -> None:
        self._describe = describe

    def get(self, module: nn.Module) -> Description:
        if torch.compiler.is_compiling():  # the compiler guards what `describe` reads
            return self._describe(module)
        descriptions = state_of(module).descriptions
        if self not in descriptions:
            descriptions[self] = self._describe(module)
        return descriptions[self]
