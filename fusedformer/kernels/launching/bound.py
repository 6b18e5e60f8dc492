"""Launching a compiled kernel again through Triton's own launcher, past its argument binder. Imports no Triton."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fusedformer.log import log_once

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel


class CannotReplay(Exception):
    """A call used memory, or a launcher, that a replay could not supply."""


class BoundLaunch:
    """One launch, with all its arguments bound but the tensors' addresses.

    `locate(tensor)` returns (place, offset): `run` is to pass `addresses[place] + offset` for that tensor.
    """

    def __init__(
        self,
        compiled: "CompiledKernel",
        programs: int,
        arguments: Sequence[Any],
        locate: Callable[[Tensor], tuple[int, int]],
    ) -> None:
        self._compiled = compiled  # which keeps its module loaded
        self._launcher = compiled.run
        self._programs = programs
        self._pointers: list[tuple[list[Any], int, int, int]] = []  # (list, index in it, place, offset)
        # The three Nones stand for what only a launch hook needs.
        self._arguments = [compiled.function, compiled.packed_metadata, None, None, None]
        self._bind(arguments, self._arguments, locate)
        try:
            self._launcher(0, 1, 1, 0, *self._arguments)  # an empty grid launches nothing, but its arguments are read
        except TypeError as error:
            log_once("launches are not replayed, because this Triton's launcher takes other arguments")
            raise CannotReplay from error

    def _bind(self, values: Sequence[Any], bound: list[Any], locate: Callable[[Tensor], tuple[int, int]]) -> None:
        """Append `values` to `bound`. A tuple that holds a tensor becomes a list, so that `run` can write to it."""
        for value in values:
            if isinstance(value, Tensor):
                self._pointers.append((bound, len(bound), *locate(value)))
                bound.append(0)
            elif isinstance(value, tuple):
                pointers_before = len(self._pointers)
                items: list[Any] = []
                self._bind(value, items, locate)
                bound.append(items if len(self._pointers) > pointers_before else value)
            else:
                bound.append(value)

    def run(self, _memory: object, addresses: Sequence[int], stream: int) -> None:
        for bound, index, place, offset in self._pointers:
            bound[index] = addresses[place] + offset
        self._launcher(self._programs, 1, 1, stream, *self._arguments)


def launches_are_unwatched() -> bool:
    """Whether Triton's binder may be skipped. Profilers and `fusedformer.testing` replace it, or hook into it."""
    launch = sys.modules.get("fusedformer.kernels.launching.launch")
    if launch is None:  # nothing has been launched yet
        return True
    triton = launch.triton
    # Triton keeps chains of hooks, which a tool may also replace by one function, or by None.
    on_enter = triton.knobs.runtime.launch_enter_hook
    on_exit = triton.knobs.runtime.launch_exit_hook
    if getattr(on_enter, "calls", on_enter) or getattr(on_exit, "calls", on_exit):
        return False
    return _is_defined_in(launch.run_kernel, launch) and _is_tritons_own(triton.JITFunction.run)


def _is_tritons_own(run: Callable[..., Any]) -> bool:
    return _is_defined_in(run, sys.modules["triton.runtime.jit"])


def _is_defined_in(function: Callable[..., Any], module: object) -> bool:
    """Judged by its globals, which `functools.wraps` does not copy."""
    return getattr(function, "__globals__", None) is vars(module)
