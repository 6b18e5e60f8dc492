"""The feed-forward network as one op."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.calls import FeedForwardOptions, Hidden, HiddenGradients, HiddenWanted, Linear, MatmulOperands
from fusedformer.kernels.launching import runtime, tiles
from fusedformer.ops.dropout import seed_for, torch_dropout
from fusedformer.ops.projections import as_rows, column_sums, linear, matmul
from fusedformer.ops.support.backends import forced_backend, use_kernels
from fusedformer.ops.support.checks import check_choice, check_probability, check_rows, check_tensor
from fusedformer.ops.support.library import apply, first_order_only, kernel_op, needs_gradient, run_at_trace_time
from fusedformer.ops.support.precision import autocast_inputs, without_autocast
from fusedformer.ops.torch_path.linear import linear as torch_linear

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu2": lambda x: F.relu(x).square(),
}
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
    rows, width = up.shape[0], up.shape[1] * (1 if gate is None else 2)
    sums = (width,) if wanted.sum_dtype else (runtime.ceil_div(rows, tiles.FFN_ROWS_PER_PARTIAL), width)
    return HiddenGradients(
        runtime.empty(up.shape, grad) if wanted.hidden else None,
        runtime.empty((rows, width), grad),
        runtime.empty(sums, grad, wanted.sum_dtype or torch.float32) if wanted.bias else None,
    )


def _keeps_hidden(options: FeedForwardOptions, gated: bool) -> bool:
    """Whether backward needs only the hidden layer, and not what entered the activation."""
    return options.activation == "relu" and not gated


def fuses_matmul(kernel: str, source: Tensor, gated: bool) -> bool:
    """Whether our kernel does the matmul too, or follows cuBLAS."""
    device = source.device.index if source.is_cuda else -1
    return _tile_has_depth(kernel, device, source.element_size(), operator.index(source.shape[1]), gated)


@run_at_trace_time
def _tile_has_depth(kernel: str, device: int, element_size: int, depth: int, gated: bool) -> bool:
    return tiles.for_ffn(kernel, runtime.gpu_at(device), element_size, depth, gated).block_k > 0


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


def up_and_gate(layers: Sequence[Linear], gate_first: bool | None) -> tuple[Linear, Linear | None]:
    """`layers` are the gate and up, or up alone, or if `gate_first` is not None one that holds both."""
    if gate_first is None:
        return layers[-1], layers[0] if len(layers) == 2 else None
    weight, bias = layers[0]
    up_weight, gate_weight = halves(weight, 0, gate_first)
    up_bias, gate_bias = (None, None) if bias is None else halves(bias, 0, gate_first)
    return Linear(up_weight, up_bias), Linear(gate_weight, gate_bias)


def activation_forward(up: Tensor, gate: Tensor | None, seed: Tensor | None, options: FeedForwardOptions) -> Hidden:
    """Return the hidden layer, with the `up` and `gate` that `activation_backward` needs."""
    hidden = _forward_op(MatmulOperands(up), MatmulOperands(gate), seed, options, False).hidden
    return Hidden(hidden, hidden if _keeps_hidden(options, gate is not None) else up, gate)


def matmul_and_activation_forward(
    x: Tensor, up: Linear, gate: Linear | None, seed: Tensor | None, options: FeedForwardOptions, keep: bool
) -> Hidden:
    """As `activation_forward`, in the epilogue of the first matmuls. Without `keep` it writes only the hidden layer."""
    keeps_hidden = _keeps_hidden(options, gate is not None)
    up_matmul = MatmulOperands(x, up.weight, up.bias)
    gate_matmul = _ABSENT if gate is None else MatmulOperands(x, gate.weight, gate.bias)
    hidden, ups, gates = _forward_op(up_matmul, gate_matmul, seed, options, keep and not keeps_hidden)
    return Hidden(hidden, hidden if keeps_hidden else ups, gates)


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
    if not _keeps_hidden(options, gate is not None):
        return _backward_op(grad, down_weight, up, gate, seed, options, wanted)
    found = _backward_op(grad, down_weight, up, gate, seed, options, HiddenWanted(False, wanted.bias, wanted.sum_dtype))
    return HiddenGradients(up, found.projected, found.bias)


def hidden_forward(
    x: Tensor, up: Linear, gate: Linear | None, seed: Tensor | None, options: FeedForwardOptions, keep: bool
) -> Hidden:
    if fuses_matmul("ffn_forward", x, gate is not None):
        return matmul_and_activation_forward(x, up, gate, seed, options, keep)
    return activation_forward(linear(x, *up), None if gate is None else linear(x, *gate), seed, options)


def hidden_backward(
    grad_out: Tensor,
    down_weight: Tensor,
    up: Tensor,
    gate: Tensor | None,
    seed: Tensor | None,
    options: FeedForwardOptions,
    wanted: HiddenWanted,
) -> HiddenGradients:
    if fuses_matmul("ffn_backward", grad_out, gate is not None):
        return activation_backward(grad_out, down_weight, up, gate, seed, options, wanted)
    return activation_backward(matmul(grad_out, down_weight, grad_out.dtype), None, up, gate, seed, options, wanted)


class FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w_in: Tensor,
        b_in: Tensor | None,
        w_out: Tensor,
        b_out: Tensor | None,
        w_gate: Tensor | None,
        b_gate: Tensor | None,
        seed: Tensor | None,
        options: FeedForwardOptions,
    ) -> Tensor:
        gate = None if w_gate is None else Linear(w_gate, b_gate)
        kept = hidden_forward(as_rows(x), Linear(w_in, b_in), gate, seed, options, True)
        ctx.save_for_backward(x, w_in, w_out, w_gate, kept.up, kept.gate, seed)
        ctx.options = options
        return _output_layer(kept.hidden, w_out, b_out, x)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, w_in, w_out, w_gate, up, gate, seed = ctx.saved_tensors
        wants_x, wants_w_in, wants_b_in, wants_w_out, wants_b_out, wants_w_gate, wants_b_gate, *_ = ctx.needs_input_grad
        rows, grad_out = as_rows(x), as_rows(grad_out).contiguous()
        with without_autocast(x):
            wanted = HiddenWanted(wants_w_out, wants_b_in or wants_b_gate, x.dtype)
            hidden, grad_up, grad_b_in = hidden_backward(grad_out, w_out, up, gate, seed, ctx.options, wanted)
            grad_x = grad_w_gate = grad_b_gate = None
            if gate is not None:
                grad_gate, grad_up = grad_up.chunk(2, 1)
                grad_b_gate, grad_b_in = (None, None) if grad_b_in is None else grad_b_in.chunk(2)
                grad_w_gate = grad_gate.T @ rows if wants_w_gate else None
            if wants_x:
                grad_x = grad_up @ w_in
                grad_x = (grad_x if gate is None else grad_x.addmm_(grad_gate, w_gate)).view(x.shape)
            return (
                grad_x,
                grad_up.T @ rows if wants_w_in else None,
                grad_b_in if wants_b_in else None,
                grad_out.T @ hidden if wants_w_out and hidden is not None else None,
                column_sums([grad_out], x.dtype)[0] if wants_b_out else None,
                grad_w_gate,
                grad_b_gate if wants_b_gate else None,
                None,
                None,
            )


def _output_layer(hidden: Tensor, w_out: Tensor, b_out: Tensor | None, x: Tensor) -> Tensor:
    """Detached, since autograd forbids in-place changes to a view that a Function returns."""
    return F.linear(hidden, w_out, b_out).view(*x.shape[:-1], w_out.shape[0]).detach()


class Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, up: Tensor, gate: Tensor | None, seed: Tensor | None, options: FeedForwardOptions) -> Tensor:
        hidden = _forward_op(MatmulOperands(up), MatmulOperands(gate), seed, options, False).hidden
        ctx.options = options
        ctx.save_for_backward(hidden if _keeps_hidden(options, gate is not None) else up, gate, seed)
        return hidden

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        up, gate, seed = ctx.saved_tensors
        grad_up = _backward_op(grad, None, up, gate, seed, ctx.options, HiddenWanted(False, False)).projected
        grad_gate = None
        if gate is not None:
            grad_gate, grad_up = grad_up.chunk(2, 1)
        return grad_up, grad_gate, None, None


def _torch_activate(up: Tensor, gate: Tensor | None, options: FeedForwardOptions) -> Tensor:
    activation = ACTIVATIONS[options.activation]
    if _keeps_hidden(options, gate is not None):
        return activation(torch_dropout(up, options.dropout_p))  # in this order, one tensor is saved
    return torch_dropout(activation(up) if gate is None else activation(gate) * up, options.dropout_p)


def activate(up: Tensor, gate: Tensor | None, options: FeedForwardOptions, seed: Tensor | None = None) -> Tensor:
    """The elementwise part alone, for callers that must run the projections themselves.

    It gives `dropout(act(up))` or, with a `gate` of the same shape and dtype, `dropout(act(gate) * up)`.
    """
    if not use_kernels("feed_forward", up):
        return _torch_activate(up, gate, options)
    seed = seed_for(options.dropout_p, up, seed)
    return apply(Activation, as_rows(up), None if gate is None else as_rows(gate), seed, options).view(up.shape)


def run_feed_forward(
    x: Tensor, up: Linear, down: Linear, gate: Linear | None, options: FeedForwardOptions, seed: Tensor | None = None
) -> Tensor:
    """`feed_forward` for checked input of one dtype."""
    if not use_kernels("feed_forward", x):
        gates = None if gate is None else torch_linear(x, *gate)
        return torch_linear(_torch_activate(torch_linear(x, *up), gates, options), *down)
    seed = seed_for(options.dropout_p, x, seed)
    tensors = x, *up, *down, *((None, None) if gate is None else gate)
    if needs_gradient(*tensors):
        return apply(FeedForward, *tensors, seed, options)
    return _output_layer(hidden_forward(as_rows(x), up, gate, seed, options, False).hidden, down.weight, down.bias, x)


def feed_forward(
    x: Tensor,
    w_in: Tensor,
    b_in: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    *,
    activation: str = "relu",
    w_gate: Tensor | None = None,
    b_gate: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """`linear(dropout(act(linear(x, w_in, b_in))), w_out, b_out)`, with weights as `nn.Linear` holds them.

    With `w_gate` the hidden layer is `act(linear(x, w_gate, b_gate)) * linear(x, w_in, b_in)`. `activation` is
    "relu", "gelu", "gelu_tanh", "silu", "quick_gelu" or "relu2" (squared ReLU). Biases may be None.
    """
    op = "feed_forward"
    x, w_in, b_in, w_out, b_out, w_gate, b_gate = autocast_inputs(x, w_in, b_in, w_out, b_out, w_gate, b_gate)
    check_rows(op, "x", x)
    dtypes, device = (x.dtype,), x.device
    check_tensor(op, "w_in", w_in, dtypes=dtypes, shape=("hidden", x.shape[-1]), device=device)
    check_tensor(op, "w_out", w_out, dtypes=dtypes, shape=("out", w_in.shape[0]), device=device)
    check_rows(op, "w_out", w_out)
    for name, tensor, shape in (
        ("b_in", b_in, w_in.shape[:1]),
        ("b_out", b_out, w_out.shape[:1]),
        ("w_gate", w_gate, w_in.shape),
        ("b_gate", b_gate, w_in.shape[:1]),
    ):
        if tensor is not None:
            check_tensor(op, name, tensor, dtypes=dtypes, shape=shape, device=device)
    if b_gate is not None and w_gate is None:
        raise ValueError(f"{op}: b_gate was given without w_gate")
    check_choice(op, "activation", activation, tuple(ACTIVATIONS))
    check_probability(op, "dropout_p", dropout_p)
    gate = None if w_gate is None else Linear(w_gate, b_gate)
    options = FeedForwardOptions(activation, float(dropout_p))
    return run_feed_forward(x, Linear(w_in, b_in), Linear(w_out, b_out), gate, options)
