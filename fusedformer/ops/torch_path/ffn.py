"""The torch path of the feed-forward network's hidden layer."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.calls import FeedForwardOptions
from fusedformer.ops.dropout import torch_dropout

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu2": lambda x: F.relu(x).square(),
}


def keeps_hidden(options: FeedForwardOptions, gated: bool) -> bool:
    """Whether backward needs only the hidden layer, and not what entered the activation."""
    return options.activation == "relu" and not gated


def torch_activate(up: Tensor, gate: Tensor | None, options: FeedForwardOptions) -> Tensor:
    activation = ACTIVATIONS[options.activation]
    if keeps_hidden(options, gate is not None):
        return activation(torch_dropout(up, options.dropout_p))  # in this order, one tensor is saved
    return torch_dropout(activation(up) if gate is None else activation(gate) * up, options.dropout_p)
