"""When fused code may stand in for a module's own.

These questions are asked on every call, since hooks, LoRA and sharding may arrive after the swap.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from fusedformer.ops.backends import forced_backend, use_kernels

# Below this many elements a call's time goes to launching it, which costs more for our ops than for torch's.
_smallest_call = 2**19


def engages(op: str, x: Tensor | None) -> bool:
    """Whether a module should run fused code on `x`. If not, it runs its stock code, which is then the faster."""
    if x is None or not is_plain(x) or (x.is_cuda and _is_small(x.numel())) or not use_kernels(op, x):
        return False
    return x.dim() > 0 and not (torch._C._are_functorch_transforms_active() or torch.jit.is_tracing())


def _is_small(elements: int) -> bool:
    """Whether a call is too small to gain, and no backend is forced."""
    return forced_backend() is None and elements < _smallest_call


@contextlib.contextmanager
def fusing_small_calls() -> Iterator[None]:
    global _smallest_call
    usual, _smallest_call = _smallest_call, 0
    try:
        yield
    finally:
        _smallest_call = usual


def is_plain(tensor: Tensor | None) -> bool:
    """Whether this is absent or an ordinary dense tensor: not sharded, quantised or nested."""
    return tensor is None or (type(tensor) in (Tensor, nn.Parameter) and not tensor.is_nested)


def is_bare(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's `forward` and nothing else, so that nobody would miss the call."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def class_path(cls: type) -> str:
    """Names a class of transformers without importing it."""
    return f"{cls.__module__}.{cls.__name__}"
