"""The feed-forward block as one op."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fusedformer.kernels import runtime
from fusedformer.ops.backends import use_kernels
from fusedformer.ops.checks import check_choice, check_probability, check_rows, check_tensor
from fusedformer.ops.dropout import seed_for, torch_dropout
from fusedformer.ops.library import distinct, kernel_op, needs_gradient
from fusedformer.ops.precision import autocast_inputs, without_autocast
from fusedformer.ops.torch_path.linear import linear as torch_linear

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


class FeedForwardOptions(NamedTuple):
    activation: str
    dropout_p: float


def _keeps_hidden(activation: str, gated: bool) -> bool:
    """Whether backward needs only the hidden layer, and not what entered the activation."""
    return activation == "relu" and not gated


@kernel_op(
    "ffn_forward(Tensor x, Tensor? weight, Tensor? bias, Tensor? gate_x, Tensor? gate_weight, Tensor? gate_bias, "
    "Tensor? seed, str activation, float dropout_p, bool keep) -> (Tensor, Tensor, Tensor)",
    launcher="ffn:forward",
)
def _forward_op(
    x: Tensor, weight: Tensor | None, _bias: Tensor | None, gate_x: Tensor | None, *rest: Any
) -> tuple[Tensor | None, ...]:
    """(hidden, linear, gate); the last two on request. With no weights, `x` and `gate_x` are those two."""
    shape, keep = (x.shape[0], x.shape[1] if weight is None else weight.shape[0]), rest[-1]
    return tuple(runtime.empty(shape, x) if wanted else None for wanted in (True, keep, keep and gate_x is not None))


@kernel_op(
    "ffn_backward(Tensor grad, Tensor? w_out, Tensor linear, Tensor? gate, Tensor? seed, str activation, "
    "float dropout_p, bool wants_hidden, bool wants_bias, bool wants_gate_bias) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    launcher="ffn:backward",
)
def _backward_op(
    grad: Tensor, _w_out: Tensor | None, linear: Tensor, gate: Tensor | None, *rest: Any
) -> tuple[Tensor | None, ...]:
    """(hidden, grad_linear, grad_gate, grad_bias, grad_gate_bias)"""
    wants_hidden, *wants_biases = rest[-3:]
    return (
        *(runtime.empty(linear.shape, grad) if wanted else None for wanted in (wants_hidden, True, gate is not None)),
        *(runtime.empty(linear.shape[1:], grad) if wanted else None for wanted in wants_biases),
    )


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
        ctx.options, ctx.keeps_hidden = options, _keeps_hidden(options.activation, w_gate is not None)
        rows = x.reshape(-1, x.shape[-1])
        gate_x = None if w_gate is None else rows
        hidden, linear, gate = _forward_op(
            rows, w_in, b_in, gate_x, w_gate, b_gate, seed, *options, not ctx.keeps_hidden
        )
        ctx.save_for_backward(x, w_in, w_out, w_gate, hidden if ctx.keeps_hidden else linear, gate, seed)
        return _output_layer(hidden, w_out, b_out, x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, w_in, w_out, w_gate, kept, gate, seed = ctx.saved_tensors
        wants_x, wants_w_in, wants_b_in, wants_w_out, wants_b_out, wants_w_gate, wants_b_gate = ctx.needs_input_grad[:7]
        rows, grad_out = x.reshape(-1, x.shape[-1]), grad_out.reshape(-1, grad_out.shape[-1]).contiguous()
        with without_autocast(x):
            hidden, grad_linear, grad_gate, grad_b_in, grad_b_gate = _backward_op(
                grad_out, w_out, kept, gate, seed, *ctx.options,
                wants_w_out and not ctx.keeps_hidden, wants_b_in, wants_b_gate,
            )  # fmt: skip
            grad_x = None
            if wants_x:
                grad_x = grad_linear @ w_in
                if w_gate is not None:
                    grad_x.addmm_(grad_gate, w_gate)
                grad_x = grad_x.view(x.shape)
            return (
                grad_x,
                grad_linear.T @ rows if wants_w_in else None,
                grad_b_in,
                grad_out.T @ (kept if ctx.keeps_hidden else hidden) if wants_w_out else None,
                grad_out.sum(0) if wants_b_out else None,
                grad_gate.T @ rows if wants_w_gate else None,
                grad_b_gate,
                None,
                None,
            )


def _output_layer(hidden: Tensor, w_out: Tensor, b_out: Tensor | None, x: Tensor) -> Tensor:
    """Detached, since autograd forbids in-place changes to a view that a Function returns."""
    return F.linear(hidden, w_out, b_out).view(*x.shape[:-1], w_out.shape[0]).detach()


class Activation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, linear: Tensor, gate: Tensor | None, seed: Tensor | None, options: FeedForwardOptions
    ) -> Tensor:
        hidden = _forward_op(linear, None, None, gate, None, None, seed, *options, False)[0]
        ctx.options = options
        ctx.save_for_backward(hidden if _keeps_hidden(options.activation, gate is not None) else linear, gate, seed)
        return hidden

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, grad_linear, grad_gate, _, _ = _backward_op(
            grad, None, *ctx.saved_tensors, *ctx.options, False, False, False
        )
        return grad_linear, grad_gate, None, None


def _torch_activate(linear: Tensor, gate: Tensor | None, options: FeedForwardOptions) -> Tensor:
    activation = ACTIVATIONS[options.activation]
    if _keeps_hidden(options.activation, gate is not None):
        return activation(torch_dropout(linear, options.dropout_p))  # in this order, one tensor is saved
    return torch_dropout(activation(linear) if gate is None else activation(gate) * linear, options.dropout_p)


def activate(linear: Tensor, gate: Tensor | None, options: FeedForwardOptions) -> Tensor:
    """The elementwise part alone, for callers that must run the projections themselves.

    It gives `dropout(act(linear))` or, with a `gate` of the same shape and dtype, `dropout(act(gate) * linear)`.
    """
    if not use_kernels("feed_forward", linear):
        return _torch_activate(linear, gate, options)
    rows = [None if tensor is None else tensor.reshape(-1, linear.shape[-1]) for tensor in (linear, gate)]
    return Activation.apply(*rows, seed_for(options.dropout_p, linear), options).view(linear.shape)


def run_feed_forward(
    x: Tensor,
    w_in: Tensor,
    b_in: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    w_gate: Tensor | None,
    b_gate: Tensor | None,
    options: FeedForwardOptions,
    seed: Tensor | None = None,
) -> Tensor:
    """`feed_forward` for checked input of one dtype."""
    if not use_kernels("feed_forward", x):
        gate = None if w_gate is None else torch_linear(x, w_gate, b_gate)
        return torch_linear(_torch_activate(torch_linear(x, w_in, b_in), gate, options), w_out, b_out)
    seed = seed_for(options.dropout_p, x, seed)
    if needs_gradient(x, w_in, b_in, w_out, b_out, w_gate, b_gate):
        return FeedForward.apply(*distinct(x, w_in, b_in, w_out, b_out, w_gate, b_gate), seed, options)
    rows = x.reshape(-1, x.shape[-1])
    hidden = _forward_op(rows, w_in, b_in, None if w_gate is None else rows, w_gate, b_gate, seed, *options, False)[0]
    return _output_layer(hidden, w_out, b_out, x)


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
    "relu", "gelu", "gelu_tanh" or "silu". Biases may be None.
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
    options = FeedForwardOptions(activation, float(dropout_p))
    return run_feed_forward(x, w_in, b_in, w_out, b_out, w_gate, b_gate, options)
