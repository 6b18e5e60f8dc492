"""A copy of a module to experiment on, and a thread in which to do it.

The user's own instance would fire its hooks, and could keep a fake tensor.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import FunctionType, MethodType
from typing import Any, TypeVar

from torch import Tensor, nn

from fusedformer import _torch_compat
from fusedformer.adapters.gating import this_thread
from fusedformer.ops.support import guard
from fusedformer.ops.support.library import run_at_trace_time

Result = TypeVar("Result")

_RECORDING = "transformers.utils.output_capturing"


def in_isolation(function: Callable[[], Result]) -> Result:
    """Call it in a thread of its own, which no dispatch mode, checkpoint, profiler or compiler of the caller sees."""
    outcome: Future[Result] = Future()

    def run() -> None:
        this_thread.runs_stock = True
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run)  # a pool refuses work once the main thread has ended
    thread.start()
    thread.join()
    return outcome.result()


@contextlib.contextmanager
def twins_of(root: nn.Module, convert: Callable[[Tensor], Tensor]) -> Iterator[dict[nn.Module, nn.Module]]:
    """Yields a twin for each module of the tree: of its class and settings, with no hooks, and converted tensors."""
    twins = {module: object.__new__(type(module)) for module in root.modules()}
    tensors: dict[int, Tensor] = {}  # so that tied weights stay tied

    def counterpart(value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in tensors:
                tensors[id(value)] = convert(value)
            return tensors[id(value)]
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            return MethodType(value.__func__, counterpart(value.__self__))
        return twins.get(value, value) if isinstance(value, nn.Module) else value

    for module, twin in twins.items():
        _torch_compat.copy_without_hooks(module, twin, counterpart)
        guard.forget(twin)
        if not _has_readable_forward(module):
            del twin.forward
        if vars(twin).get("gradient_checkpointing") is True:
            vars(twin)["gradient_checkpointing"] = False
        _torch_compat.redirect_calls(twin, functools.partial(_forward, twin))  # past the hooks of all modules too
    try:
        yield twins
    finally:
        for twin in twins.values():
            vars(twin).clear()


def _forward(twin: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return twin.forward(*args, **kwargs)


def _has_readable_forward(module: nn.Module) -> bool:
    """A function or a method can run on the twin. Any other wrapper, such as a `device_map`'s, holds the original."""
    return "forward" not in vars(module) or isinstance(module.forward, FunctionType | MethodType)


def follow(module: Any, path: str) -> Any:
    """Returns the child, parameter or attribute at a dotted path, which is empty for the module itself."""
    for name in path.split(".") if path else ():
        module = getattr(module, name)
    return module


def must_be_called(module: nn.Module) -> bool:
    """Whether a call of it does something that its twin's does not."""
    if not _has_readable_forward(module):
        return True
    hooks = _torch_compat.forward_hooks_alone(module)
    return hooks is None or not all(map(recorded_key, hooks))


@run_at_trace_time
def recorded_key(hook: Any) -> str | None:
    """transformers records outputs by hooks that it leaves on a model for good. Returns what this one records."""
    if getattr(hook, "__module__", None) != _RECORDING or "key" not in hook.__code__.co_freevars:
        return None
    return hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents


def recorded_keys(modules: list[nn.Module]) -> tuple[str, ...]:
    hooks = [hook for module in modules for hook in _torch_compat.forward_hooks_alone(module) or ()]
    return tuple({key: None for key in map(recorded_key, hooks) if key is not None})


def is_recording(keys: tuple[str, ...]) -> bool:
    """Whether transformers has been asked for one of these in this call. Otherwise their hooks do nothing."""
    if not keys:
        return False
    wanted = sys.modules[_RECORDING]._active_collector.get() or ()
    return any(key in wanted for key in keys)
