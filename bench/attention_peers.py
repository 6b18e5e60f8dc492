"""What the padded and the ragged attention cases share."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedformer as ff
from bench.case import Setting


def _pinned(backend: SDPBackend, *arguments: Any, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*arguments, **options)


def sdpa_backends(setting: Setting, *, with_math: bool = True) -> dict[str, Callable[..., Tensor]]:
    backends = {"flash": SDPBackend.FLASH_ATTENTION}
    if setting.on_gpu:
        backends |= {"efficient": SDPBackend.EFFICIENT_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
    if with_math:
        backends["math"] = SDPBackend.MATH
    return {f"SDPA {name}": partial(_pinned, backend) for name, backend in backends.items()}


def own_kernels(setting: Setting) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """A scope in which no tuned route to cuDNN is counted as ours."""
    return partial(ff.backend, "kernels") if setting.on_gpu else contextlib.nullcontext


def require_no_dropout(rate: float) -> None:
    if rate:
        raise NotImplementedError("it has no dropout")
