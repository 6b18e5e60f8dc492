"""`F.linear`, but through oneDNN on the CPUs where that is faster than torch's choice for fp32."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer import _torch_compat
from fusedformer.ops.support.library import needs_gradient
from fusedformer.ops.support.precision import autocast_dtype

_FEWEST_MULTIPLY_ADDS = 2**21  # oneDNN compiles a kernel for each new shape, which a small matmul does not repay


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _suits_onednn(x, weight):
        return F.linear(x, weight, bias)
    if needs_gradient(x, weight, bias):
        return _OneDnnLinear.apply(x, weight, bias)
    return _onednn_linear(x, weight, bias)


def outruns_torch(weight: Tensor) -> bool:
    """Whether, with many rows and weights like this one, `linear` is clearly faster than `F.linear`."""
    return _suits_onednn(weight, weight)


@functools.cache
def onednn_is_faster() -> bool:
    """Whether this CPU has AVX-512 that torch's matmuls leave unused, as MKL does on AMD's.

    oneDNN then takes half as long. With vectors of the same width, MKL is the faster of the two.
    """
    capabilities = torch.cpu.get_capabilities()
    return (
        "AMD" in capabilities.get("cpu_name", "")
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
    )


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        x.is_cpu
        and not torch.compiler.is_compiling()
        and onednn_is_faster()
        # Reading the weights costs about what two more rows would.
        and (x.numel() + 2 * x.shape[-1]) * weight.shape[0] >= _FEWEST_MULTIPLY_ADDS
        and x.dtype == weight.dtype == torch.float32
        and {type(x), type(weight)} <= {Tensor, torch.nn.Parameter}
        and autocast_dtype(x) is None
        # The private op has no forward-mode derivative, and a FLOP counter or a checkpoint policy would not know it.
        and not (_torch_compat.in_forward_mode() or _torch_compat.dispatcher_has_listeners())
        and bool(torch.backends.mkldnn.enabled)
    )


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    return _torch_compat.onednn_linear(x, weight, None if bias is None else bias.contiguous())


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        # Detached, since autograd forbids in-place changes to a view that a Function returns.
        return _onednn_linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        grad_rows = grad.reshape(-1, grad.shape[-1])
        grad_x = linear(grad, weight.T) if wants_x else None
        grad_bias = grad_rows.sum(0) if wants_bias else None
        grad_weight = None
        if wants_weight:
            rows = x.reshape(-1, x.shape[-1])
            # The first factor is copied to transpose it, so let that be the narrower.
            if rows.shape[1] < grad_rows.shape[1]:
                grad_weight = linear(rows.T, grad_rows.T).T
            else:
                grad_weight = linear(grad_rows.T, rows.T)
        return grad_x, grad_weight, grad_bias
