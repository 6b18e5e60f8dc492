"""The feed-forward sublayer as one op."""

from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor

from fusedformer.kernels.calls import FeedForwardOptions, HiddenWanted, Linear
from fusedformer.ops.blocks.frame import Frame, LinearLike, checked_frame, checked_linear, out_features_of, project
from fusedformer.ops.blocks.function import run_block
from fusedformer.ops.blocks.stacks import Gradients, Stack, Tensors, add_stack
from fusedformer.ops.dropout import seed_for
from fusedformer.ops.ffn import ACTIVATIONS, activate, hidden_backward, hidden_forward, run_feed_forward
from fusedformer.ops.norm import NormLike
from fusedformer.ops.support.backends import use_kernels
from fusedformer.ops.support.checks import check_choice, check_probability
from fusedformer.ops.support.precision import cast

_OP = "feed_forward_block"


class _Core(NamedTuple):
    stacks: tuple[Stack]
    options: FeedForwardOptions
    gated: bool

    def forward(
        self, rows: Tensor, weights: dict[str, list[Linear]], tensors: Tensors, saved: Tensors | None
    ) -> Tensor:
        *others, up = weights[self.stacks[0].name]
        gate = others[0] if others else None
        if self.gated and gate is None:
            up, gate = _halves(up, self.options.gate_first)
        seed = tensors["seed"] if self.options.dropout_p else None
        kept = hidden_forward(rows, up, gate, seed, self.options, saved is not None)
        if saved is not None:
            saved.update(ups=kept.up, gates=kept.gate)
        return kept.hidden

    def backward(self, grad_branch: Tensor, out: Stack, saved: Tensors, gradients: Gradients) -> Tensor:
        (stack,), (down_weight,) = self.stacks, out.saved_weights(saved)
        seed = saved["seed"] if self.options.dropout_p else None
        wanted = HiddenWanted(hidden=gradients.wants_any(out.weights), bias=gradients.wants_any(stack.biases))
        found = hidden_backward(grad_branch, down_weight, saved["ups"], saved["gates"], seed, self.options, wanted)
        gradients.of_weights(out, grad_branch, found.hidden)
        gradients.sum_biases(stack, found.bias)
        return found.projected


def _halves(stacked: Linear, gate_first: bool) -> tuple[Linear, Linear]:
    """(up, gate) of one projection that holds both."""
    biases = (None, None) if stacked.bias is None else stacked.bias.chunk(2)
    first, second = (Linear(weight, bias) for weight, bias in zip(stacked.weight.chunk(2), biases, strict=True))
    return (second, first) if gate_first else (first, second)


def _compose(
    frame: Frame, up: Any, down: Any, gate: Any, gate_first: bool | None, options: FeedForwardOptions, seed: Any
) -> Tensor:
    """The sublayer's output, from the single ops."""
    x = frame.sublayer_input()
    if not (callable(up) or callable(down) or callable(gate)):
        x, up, down, gate = cast(x, frame.dtype), *[_cast(layer, frame.dtype) for layer in (up, down, gate)]
        if gate_first is not None:
            up, gate = _halves(up, gate_first)
        return run_feed_forward(x, up, down, gate, options, seed)
    gates = None if gate is None else project(gate, x)
    ups = project(up, x)
    if gate_first is not None:
        gates, ups = ups.chunk(2, -1)[:: 1 if gate_first else -1]
    if gates is not None:
        if gates.shape != ups.shape:
            raise ValueError(f"{_OP}: gate gave shape {list(gates.shape)}, but up gave {list(ups.shape)}")
        dtype = torch.promote_types(ups.dtype, gates.dtype)
        ups, gates = cast(ups, dtype), cast(gates, dtype)
    return project(down, activate(ups, gates, options, seed))


def _cast(layer: Linear | None, dtype: torch.dtype) -> Any:
    if layer is None or layer.weight.dtype == dtype:
        return layer
    return Linear(cast(layer.weight, dtype), cast(layer.bias, dtype))


class _Keywords(TypedDict, total=False):
    gate: LinearLike | None
    gate_first: bool | None
    activation: str
    activation_dropout_p: float
    pre_norm: NormLike | None
    post_norm: NormLike | None
    residual: Tensor | None
    dropout_p: float
    seed: Tensor | None


@overload
def feed_forward_block(
    x: Tensor, up: LinearLike, down: LinearLike, *, return_sum: Literal[False] = False, **options: Unpack[_Keywords]
) -> Tensor: ...
@overload
def feed_forward_block(
    x: Tensor, up: LinearLike, down: LinearLike, *, return_sum: Literal[True], **options: Unpack[_Keywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def feed_forward_block(
    x: Tensor, up: LinearLike, down: LinearLike, *, return_sum: bool, **options: Unpack[_Keywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
def feed_forward_block(
    x: Tensor,
    up: LinearLike,
    down: LinearLike,
    *,
    gate: LinearLike | None = None,
    gate_first: bool | None = None,
    activation: str = "relu",
    activation_dropout_p: float = 0.0,
    pre_norm: NormLike | None = None,
    post_norm: NormLike | None = None,
    residual: Tensor | None = None,
    dropout_p: float = 0.0,
    return_sum: bool = False,
    seed: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`post_norm(dropout(feed_forward(pre_norm(x))) + residual)`, as one autograd Function.

    Args:
        x: [..., width].
        up, down, gate: each an `ff.Linear` or a module. A plain `nn.Linear` is read; one with hooks, LoRA, a
            parametrisation or sharding is called, as is any other module.
        gate_first: if not None, `up` holds the gate too, in the first half of its outputs (True) or the second.
        activation: as in `feed_forward`.
        activation_dropout_p: dropout on the hidden layer.
        pre_norm, post_norm: each None, an `ff.Norm` or a callable. A plain `nn.LayerNorm` or `nn.RMSNorm` is read.
        residual: by default `x`. It may be fp32 beside a 16-bit `x`.
        dropout_p: dropout on the sublayer's output.
        return_sum: give `(result, the sum that entered post_norm)`.
        seed: an int64 tensor on the device, whose first element fixes the kernels' dropout masks. By default one is
            drawn. The torch path draws from torch's generator.

    A fused `post_norm` gives the dtype of `x`, and the sum has the wider of its terms' dtypes.
    """
    frame = checked_frame(_OP, x, residual, pre_norm, post_norm, dropout_p, return_sum, seed)
    up = checked_linear(frame, "up", up, x.shape[-1], "hidden")
    hidden = out_features_of(up)
    if gate is not None:
        if gate_first is not None:
            raise ValueError(f"{_OP}: gate_first says that up holds the gate, but gate was given too")
        gate = checked_linear(frame, "gate", gate, x.shape[-1], hidden)
    elif gate_first is not None and not isinstance(hidden, str):
        if hidden % 2:
            raise ValueError(f"{_OP}: gate_first needs an even number of outputs from up, not {hidden}")
        hidden //= 2
    if hidden == 0:
        raise ValueError(f"{_OP}: up has no outputs")
    down = checked_linear(frame, "down", down, hidden, x.shape[-1])
    check_choice(_OP, "activation", activation, ACTIVATIONS)
    check_probability(_OP, "activation_dropout_p", activation_dropout_p)

    options = FeedForwardOptions(activation, float(activation_dropout_p))
    if use_kernels(_OP, x):
        seed = seed_for(dropout_p or activation_dropout_p, x, seed)
        if frame.can_fuse() and isinstance(up, Linear) and isinstance(down, Linear) and not callable(gate):
            tensors: Tensors = {}
            stack = add_stack(tensors, {"up": up} if gate is None else {"gate": gate, "up": up})
            if gate_first is False:
                options = options._replace(gate_first=False)
            core = _Core((stack,), options, gated=gate is not None or gate_first is not None)
            return run_block(frame, core, tensors, down, seed)
    return frame.result(_compose(frame, up, down, gate, gate_first, options, seed), seed)
