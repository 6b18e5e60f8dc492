"""The Python side of an observation: which functions ran, and what they named."""

import collections
import dis
import functools
import inspect
import itertools
import random
import sys
from collections.abc import Iterable
from types import CodeType, FrameType, ModuleType
from typing import Any

from torch import Tensor, nn

from fusedformer import _torch_compat
from fusedformer.adapters.refusal import Refusal
from fusedformer.ops.support.guard import Snapshot
from fusedformer.ops.support.settings import is_library, package_of, read_setting

_CONTAINERS = list, dict, set, collections.deque
_DEEPEST_CONTAINER = 3
_MOST_ITEMS_SEARCHED = 512
_OF_CHANCE = {"random", "numpy.random", "secrets", "time"}
_TRUSTED_EXTENSIONS = sys.stdlib_module_names | {"torch", "numpy"}


class ForeignCode(Refusal):
    """Compiled code of another package, which would follow a fake tensor's null pointer."""


class Tracker:
    """A function for `sys.setprofile`. It also tells `recorder` of the calls of transformers' interfaces."""

    def __init__(self, recorder: Any) -> None:
        self.names: set[str] = set()
        self._recorder = recorder
        self._seen: set[CodeType] = set()
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
        self._containers: dict[int, Iterable[Any]] = {}
        self._contents: dict[int, tuple[Any, list[Any]]] = {}  # each container, with its items before the code ran
        self._attention: Any = None  # the function that the interface has just handed out
        self._attention_frame: FrameType | None = None

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            self._enter(frame)
        elif event == "return":
            if frame is self._attention_frame:
                self._attention_frame = None
                self._recorder.leave(argument)
            elif frame.f_code.co_name in ("get_interface", "__getitem__") and callable(argument):
                self._look_up(frame.f_locals.get("self"), argument)
        elif event == "c_call":
            package = (argument.__module__ or "builtins").partition(".")[0]
            if package not in _TRUSTED_EXTENSIONS:
                raise ForeignCode(f"its code calls {argument.__module__}.{argument.__name__}")

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        package = package_of(frame.f_globals)
        if code not in self._seen:
            if package != "fusedformer" and package not in sys.stdlib_module_names:
                self._watch(frame)
            self._seen.add(code)
        if code.co_freevars and not is_library(package) and not _is_defined_by_a_caller(frame):
            for name in code.co_freevars:
                self.protect(frame.f_locals.get(name))
        if code.co_name == "_call_impl" and _torch_compat.has_hooks(frame.f_locals["self"]):
            raise Refusal("its code calls a module that has hooks, and is not its child")
        if self._attention is not None and code is getattr(self._attention, "__code__", None):
            values = inspect.getargvalues(frame)
            named = {name: values.locals[name] for name in values.args[5:]}
            positional = [values.locals[name] for name in values.args[:5]] + list(
                values.locals.get(values.varargs or "", ())
            )
            self._recorder.enter_attention(
                self._attention, positional, named | values.locals.get(values.keywords or "", {})
            )
            self._attention = None
            self._attention_frame = frame

    def _look_up(self, table: Any, function: Any) -> None:
        if _is_instance(table, "transformers.modeling_utils", "AttentionInterface"):
            self._attention = function
            for mapping in (table._global_mapping, table._local_mapping):
                self._containers[id(mapping)] = mapping.values()
        elif _is_instance(table, "transformers.integrations.moe", "ExpertsInterface"):
            self._recorder.skip_experts()

    def _watch(self, frame: FrameType) -> None:
        """Note the globals that the code loads, and what it may name in each Python module that they lead to."""
        package = package_of(frame.f_globals)
        global_names, names = _names_in(frame.f_code)
        self.names |= names
        is_users = not is_library(package)  # a library's own registries are no settings of a model
        pending = [frame.f_globals]
        for scope in pending:
            is_own = scope is frame.f_globals
            for name in (global_names if is_own else names) & scope.keys():
                value = scope[name]
                self._globals[id(scope), name] = scope, name
                if package != "torch" and _is_chance(value):
                    raise Refusal(f"its code names {name}")
                if isinstance(value, ModuleType):
                    if all(vars(value) is not other for other in pending):
                        pending.append(vars(value))
                elif isinstance(value, nn.Module):  # the `kernels` package turns functions into modules
                    self._containers[id(value)] = vars(value).values()
                elif is_users and not is_library(package_of(scope)) and not name.startswith("__"):
                    read_setting(value, self._containers)
                    self.protect(value)

    def protect(self, value: Any, depth: int = _DEEPEST_CONTAINER) -> None:
        """Remember what the containers hold that the twin shares with the original."""
        if not depth or callable(value) or isinstance(value, ModuleType | Tensor):
            return
        container: Any = value if isinstance(value, _CONTAINERS) else getattr(value, "__dict__", None)
        if isinstance(container, _CONTAINERS) and id(container) not in self._contents:
            items = _items_of(container)
            self._contents[id(container)] = container, items
            for item in items[:_MOST_ITEMS_SEARCHED]:
                self.protect(item, depth - 1)

    def undo_writes(self) -> bool:
        """Returns whether there were any."""
        has_changed = False
        for container, before in self._contents.values():
            if list(map(id, _items_of(container))) != list(map(id, before)):
                has_changed = True
                _refill(container, before)
        return has_changed

    def snapshot(self) -> Snapshot:
        return Snapshot(self._containers.values(), self._globals.values())


def _is_defined_by_a_caller(frame: FrameType) -> bool:
    """Such a function's closure holds only the locals of code that is being observed."""
    caller = frame.f_back
    while caller is not None and frame.f_code not in caller.f_code.co_consts:
        caller = caller.f_back
    return caller is not None


def _items_of(container: Any) -> list[Any]:
    """A dictionary's keys and values take turns."""
    return list(itertools.chain.from_iterable(container.items()) if isinstance(container, dict) else container)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the globals that it loads, and all its names. Strings count among those, for `getattr`."""
    names = frozenset([*code.co_names, *(x for x in code.co_consts if isinstance(x, str) and x.isidentifier())])
    loaded = frozenset(each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    return names if "globals" in loaded else loaded, names


def _is_chance(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__ in _OF_CHANCE
    owner = value.__self__ if inspect.ismethod(value) or inspect.isbuiltin(value) else value
    return isinstance(owner, random.Random)


def _is_instance(value: Any, file: str, name: str) -> bool:
    """Without importing the file."""
    return isinstance(value, vars(sys.modules[file]).get(name, ())) if file in sys.modules else False
