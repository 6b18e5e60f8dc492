"""The Python side of an observation: which functions ran, and what they named."""

import functools
import inspect
import random
import sys
from collections.abc import Iterable
from types import CodeType, FrameType, ModuleType
from typing import Any

from torch import nn

from fusedformer import _torch_compat
from fusedformer.adapters.refusal import Refusal
from fusedformer.ops.support.guard import Snapshot, read_setting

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
        self._contents: list[tuple[Any, Any]] = []  # (a list or dictionary, a copy from before the code ran)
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
        if code not in self._seen:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package != "fusedformer" and package not in sys.stdlib_module_names:
                self._watch(frame.f_globals, _names_in(code), package)
            self._seen.add(code)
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

    def _watch(self, namespace: dict[str, Any], names: frozenset[str], package: str) -> None:
        """Note these names in the namespace, and in each Python module that one of them leads to."""
        self.names |= names
        is_library = package in ("torch", "transformers")  # their own registries are no settings of a model
        pending = [namespace]
        for scope in pending:
            for name in names & scope.keys():
                value = scope[name]
                self._globals[id(scope), name] = scope, name
                if package != "torch" and _is_chance(value):
                    raise Refusal(f"its code names {name}")
                if isinstance(value, ModuleType):
                    if all(vars(value) is not other for other in pending):
                        pending.append(vars(value))
                elif isinstance(value, nn.Module):  # the `kernels` package turns functions into modules
                    self._containers[id(value)] = vars(value).values()
                elif not is_library and scope is namespace and not name.startswith("__"):
                    read_setting(value, self._containers)
                    self.protect(value)

    def protect(self, value: Any) -> None:
        """Remember what a container that the twin shares with the original holds."""
        if not callable(value) and not isinstance(value, ModuleType | nn.Module):
            container: Any = value if type(value) in (list, dict) else getattr(value, "__dict__", None)
            if type(container) in (list, dict) and all(container is not other for other, _ in self._contents):
                self._contents.append((container, container.copy()))

    def undo_writes(self) -> bool:
        """Returns whether there were any."""
        changed = [(now, before) for now, before in self._contents if _ids(now) != _ids(before)]
        for container, before in changed:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(before)
        return bool(changed)

    def snapshot(self) -> Snapshot:
        return Snapshot(self._containers.values(), self._globals.values())


def _ids(container: Any) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    """Strings count too, for `getattr`."""
    return frozenset([*code.co_names, *(x for x in code.co_consts if isinstance(x, str) and x.isidentifier())])


def _is_chance(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__ in _OF_CHANCE
    owner = value.__self__ if inspect.ismethod(value) or inspect.isbuiltin(value) else value
    return isinstance(owner, random.Random)


def _is_instance(value: Any, file: str, name: str) -> bool:
    """Without importing the file."""
    return isinstance(value, vars(sys.modules[file]).get(name, ())) if file in sys.modules else False
