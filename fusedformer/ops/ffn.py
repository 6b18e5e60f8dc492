"""The hidden layer of a feed-forward network: activation, gate and dropout, alone or as a matmul's epilogue.

`blocks/` builds the whole network from these.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.calls import FeedForwardOptions, Hidden, HiddenGradients, HiddenWanted, Linear, MatmulOperands
from fusedformer.kernels.launching import runtime, tiles
from fusedformer.ops.dropout import seed_for
from fusedformer.ops.support.backends import forced_backend, use_kernels
from fusedformer.ops.support.library import apply, first_order_only, kernel_op, run_at_trace_time
from fusedformer.ops.support.matmuls import as_rows
from fusedformer.ops.torch_path.ffn import ACTIVATIONS, keeps_hidden, torch_activate

__all__ = ["ACTIVATIONS", "FeedForwardOptions", "activate"]

_ABSENT = MatmulOperands()
_ROWS_THAT_FILL_A_CARD = 4096


@kernel_op("ffn_forward", launcher="ffn:forward")
def _forward_op(
    up: MatmulOperands, gate: MatmulOperands, seed: Tensor | None, options: FeedForwardOptions, keep: bool
) -> Hidden:
    x = up.source
    assert x is not None
    shape = x.shape[0], x.shape[1] if up.weight is None else up.weight.shape[0]
    return Hidden(
        runtime.empty(shape, x),
        runtime.empty(shape, x) if keep else None,
        runtime.empty(shape, x) if keep and gate.source is not None else None,
    )


@kernel_op("ffn_backward", launcher="ffn:backward")
def _backward_op(
    grad: Tensor,
    down_weight: Tensor | None,
    up: Tensor,
    gate: Tensor | None,
    seed: Tensor | None,
    options: FeedForwardOptions,
    wanted: HiddenWanted,
) -> HiddenGradients:
    rows = up.shape[0]
    width = up.shape[1] * (1 if gate is None else 2)
    sums = (width,) if wanted.sum_dtype else (runtime.ceil_div(rows, tiles.FFN_ROWS_PER_PARTIAL), width)
    return HiddenGradients(
        runtime.empty(up.shape, grad) if wanted.hidden else None,
        runtime.empty((rows, width), grad),
        runtime.empty(sums, grad, wanted.sum_dtype or torch.float32) if wanted.bias else None,
    )


def fuses_matmul(kernel: str, source: Tensor, gated: bool) -> bool:
    """Whether our kernel does the matmul too, at this width. Otherwise it follows cuBLAS."""
    device = source.device.index if source.is_cuda else -1
    return _tile_has_matmul(kernel, device, source.element_size(), operator.index(source.shape[1]), gated)


@run_at_trace_time
def _tile_has_matmul(kernel: str, device: int, element_size: int, width: int, gated: bool) -> bool:
    return tiles.for_ffn(kernel, runtime.gpu_at(device), element_size, width, gated).block_k > 0


def prefers_cublas(x: Tensor, activation: str) -> bool:
    """Whether cuBLAS and an elementwise kernel beat our matmul with its epilogue, because of the number of rows.

    On a data-centre card a few thousand rows fill its SMs badly, and their hidden layer stays in L2 anyway. ReLU's
    epilogue is cheap enough to win still, and with very few rows the saved launch decides.
    """
    if activation == "relu" or not x.is_cuda or not tiles.FEW_ROWS < x.numel() // x.shape[-1] < _ROWS_THAT_FILL_A_CARD:
        return False
    return forced_backend() != "kernels" and runtime.gpu_of(x).arch in ("sm_80", "sm_90", "sm_100")


def halves(both: Tensor, axis: int, gate_first: bool) -> tuple[Tensor, Tensor]:
    """Return up's half and the gate's."""
    first, second = both.chunk(2, axis)
    return (second, first) if gate_first else (first, second)


def activation_forward(up: Tensor, gate: Tensor | None, seed: Tensor | None, options: FeedForwardOptions) -> Hidden:
    """Return the hidden layer, with the `up` and `gate` that `activation_backward` needs."""
    hidden = _forward_op(MatmulOperands(up), MatmulOperands(gate), seed, options, False).hidden
    return Hidden(hidden, hidden if keeps_hidden(options, gate is not None) else up, gate)


def matmul_and_activation_forward(
    x: Tensor, up: Linear, gate: Linear | None, seed: Tensor | None, options: FeedForwardOptions, keep: bool
) -> Hidden:
    """As `activation_forward`, in the epilogue of the first matmuls. Without `keep` it writes only the hidden layer."""
    hidden_is_enough = keeps_hidden(options, gate is not None)
    up_matmul = MatmulOperands(x, up.weight, up.bias)
    gate_matmul = _ABSENT if gate is None else MatmulOperands(x, gate.weight, gate.bias)
    hidden, ups, gates = _forward_op(up_matmul, gate_matmul, seed, options, keep and not hidden_is_enough)
    return Hidden(hidden, hidden if hidden_is_enough else ups, gates)


def activation_backward(
    grad: Tensor,
    down_weight: Tensor | None,
    up: Tensor,
    gate: Tensor | None,
    seed: Tensor | None,
    options: FeedForwardOptions,
    wanted: HiddenWanted,
) -> HiddenGradients:
    """`grad` is that of the hidden layer or, if the kernel is to multiply it by `down_weight`, of the output."""
    if not keeps_hidden(options, gate is not None):
        return _backward_op(grad, down_weight, up, gate, seed, options, wanted)
    found = _backward_op(grad, down_weight, up, gate, seed, options, HiddenWanted(False, wanted.bias, wanted.sum_dtype))
    return HiddenGradients(up, found.projected, found.bias)


class Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, up: Tensor, gate: Tensor | None, seed: Tensor | None, options: FeedForwardOptions) -> Tensor:
        kept = activation_forward(up, gate, seed, options)
        ctx.options = options
        ctx.save_for_backward(kept.up, kept.gate, seed)
        return kept.hidden

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        up, gate, seed = ctx.saved_tensors
        grad_up = _backward_op(grad, None, up, gate, seed, ctx.options, HiddenWanted(False, False)).projected
        grad_gate = None
        if gate is not None:
            grad_gate, grad_up = grad_up.chunk(2, 1)
        return grad_up, grad_gate, None, None


def activate(up: Tensor, gate: Tensor | None, options: FeedForwardOptions, seed: Tensor | None = None) -> Tensor:
    """The elementwise part alone, for callers that must run the projections themselves.

    It returns `dropout(act(up))` or, with a `gate` of the same shape and dtype, `dropout(act(gate) * up)`.
    """
    if not use_kernels("feed_forward", up):
        return torch_activate(up, gate, options)
    seed = seed_for(options.dropout_p, up, seed)
    return apply(Activation, as_rows(up), None if gate is None else as_rows(gate), seed, options).view(up.shape)
