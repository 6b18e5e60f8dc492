"""What launchers need to know about the device, and how they allocate. Imports no Triton."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel


class Gpu(NamedTuple):
    arch: str  # "sm_90", "gfx942"
    sm_count: int
    shared_memory: int  # bytes that one program may use
    name: str = "simulated"


class Tile(NamedTuple):
    """One program's share of the work. For attention, rows are queries and columns are keys."""

    rows: int
    cols: int
    warps: int
    stages: int = 1
    block_k: int = 0  # a matmul's step along its inner axis; 0 leaves the matmul to cuBLAS
    registers: int | None = None  # a cap per thread, so that more programs share an SM


# Set by `fusedformer.testing` while CPU tensors stand in for a GPU's.
simulated_gpu: Gpu | None = None
# Rises whenever the choice of tiles changes, which outdates every recorded launch.
tile_generation = 0


def gpu_of(tensor: Tensor) -> Gpu:
    """Returns the GPU whose tiles a launch on `tensor` takes."""
    return gpu_at(tensor.get_device())


def gpu_at(index: int) -> Gpu:
    """Returns the GPU with that index, or for -1, the CPU's, the one that `fusedformer.testing` simulates."""
    if index >= 0:
        return _query_gpu(index)
    if simulated_gpu is None:
        raise RuntimeError(
            "a fusedformer kernel was given cpu tensors outside ff.testing.interpret(); "
            "a forward pass that ran inside it needs its backward pass inside it too"
        )
    return simulated_gpu


@functools.cache
def _query_gpu(index: int) -> Gpu:
    card = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        arch = card.gcnArchName.split(":")[0]
        shared_memory = card.shared_memory_per_block
    else:
        arch = f"sm_{card.major}{card.minor}"
        shared_memory = card.shared_memory_per_block_optin
    return Gpu(arch, card.multi_processor_count, shared_memory, card.name)


class TracedLaunch(NamedTuple):
    compiled: "CompiledKernel"
    programs: int
    arguments: tuple[Any, ...]


class TracedCall(NamedTuple):
    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    result: Tensor


class Trace(NamedTuple):
    """What a function did, for `replay` to record."""

    buffers: list[Tensor]
    steps: list[TracedLaunch | TracedCall]


class _Tracing(threading.local):
    trace: Trace | None = None


current = _Tracing()


@contextlib.contextmanager
def tracing() -> Iterator[Trace]:
    current.trace = Trace([], [])
    try:
        yield current.trace
    finally:
        current.trace = None


def call(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call one of torch's functions so that a trace sees it. It returns a new tensor, or one of its arguments."""
    result = function(*arguments)
    if not torch.compiler.is_compiling() and current.trace is not None:
        current.trace.steps.append(TracedCall(function, arguments, result))
    return result


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous buffer for a kernel to fill, on the device of `like`."""
    return fresh(like.new_empty(shape, dtype=dtype))


def fresh(buffer: Tensor) -> Tensor:
    """Every uninitialised buffer passes through here, so that a trace sees it and tests can fill it with NaN."""
    if current.trace is not None:
        current.trace.buffers.append(buffer)
    return buffer


def contiguous(tensor: Tensor | None) -> Tensor | None:
    """Returns a small operand as kernels index it: without strides."""
    return None if tensor is None else tensor.contiguous()


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def next_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
