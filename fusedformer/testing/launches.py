"""Ways to watch Triton launches: interpreted, compiled for an absent GPU, or run on a real one."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any
from unittest import mock

from torch import Tensor

from fusedformer.kernels.launching import runtime
from fusedformer.kernels.launching.bound import BoundLaunch
from fusedformer.kernels.launching.runtime import Gpu
from fusedformer.ops.support.backends import simulating
from fusedformer.ops.support.checks import check_choice
from fusedformer.testing.machine_code import CompiledLaunch

if TYPE_CHECKING:
    from triton import JITFunction

GPUS = {
    gpu.arch: gpu
    for gpu in (
        Gpu("sm_80", 108, 166_912),
        Gpu("sm_86", 84, 101_376),
        Gpu("sm_89", 128, 101_376),
        Gpu("sm_90", 132, 232_448),
        Gpu("sm_100", 148, 232_448),
        Gpu("sm_120", 170, 101_376),
        Gpu("gfx942", 304, 65_536),
    )
}


@dataclasses.dataclass
class Launch:
    """One launch. Only the interpreter counts bytes and FLOPs; it knows no cache, so a re-read counts again."""

    name: str
    programs: int
    bytes_read: int = 0
    bytes_written: int = 0
    flops: int = 0  # issued by `tl.dot`, a tile's padding included

    @property
    def bytes_moved(self) -> int:
        return self.bytes_read + self.bytes_written


@contextlib.contextmanager
def interpret(arch: str = "sm_90") -> Iterator[list[Launch]]:
    """Run CPU tensors through the real Triton kernels, with the tiles of `arch`; yields the list of launches.

    A launch fails if it touches memory outside its tensors, or if its result could depend on the order of
    its programs or threads. Fresh buffers hold NaN, so that an element left unwritten shows.
    """
    check_choice("interpret", "arch", arch, tuple(GPUS))
    from fusedformer.testing import interpreter

    launches: list[Launch] = []

    def run(kernel: "JITFunction", programs: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        memory = interpreter.run(kernel, programs, args, kwargs)
        launches.append(Launch(kernel.__name__, programs, memory.bytes_read, memory.bytes_written, memory.flops))

    with simulating(GPUS[arch]), launching_with(run), _nan_in_fresh_buffers():
        yield launches


@contextlib.contextmanager
def compile_for(arch: str) -> Iterator[list[CompiledLaunch]]:
    """Compile for `arch` what calls on CPU tensors would launch, and run nothing: outputs hold garbage."""
    check_choice("compile_for", "arch", arch, tuple(GPUS))
    from fusedformer.testing import offline

    launches: list[CompiledLaunch] = []
    attempts: list[tuple[Any, ...]] = []  # at one launch, which passes the same tuple each time

    def run(kernel: "JITFunction", programs: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        attempts[:] = [*(earlier for earlier in attempts if earlier is args), args]
        compiled = offline.compile_kernel(kernel, GPUS[arch], args, kwargs)
        launches.append(CompiledLaunch(kernel.__name__, programs, compiled, stages_dropped=len(attempts) - 1))

    with simulating(GPUS[arch]), launching_with(run):
        yield launches


@contextlib.contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """On a real GPU: run with no replay and with NaN in fresh buffers, and yield the list of Triton launches."""
    from fusedformer.kernels.launching import launch

    launches: list[Launch] = []
    real_run = launch.run_kernel

    def run(kernel: "JITFunction", programs: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        real_run(kernel, programs, args, kwargs)
        launches.append(Launch(kernel.__name__, programs))

    with launching_with(run), _nan_in_fresh_buffers():
        yield launches


@contextlib.contextmanager
def record_replays() -> Iterator[list[BoundLaunch]]:
    """Yields the list of launches that are replayed. Unlike `record_launches`, it leaves replay switched on."""
    replays: list[BoundLaunch] = []
    real_run = BoundLaunch.run

    def run(launch: BoundLaunch, memory: object, addresses: Sequence[int], stream: int) -> None:
        real_run(launch, memory, addresses, stream)
        replays.append(launch)

    with mock.patch.object(BoundLaunch, "run", run):
        yield replays


def launching_with(run: Callable[..., None]) -> contextlib.AbstractContextManager[Any]:
    """Sends each Triton launch to `run(kernel, programs, args, options)`, which also switches replay off."""
    return mock.patch("fusedformer.kernels.launching.launch.run_kernel", run)


def _nan_in_fresh_buffers() -> contextlib.AbstractContextManager[Any]:
    def poison(buffer: Tensor) -> Tensor:
        return buffer.fill_(math.nan if buffer.is_floating_point() else -1)

    return mock.patch.object(runtime, "fresh", poison)
