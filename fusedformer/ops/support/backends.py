"""The choice between the kernels and the torch path.

The settings are module globals, shared by all threads: a ContextVar breaks `torch.compile(fullgraph=True)`, and a
thread-local would miss autograd's thread.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from fusedformer import _torch_compat
from fusedformer.kernels.cuda import extension
from fusedformer.kernels.launching import requirements, runtime
from fusedformer.log import log_once
from fusedformer.ops.support import recomputation
from fusedformer.ops.support.library import run_at_trace_time
from fusedformer.ops.support.recomputation import Backend

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclasses.dataclass(eq=False)
class _Block:
    forced: Backend | None
    gpu: runtime.Gpu | None
    opened_in_backward: bool  # by a checkpointed function, which chose the same when it first ran


# Oldest first. Blocks of different threads need not end in the reverse of that order.
_open_blocks: list[_Block] = []
_lock = threading.Lock()
_forced: Backend | None = None


def backend(name: Backend) -> contextlib.AbstractContextManager[None]:
    """Force `"kernels"` or `"torch"` in a `with` block, for all threads. Forced kernels raise where none applies."""
    if name not in ("kernels", "torch"):
        raise ValueError(f"backend: name must be 'kernels' or 'torch', not {name!r}")
    return _block(name, None)


def simulating(gpu: runtime.Gpu) -> contextlib.AbstractContextManager[None]:
    """Send CPU tensors to the Triton launchers, as if they lay on `gpu`."""
    return _block(None, gpu)


@contextlib.contextmanager
def _block(forced: Backend | None, gpu: runtime.Gpu | None) -> Iterator[None]:
    block = _Block(forced, gpu, opened_in_backward=_torch_compat.running_node_number() is not None)
    _open_or_close(block)
    try:
        yield
    finally:
        _open_or_close(block)


def _open_or_close(block: _Block) -> None:
    """Each setting is that of the newest open block that names it."""
    global _forced
    with _lock:
        if not block.opened_in_backward:
            recomputation.note_change((_forced, runtime.simulated_gpu))
        if block in _open_blocks:
            _open_blocks.remove(block)
        else:
            _open_blocks.append(block)
        _forced = next((each.forced for each in reversed(_open_blocks) if each.forced), None)
        runtime.simulated_gpu = next((each.gpu for each in reversed(_open_blocks) if each.gpu), None)


def forced_backend() -> Backend | None:
    return _forced


def use_kernels(op: str, tensor: Tensor, why_unsupported: str | None = None) -> bool:
    """Whether `op` runs its kernels on `tensor`. `why_unsupported` is why this call is beyond them, if it is."""
    wanted = _wants_kernels(tensor, _forced, runtime.simulated_gpu)
    if not torch.compiler.is_compiling():
        original = recomputation.original_settings(tensor)
        if original is not None and _wants_kernels(tensor, *original) != wanted:
            _refuse_recomputation(op)
    reason = why_unsupported
    if not wanted:
        if _forced != "kernels":
            return False
        reason = f"the tensors are on {tensor.device}, and ff.testing.interpret() is not active"
    elif tensor.dtype not in KERNEL_DTYPES:
        reason = f"there is no kernel for {tensor.dtype}"
    elif reason is None and tensor.is_cuda:
        reason = _why_gpu_is_unusable(tensor.device.index)
    if reason is None:
        return True
    if _forced == "kernels":
        raise RuntimeError(f"{op}: the kernels backend is forced, but {reason}")
    log_fallback(op, reason)
    return False


def use_extension(op: str, tensor: Tensor, why_unsupported: str | None = None) -> bool:
    """As `use_kernels`. Triton's interpreter cannot run CUDA C++, so inside it these ops take the torch path."""
    if tensor.is_cpu and runtime.simulated_gpu is not None and extension.emulator is None:
        return False
    if why_unsupported is None and tensor.is_cuda and _forced != "torch":
        why_unsupported = _why_extension_is_unusable(tensor.device.index)
    return use_kernels(op, tensor, why_unsupported)


def can_read_values(tensor: Tensor) -> bool:
    """False while `torch.compile` or a CUDA graph records: shapes and branches cannot depend on the data then."""
    return not (torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


@run_at_trace_time
def _why_extension_is_unusable(index: int) -> str | None:
    return extension.why_unusable(index)


def _wants_kernels(tensor: Tensor, forced: Backend | None, simulated_gpu: runtime.Gpu | None) -> bool:
    return forced != "torch" and (tensor.is_cuda or (simulated_gpu is not None and tensor.is_cpu))


def _refuse_recomputation(op: str) -> None:
    if not any(block.opened_in_backward for block in _open_blocks):
        raise RuntimeError(
            f"{op}: a checkpointed forward pass is being recomputed under the other backend, which would draw "
            "other dropout masks; call backward inside the same ff.backend() or interpret() block"
        )


@run_at_trace_time
def _why_gpu_is_unusable(index: int) -> str | None:
    return requirements.why_unmet(index)


@run_at_trace_time
def log_fallback(op: str, reason: str) -> None:
    """Say, once per op and reason, that a call took the torch path where a kernel was expected."""
    log_once(f"{op}: using the torch path, because {reason}")
