"""What several topics need to put a peer at its best."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.case import Contender, Setting, within
from fusedformer.adapters.gating import comparing
from fusedformer.ops.torch_path.linear import linear, onednn_is_faster


def _pinned(backend: SDPBackend, *arguments: Any, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*arguments, **options)


def sdpa_backends(setting: Setting, masked: bool) -> dict[str, Callable[..., Tensor]]:
    backends = {"flash": SDPBackend.FLASH_ATTENTION, "math": SDPBackend.MATH}
    if setting.on_gpu:
        backends = {} if masked else {"flash": SDPBackend.FLASH_ATTENTION}
        backends |= {"efficient": SDPBackend.EFFICIENT_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
    return {f"SDPA {name}": partial(_pinned, backend) for name, backend in backends.items()}


def on_onednn(setting: Setting, peers: Mapping[str, Contender]) -> dict[str, Contender]:
    """Returns the eager peers with our fp32 matmul, on the processors where we call oneDNN and torch calls MKL."""
    if setting.on_gpu or not onednn_is_faster():
        return {}
    return {f"{name} + oneDNN": within(_our_linear, peer) for name, peer in peers.items() if "compiled" not in name}


def on_mkl(setting: Setting, ours: Mapping[str, Contender]) -> dict[str, Contender]:
    """Returns ours with torch's matmul, on the same processors."""
    if setting.on_gpu or not onednn_is_faster():
        return {}
    scope = partial(torch.backends.mkldnn.flags, enabled=False, allow_tf32=None)
    return {f"{name}, on MKL": within(scope, contender) for name, contender in ours.items()}


@contextlib.contextmanager
def _our_linear(stock: Callable[..., Tensor] = F.linear) -> Iterator[None]:
    def routed(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        vars(F)["linear"] = stock  # ours falls back to it
        try:
            return linear(x, weight, bias)
        finally:
            vars(F)["linear"] = routed

    with mock.patch.object(F, "linear", routed):
        yield


def compile_layers(model: nn.Module) -> None:
    """Compiles layer by layer, for any length. Like layers share their code, which saves most of the time."""
    torch._dynamo.config.recompile_limit = 64  # all of torch.nn's layers count against one limit
    for name, layers in list(model.named_modules()):
        if isinstance(layers, nn.ModuleList) and not any(map(str.isdigit, name.split("."))):
            for index, layer in enumerate(layers):
                layers[index] = torch.compile(layer, dynamic=True)  # type: ignore[assignment]


@contextlib.contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Eval mode, for checking gradients. Compiled parts run eagerly, or they would compile a second time."""
    model.eval()
    with torch.compiler.set_stance("force_eager"), comparing():  # a swap fuses at any size, as in training
        yield
    model.train()


def require_no_dropout(rate: float) -> None:
    if rate:
        raise NotImplementedError("it has no dropout")
