"""When a call is worth fusing, and when our ops can take it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedformer._torch_compat import in_functorch_transform, is_jit_tracing
from fusedformer.ops.support.backends import forced_backend, use_kernels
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


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.runs_stock = False  # an observation or a comparison wants the stock code
        self.is_comparing = False  # so every size is fused, and nothing is compared in its turn
        self.attend_packed: Callable[..., Any] | None = None  # while a layer runs its own code on packed tokens
        self.packed_calls = 0  # of stacks, so that `verify` can say whether it checked one


this_thread = _ThreadState()


@contextlib.contextmanager
def comparing() -> Iterator[None]:
    """So that a small example checks the kernels."""
    this_thread.is_comparing = True
    try:
        yield
    finally:
        this_thread.is_comparing = False


def should_fuse(
    op: str, x: Any, width: int | None = None, token_width: int | None = None, at_any_size: bool = False
) -> bool:
    """Whether a module should run fused code on `x`. If not, it runs its stock code, which is then the faster.

    A CUDA graph's capture takes the route of its eager warm-up, since a kernel cannot be loaded inside it.

    Args:
        width: the model's, if `x` splits it over several axes, as heads do.
        token_width: the model's, if `x` has a row of another width for each token, as an MLP's hidden layer does.
    """
    if type(x) is not Tensor and type(x) is not nn.Parameter:
        return False
    # Small calls pay for each step of this. Compiled code has no host time to speak of.
    if x.is_cuda and not (at_any_size or is_dynamo_compiling() or x.is_nested):
        last = x.shape[-1] if x.dim() else 0
        work = x.numel() // last * token_width**2 if token_width and last else x.numel() * (width or last)
        if not keeps_gpu_busy(work, x):
            return False
    return use_kernels(op, x) and is_ordinary(x)


def keeps_gpu_busy(work: int, like: Tensor) -> bool:
    """`work` is tokens x width^2, on the device and in the dtype of `like`."""
    if forced_backend() is not None or this_thread.is_comparing:
        return True
    device = like.get_device()
    return work >= _work_per_host_time(device)[1] and work >= smallest_work(device, matmul_dtype(like) == torch.float32)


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
    return is_dense(x) and x.dim() > 0 and not (in_functorch_transform() or is_jit_tracing())


def is_dense(tensor: Any) -> bool:
    """Whether this is absent or an ordinary dense tensor: not sharded, quantised or nested."""
    return tensor is None or (type(tensor) in (Tensor, nn.Parameter) and not tensor.is_nested)
