"""Launching a kernel that Triton has compiled and loaded, straight through the CUDA driver."""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

# The versions whose layout of kernel parameters has been compared with ours.
_TESTED_TRITONS = ("3.6.", "3.7.", "3.8.")
_SCRATCH_PARAMETERS = 2  # two pointers that Triton appends; null for a kernel that needs no scratch memory
_INTEGER_TYPES = {"u1", "i1", "i32", "u32", "i64", "u64"}


class _LaunchConfig(ctypes.Structure):
    """CUlaunchConfig"""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_memory", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class DirectLaunch:
    """One launch, with all its parameters laid out but the tensors' addresses.

    `locate(tensor)` gives (place, offset): `run` is to pass `addresses[place] + offset` for that tensor.
    Raises LookupError for a kernel that needs more than a plain launch.
    """

    def __init__(
        self, compiled: Any, programs: int, arguments: Sequence[Any], locate: Callable[[Tensor], tuple[int, int]]
    ) -> None:
        metadata = compiled.metadata
        needs_scratch = metadata.global_scratch_size or metadata.profile_scratch_size
        if needs_scratch or metadata.num_ctas != 1 or metadata.launch_cooperative_grid or metadata.launch_pdl:
            raise LookupError(compiled.name)

        # Each parameter gets 8 bytes; the driver reads as many of them as its type has.
        words: list[int] = []
        self._pointers: list[tuple[int, int, int]] = []  # (index among the words, place, offset)
        for kind, value in _parameters(compiled.src.signature.values(), arguments):
            if kind[0] == "*":
                self._pointers.append((len(words), *locate(value)))
                words.append(0)
            else:
                words.append(_as_word(kind, value))
        self._words = (ctypes.c_uint64 * (len(words) + _SCRATCH_PARAMETERS))(*words)
        start = ctypes.addressof(self._words)
        parameters = (ctypes.c_void_p * len(self._words))(*range(start, start + 8 * len(self._words), 8))

        self._compiled = compiled  # which keeps its module loaded
        self._config = _LaunchConfig((programs, 1, 1), (32 * metadata.num_warps, 1, 1), metadata.shared)
        self._launch = functools.partial(
            _cuda().cuLaunchKernelEx, ctypes.byref(self._config), ctypes.c_void_p(compiled.function), parameters, None
        )

    def run(self, _memory: object, addresses: Sequence[int], stream: int) -> None:
        words = self._words
        for index, place, offset in self._pointers:
            words[index] = addresses[place] + offset
        self._config.stream = stream
        if status := self._launch():
            message = ctypes.c_char_p()
            _cuda().cuGetErrorString(status, ctypes.byref(message))
            raise RuntimeError(f"{self._compiled.name}: CUDA error: {(message.value or b'unknown').decode()}")


def _parameters(kinds: Any, values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """(Triton's type, value) of each argument that was not compiled in, with tuples flattened."""
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _parameters(kind, value)
        elif kind != "constexpr":
            yield kind, value


def _as_word(kind: str, value: Any) -> int:
    if kind in _INTEGER_TYPES:
        return value
    if kind == "fp32":
        return struct.unpack("I", ctypes.c_float(value))[0]
    raise LookupError(kind)


@functools.cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def launches_are_unwatched() -> bool:
    """Whether Triton's own launch may be skipped. Profilers and `fusedformer.testing` replace it, or hook into it."""
    launch = sys.modules.get("fusedformer.kernels.launching.launch")
    if launch is None:  # nothing has been launched yet
        return True
    triton = launch.triton
    # Triton keeps chains of hooks, which a tool may also replace by one function, or by None.
    enter, leave = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
    has_hooks = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
    return not has_hooks and _are_stock(triton.__version__, triton.JITFunction.run, launch.run_kernel)


@functools.lru_cache(maxsize=8)
def _are_stock(triton_version: str, triton_run: Any, our_run: Any) -> bool:
    return (
        triton_version.startswith(_TESTED_TRITONS)
        and not torch.version.hip
        and _is_defined_in(triton_run, "triton.runtime.jit")
        and _is_defined_in(our_run, "fusedformer.kernels.launching.launch")
    )


def _is_defined_in(function: Any, module: str) -> bool:
    """By its globals, which `functools.wraps` does not copy."""
    return getattr(function, "__globals__", None) is vars(sys.modules[module])
