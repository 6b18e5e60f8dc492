"""The online softmax (Milakov and Gimelshein, 2018), and the weights recovered from its statistics."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.activations import LOG2_E
from fusedformer.kernels.addressing import Strided
from fusedformer.kernels.attn.scores import Scoring, dot, score_unit
from fusedformer.kernels.attn.sequences import zero_rows

_LOWEST_FLOAT = tl.constexpr(-3.4028234663852886e38)


class Softmax(NamedTuple):
    """A softmax-weighted sum so far, relative to the largest score so far."""

    running_max: tl.tensor
    denominator: tl.tensor
    numerator: tl.tensor


@triton.jit
def sink_score(head: tl.tensor, scoring: Scoring) -> tl.tensor:
    return tl.load(scoring.sinks + head).to(tl.float32) / score_unit(scoring)


@triton.jit
def start_softmax(v: Strided, head: tl.tensor, scoring: Scoring, ROWS: tl.constexpr) -> Softmax:
    """Returns the state before any key. A sink is a score that is already there, and has no value."""
    running_max = tl.full((ROWS,), -float("inf"), tl.float32)
    denominator = tl.zeros((ROWS,), tl.float32)
    if scoring.sinks is not None:
        running_max = tl.zeros((ROWS,), tl.float32) + sink_score(head, scoring)
        denominator = tl.where(running_max == -float("inf"), 0.0, 1.0)
    return Softmax(running_max, denominator, zero_rows(v, ROWS))


@triton.jit
def finite(maximum: tl.tensor) -> tl.tensor:
    """Returns something to subtract from a row's scores even when they are all -inf."""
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
    return Softmax(running_max, denominator, dot(weights, v, scoring, state.numerator * rescale[:, None]))


@triton.jit
def finish_softmax(state: Softmax, scoring: Scoring) -> tuple:
    """Returns (output, logsumexp). A row that saw no key gives (0, -inf)."""
    denominator = tl.where(state.denominator == 0, 1.0, state.denominator)
    factor = 1 / denominator
    if scoring.dropout is not None:
        factor *= scoring.dropout.scale
    return state.numerator * factor[:, None], state.running_max * score_unit(scoring) + tl.log(denominator)


@triton.jit
def statistics_of(state: Softmax) -> tuple:
    """Returns (row_max, log2_denominator), for `recover_weights`."""
    return finite(state.running_max), tl.where(state.denominator == 0, float("inf"), tl.log2(state.denominator))


@triton.jit
def recover_weights(scores: tl.tensor, row_max: tl.tensor, log2_denominator: tl.tensor, scoring: Scoring) -> tl.tensor:
    """Returns the forward pass's weights before dropout, from statistics that broadcast to the tile."""
    return tl.exp2((scores - row_max) * (score_unit(scoring) * LOG2_E) - log2_denominator)
