"""The online softmax, and the weights recovered from its statistics. A row may see no key at all."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.activations import LOG2_E
from fusedformer.kernels.addressing import Strided
from fusedformer.kernels.attn.scores import Scoring, product, score_unit
from fusedformer.kernels.attn.sequences import zero_rows

_LOWEST_FLOAT = tl.constexpr(-3.4028234663852886e38)


class Softmax(NamedTuple):
    """A softmax-weighted sum so far, relative to the largest score so far."""

    running_max: Any
    denominator: Any
    numerator: Any


@triton.jit
def start_softmax(v: Strided, ROWS: tl.constexpr) -> Softmax:
    return Softmax(tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32), zero_rows(v, ROWS))


@triton.jit
def finite(maximum: tl.tensor) -> tl.tensor:
    """Something to subtract from a row's scores even when they are all -inf."""
    return tl.maximum(maximum, _LOWEST_FLOAT)


@triton.jit
def add_tile(state: Softmax, scores: tl.tensor, v: tl.tensor, keep: tl.tensor, scoring: Scoring) -> Softmax:
    """Fold in a [rows, keys] tile. Dropped weights (`keep` may be None) still count in the denominator."""
    to_log2 = score_unit(scoring) * LOG2_E
    running_max = tl.maximum(state.running_max, tl.max(scores, 1))
    # Subtract before scaling: the lowest float, a common stand-in for a mask, overflows when scaled.
    weights = tl.exp2((scores - finite(running_max)[:, None]) * to_log2)
    rescale = tl.exp2((state.running_max - finite(running_max)) * to_log2)
    denominator = state.denominator * rescale + tl.sum(weights, 1)
    if keep is not None:
        weights = tl.where(keep, weights, 0.0)
    return Softmax(running_max, denominator, product(weights, v, scoring, state.numerator * rescale[:, None]))


@triton.jit
def finish_softmax(state: Softmax, scoring: Scoring) -> tuple:
    """(output, log-sum-exp, what rounding took from it). A row that saw nothing gives (0, -inf, 0)."""
    blind = state.denominator == 0
    denominator = tl.where(blind, 1.0, state.denominator)
    factor = 1 / denominator
    if scoring.dropout is not None:
        factor *= scoring.dropout.scale
    maximum = state.running_max * score_unit(scoring)
    lse = maximum + tl.log(denominator)
    return state.numerator * factor[:, None], lse, tl.where(blind, 0.0, (maximum - lse) + tl.log(denominator))


@triton.jit
def recover_weights(scores: tl.tensor, lse: tl.tensor, lse_rest: tl.tensor, scoring: Scoring) -> tl.tensor:
    """The forward pass's weights before dropout, from statistics that broadcast to the tile."""
    if scoring.bias is None:
        exponent = scores * (score_unit(scoring) * LOG2_E) - finite(lse * LOG2_E)
    else:
        exponent = (scores - finite(lse)) * LOG2_E - lse_rest * LOG2_E
    return tl.exp2(exponent)
