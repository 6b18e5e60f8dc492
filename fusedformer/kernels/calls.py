"""What the ops, other than attention, hand to their launchers, and get back. Imports no Triton."""

from typing import NamedTuple

import torch
from torch import Tensor


class Linear(NamedTuple):
    """A projection's tensors, as `nn.Linear` holds them: `x @ weight.T + bias`."""

    weight: Tensor
    bias: Tensor | None = None


class Norm(NamedTuple):
    """LayerNorm over the last axis, or with `rms` RMSNorm. It scales by `weight_offset + weight`."""

    weight: Tensor | None
    bias: Tensor | None = None
    eps: float = 1e-5
    rms: bool = False
    weight_offset: float = 0.0


class NormOptions(NamedTuple):
    dropout_p: float
    out_dtype: torch.dtype | None  # None leaves the norm out, and gives only the sum
    keep_sum: bool


class NormOutputs(NamedTuple):
    out: Tensor | None
    summed: Tensor | None
    statistics: Tensor | None  # fp32: a row of rstds and, for LayerNorm, a row of means


class NormWanted(NamedTuple):
    """Which of `NormGradients` to compute; the first two by their dtypes."""

    x: torch.dtype | None
    residual: torch.dtype | None
    weight: bool
    bias: bool
    x_bias: bool = False
    sum_dtype: torch.dtype | None = None  # of the last three; None leaves them as fp32 rows of partial sums


class NormGradients(NamedTuple):
    x: Tensor | None
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    x_bias: Tensor | None  # that of a bias which `x` includes


class MatmulOperands(NamedTuple):
    """`source @ weight.T + bias`, for the kernel to compute. With no weight, `source` is already the result."""

    source: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


class FeedForwardOptions(NamedTuple):
    activation: str
    dropout_p: float
    gate_first: bool = True  # in the gradient, which holds the gate's and the up projection's side by side


class Hidden(NamedTuple):
    """The hidden layer, and on request what entered the activation."""

    hidden: Tensor
    up: Tensor | None
    gate: Tensor | None


class HiddenWanted(NamedTuple):
    hidden: bool
    bias: bool
    sum_dtype: torch.dtype | None = None  # as in `NormWanted`


class HiddenGradients(NamedTuple):
    hidden: Tensor | None  # recomputed, for the gradient of the down projection's weight
    projected: Tensor  # the gradient of what entered the activation
    bias: Tensor | None  # its column sums


class RopeTables(NamedTuple):
    cos: Tensor
    sin: Tensor
    q_weight: Tensor | None = None  # of the norms that come first
    k_weight: Tensor | None = None


class RopeOptions(NamedTuple):
    interleaved: bool = False
    q_eps: float | None = None  # None without a norm
    k_eps: float | None = None
    q_weight_offset: float = 0.0
    k_weight_offset: float = 0.0


class EmbedInputs(NamedTuple):
    weight: Tensor
    position_table: Tensor | None
    ids: Tensor
    positions: Tensor | None
    cu_seqlens: Tensor | None
    seed: Tensor | None


class EmbedOptions(NamedTuple):
    padding_idx: int | None
    scale: float
    dropout_p: float
    out_dtype: torch.dtype
