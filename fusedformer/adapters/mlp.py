"""The modules of a feed-forward block as one op, or as much of it as can be fused without skipping anything."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.adapters.adapter import Fusions
from fusedformer.adapters.conditions import class_path, is_bare, is_plain
from fusedformer.adapters.norms import Dropout, drop, dropout_rate
from fusedformer.ops.ffn import FeedForwardOptions, activate, feed_forward
from fusedformer.ops.precision import autocast_dtype

_ACTIVATION_FUNCTIONS = ((F.relu, "relu"), (torch.relu, "relu"), (F.gelu, "gelu"), (F.silu, "silu"))
_ACTIVATION_MODULES = {
    class_path(nn.ReLU): "relu",
    class_path(nn.SiLU): "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.FastGELUActivation": "gelu_tanh",
    "transformers.activations.AccurateGELUActivation": "gelu_tanh",
    "transformers.activations.SiLUActivation": "silu",
}


def _activation_name(activation: Callable[..., Tensor]) -> str | None:
    """The kernels' name for an activation, or None if it has to be called."""
    if not isinstance(activation, nn.Module):
        for function, name in _ACTIVATION_FUNCTIONS:
            if activation is function:
                return name
        return None
    if not is_bare(activation):
        return None
    if type(activation) is nn.GELU:
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    return _ACTIVATION_MODULES.get(class_path(type(activation)))


def linear_parameters(layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """(weight, bias) as `nn.Linear` holds them, or None if the layer has to be called.

    The class must match exactly: a LoRA layer shows its base's weight, and reading that would drop the adapter.
    """
    transposed = class_path(type(layer)) == "transformers.pytorch_utils.Conv1D"
    if not ((transposed or type(layer) is nn.Linear) and is_bare(layer)):
        return None
    weight, bias = layer.weight, layer.bias
    if not (is_plain(weight) and is_plain(bias)):
        return None
    return weight.T if transposed else weight, bias


class Mlp(NamedTuple):
    """`down(dropout(activation(up(x))))`, or with a gate `down(dropout(activation(gate(x)) * up(x)))`."""

    up: nn.Module
    activation: Callable[..., Tensor]
    down: Any
    dropout: Dropout = 0.0
    gate: nn.Module | None = None
    casts_for_down: bool = False  # T5 keeps `down` in fp32 in a half-precision model

    def run(self, x: Tensor) -> Tensor:
        name, rate = _activation_name(self.activation), dropout_rate(self.dropout)
        up, down = linear_parameters(self.up), linear_parameters(self.down)
        gate = (None, None) if self.gate is None else linear_parameters(self.gate)
        if name is None or rate is None or up is None or down is None or gate is None:
            return self._call_layers(x, name, rate)
        if down[0].dtype != x.dtype and autocast_dtype(x) is None:
            return self._call_layers(x, name, rate)
        return feed_forward(x, *up, *down, activation=name, w_gate=gate[0], b_gate=gate[1], dropout_p=rate)

    def _call_layers(self, x: Tensor, name: str | None, rate: float | None) -> Tensor:
        gate = None if self.gate is None else self.gate(x)
        linear = self.up(x)
        if name is None or rate is None or not is_plain(linear) or (gate is not None and gate.dtype != linear.dtype):
            hidden = drop(self.dropout, self.activation(linear) if gate is None else self.activation(gate) * linear)
        else:
            hidden = activate(linear, gate, FeedForwardOptions(name, float(rate)))
        if self.casts_for_down and isinstance(self.down.weight, Tensor) and self.down.weight.dtype != torch.int8:
            hidden = hidden.to(self.down.weight.dtype)
        return self.down(hidden)

    def fusions(self) -> Fusions:
        if _activation_name(self.activation) is None:
            name = getattr(self.activation, "__name__", type(self.activation).__name__)
            return {"feed-forward": f"the activation {name} is unknown or has hooks"}
        if dropout_rate(self.dropout) is None:
            return {"feed-forward": "its dropout is replaced or has hooks"}
        if all(layer is None or linear_parameters(layer) for layer in (self.up, self.gate, self.down)):
            return {"feed-forward": None}
        return {"activation": None, "projections": "a linear layer is wrapped, sharded or has hooks"}
