"""The feed-forward network as one op."""

from torch import Tensor

from fusedformer.ops.blocks import Mlp, Projection
from fusedformer.ops.ffn import ACTIVATIONS
from fusedformer.ops.support.checks import check_choice, check_probability, check_rows, check_tensor
from fusedformer.ops.support.precision import autocast_inputs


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
    dtypes = (x.dtype,)
    device = x.device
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
    gate = None if w_gate is None else Projection(w_gate, b_gate)
    mlp = Mlp(Projection(w_in, b_in), Projection(w_out, b_out), activation, gate, dropout=dropout_p)
    return mlp.run_checked(x, x.dtype)
