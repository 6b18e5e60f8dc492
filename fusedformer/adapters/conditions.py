"""When fused code may stand in for a module's own.

These questions are asked on every call, since hooks, LoRA and sharding may arrive after the swap.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.cuda import is_current_stream_capturing

from fusedformer._torch_compat import forward_hooks_alone, has_hooks, in_functorch_transform
from fusedformer.ops.support.backends import forced_backend, use_kernels
from fusedformer.ops.support.library import run_at_trace_time
from fusedformer.ops.support.precision import matmul_dtype

# These figures are estimates, from host time on the mock GPU and from vendors' peak rates.
# A GPU runs behind the host. While it has time to spare, the host's time is all that counts, and one of our ops takes
# more of that than one of torch's. So they wait for calls that keep the GPU busy for longer than the host takes.
_HOST_SECONDS_PER_LAYER = 1e-3  # forward and backward
_FLOPS_PER_LAYER = 72  # times tokens x width^2
_SUSTAINED_SHARE_OF_PEAK = 0.35  # over a whole layer
_TENSOR_FLOPS_PER_SM = {(8, 0): 2.9e12, (9, 0): 7.5e12, (10, 0): 15e12, (10, 3): 15e12}  # dense bf16, per second
_CONSUMER_FLOPS_PER_SM = 1.3e12
_FP32_FLOPS_PER_SM = 0.3e12  # sustained, without tensor cores


def engages(op: str, x: Any, *, width: int | None = None, at_any_size: bool = False) -> bool:
    """Whether a module should run fused code on `x`. If not, it runs its stock code, which is then the faster.

    `width` is the model's, if that is not the last axis of `x`.
    """
    if type(x) is not Tensor and type(x) is not nn.Parameter:
        return False
    # Small calls pay for each step of this. Compiled code and CUDA graphs have no host time to speak of.
    if x.is_cuda and not (at_any_size or is_dynamo_compiling() or x.is_nested) and forced_backend() is None:
        work, device = x.numel() * (width or (x.shape or (0,))[-1]), x.get_device()
        small = work < _work_per_host_time(device)[1] or work < smallest_work(device, matmul_dtype(x) == torch.float32)
        if small and not (_this_thread.fuses_every_size or is_current_stream_capturing()):
            return False
    return is_ordinary(x) and use_kernels(op, x)


class _ThreadState(threading.local):
    fuses_every_size = False


_this_thread = _ThreadState()


@contextlib.contextmanager
def fusing_every_size() -> Iterator[None]:
    """So that a small example checks the kernels."""
    _this_thread.fuses_every_size = True
    try:
        yield
    finally:
        _this_thread.fuses_every_size = False


def smallest_work(device: int, fp32: bool) -> float:
    """Tokens x width^2, from which a layer keeps this GPU busy."""
    tensor_rate, fp32_rate = _work_per_host_time(device)
    if not fp32:
        return tensor_rate
    return max(fp32_rate, tensor_rate / 2) if torch.backends.cuda.matmul.fp32_precision == "tf32" else fp32_rate


@functools.cache
def _work_per_host_time(device: int) -> tuple[float, float]:
    gpu = torch.cuda.get_device_properties(device)
    per_sm = _TENSOR_FLOPS_PER_SM.get((gpu.major, gpu.minor), _CONSUMER_FLOPS_PER_SM)
    scale = gpu.multi_processor_count * _HOST_SECONDS_PER_LAYER / _FLOPS_PER_LAYER
    return scale * per_sm * _SUSTAINED_SHARE_OF_PEAK, scale * _FP32_FLOPS_PER_SM


def is_ordinary(x: Tensor) -> bool:
    """Whether our ops can take `x` now, on either backend."""
    return is_dense(x) and x.dim() > 0 and not (in_functorch_transform() or torch.jit.is_tracing())


def is_dense(tensor: Any) -> bool:
    """Whether this is absent or an ordinary dense tensor: not sharded, quantised or nested."""
    return tensor is None or (type(tensor) in (Tensor, nn.Parameter) and not tensor.is_nested)


def is_bare(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's `forward` and nothing else, so that nobody would miss the call."""
    return "forward" not in module.__dict__ and not (has_hooks(module) and _has_live_hooks(module))


def _has_live_hooks(module: nn.Module) -> bool:
    hooks = forward_hooks_alone(module)
    return hooks is None or not all(is_idle(hook) for hook in hooks)


def is_idle(hook: Any) -> bool:
    """transformers records outputs by hooks that it leaves on a model for good. They act only when it is asked to."""
    key = _recorded_key(hook)
    return key is not None and key not in (sys.modules[_RECORDING]._active_collector.get() or ())


_RECORDING = "transformers.utils.output_capturing"


@run_at_trace_time
def _recorded_key(hook: Any) -> str | None:
    if getattr(hook, "__module__", None) != _RECORDING or "key" not in hook.__code__.co_freevars:
        return None
    return hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents


def class_path(cls: type) -> str:
    """Names a class of transformers without importing it."""
    return f"{cls.__module__}.{cls.__name__}"
