"""The choice between the kernels and the torch path.

The settings are module globals: a ContextVar breaks `torch.compile(fullgraph=True)`, and a thread-local
would miss autograd's thread.
"""

import collections
import contextlib
import functools
import importlib.util
import logging
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels import runtime
from fusedformer.kernels.cuda import extension
from fusedformer.ops.library import run_at_trace_time

Backend = Literal["kernels", "torch"]
KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

_forced: Backend | None = None
_set_during_backward = False


class _Replaced(NamedTuple):
    """Settings that held until autograd was about to number a node `until`."""

    until: int
    forced: Backend | None
    simulated: bool


_history: collections.deque[_Replaced] = collections.deque(maxlen=4096)


def backend(name: Backend) -> contextlib.AbstractContextManager[None]:
    """Force `"kernels"` or `"torch"` in a `with` block. Forced kernels raise where none applies."""
    if name not in ("kernels", "torch"):
        raise ValueError(f"backend: name must be 'kernels' or 'torch', not {name!r}")
    return _scope(name, None)


def simulating(gpu: runtime.Gpu) -> contextlib.AbstractContextManager[None]:
    """Send CPU tensors to the Triton launchers, as if they lay on `gpu`."""
    return _scope(None, gpu)


@contextlib.contextmanager
def _scope(forced: Backend | None, gpu: runtime.Gpu | None) -> Iterator[None]:
    previous = _forced, runtime.simulated_gpu, _set_during_backward
    _apply(forced or _forced, gpu or runtime.simulated_gpu, _in_backward())
    try:
        yield
    finally:
        _apply(*previous)


def _apply(forced: Backend | None, gpu: runtime.Gpu | None, during_backward: bool) -> None:
    global _forced, _set_during_backward
    if not _in_backward():
        _history.append(_Replaced(torch.autograd._get_sequence_nr(), _forced, _is_simulated()))
    _forced, runtime.simulated_gpu, _set_during_backward = forced, gpu, during_backward


def _in_backward() -> bool:
    return torch._C._current_autograd_node() is not None


def _is_simulated() -> bool:
    return runtime.simulated_gpu is not None


def forced_backend() -> Backend | None:
    return _forced


def use_kernels(op: str, tensor: Tensor, obstacle: str | None = None) -> bool:
    """Whether `op` runs its kernels on `tensor`. `obstacle` says why this call is beyond them, if it is."""
    if not torch.compiler.is_compiling() and _history:
        _check_recomputation(op, tensor)
    if not _wants_kernels(tensor, _forced, _is_simulated()):
        if _forced != "kernels":
            return False
        obstacle = f"the tensors are on {tensor.device}, and ff.testing.interpret() is not active"
    elif tensor.dtype not in KERNEL_DTYPES:
        obstacle = f"there is no kernel for {tensor.dtype}"
    elif obstacle is None and tensor.is_cuda:
        obstacle = _gpu_obstacle(tensor.device.index)
    if obstacle is None:
        return True
    if _forced == "kernels":
        raise RuntimeError(f"{op}: the kernels backend is forced, but {obstacle}")
    log_step_down(op, obstacle)
    return False


def use_extension(op: str, tensor: Tensor, obstacle: str | None = None) -> bool:
    """As `use_kernels`. Triton's interpreter cannot run CUDA C++, so inside it these ops take the torch path."""
    if tensor.is_cpu and runtime.simulated_gpu is not None and extension.emulator is None:
        return False
    if obstacle is None and tensor.is_cuda and _forced != "torch":
        obstacle = _extension_obstacle(tensor.device.index)
    return use_kernels(op, tensor, obstacle)


def can_read_values(tensor: Tensor) -> bool:
    """False while `torch.compile` or a CUDA graph records: shapes and branches cannot depend on the data then."""
    return not (torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


@run_at_trace_time
def _extension_obstacle(index: int) -> str | None:
    return extension.obstacle(index)


def _wants_kernels(tensor: Tensor, forced: Backend | None, simulated: bool) -> bool:
    return forced != "torch" and (tensor.is_cuda or (simulated and tensor.is_cpu))


def _check_recomputation(op: str, tensor: Tensor) -> None:
    """A forward pass inside a backward pass is a checkpoint's; the running node's number dates the original."""
    node = torch._C._current_autograd_node()
    if node is None or _set_during_backward:
        return
    number = node._sequence_nr()
    then = next((entry for entry in _history if number < entry.until), None)
    if then and _wants_kernels(tensor, then.forced, then.simulated) != _wants_kernels(tensor, _forced, _is_simulated()):
        raise RuntimeError(
            f"{op}: a checkpointed forward pass is being recomputed under the other backend, which would draw "
            "other dropout masks; call backward inside the same ff.backend() or interpret() block"
        )


@run_at_trace_time
def _gpu_obstacle(index: int) -> str | None:
    return _find_gpu_obstacle(index)


@functools.cache
def _find_gpu_obstacle(index: int) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not torch.version.hip and torch.cuda.get_device_capability(index) < (8, 0):
        return "the kernels need compute capability 8.0 or later"
    return None


@run_at_trace_time
def log_step_down(op: str, reason: str) -> None:
    """Say, once per op and reason, that a call took the torch path where a kernel was expected."""
    log_once(f"{op}: using the torch path, because {reason}")


@functools.cache
def log_once(message: str) -> None:
    logging.getLogger("fusedformer").warning(message)
