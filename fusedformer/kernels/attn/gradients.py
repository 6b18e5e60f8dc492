"""The gradients of one tile of queries, and of one tile of keys, that the backward kernels are made of.

With P the weights, dP = dO V^T and delta = rowsum(P * dP) = rowsum(O * dO):

    dS = P * (dP - delta)        dQ = dS K        dK = dS^T Q        dV = P^T dO
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.attn.scores import Keys, Scoring, dot, kept_weights, load_keys, score, score_tile
from fusedformer.kernels.attn.sequences import (
    Head,
    Sequence,
    Span,
    Tensors,
    load_per_query,
    load_rows,
    load_statistics,
    rows_inside,
    store_per_query,
    store_rows,
    zero_rows,
)
from fusedformer.kernels.attn.softmax import recover_weights
from fusedformer.kernels.attn.sweeps import sweep_keys, sweep_queries
from fusedformer.kernels.dropout import drop


class Queries(NamedTuple):
    """What the backward pass reads for a tile of queries."""

    q: tl.tensor
    grad_out: tl.tensor
    row_max: tl.tensor
    log2_denominator: tl.tensor
    first: tl.tensor  # its place in the sequence


@triton.jit
def load_queries(t: Tensors, head: Head, first_row: tl.tensor, ROWS: tl.constexpr) -> Queries:
    inside = rows_inside(head.queries, first_row, ROWS)
    q = load_rows(t.q, head.queries, head.index, first_row, inside)
    grad_out = load_rows(t.grad_out, head.queries, head.index, first_row, inside)
    row_max, log2_denominator = load_statistics(t, head, first_row, ROWS)
    return Queries(q, grad_out, row_max, log2_denominator, first_row)


@triton.jit
def delta_from(row_sums: tl.tensor, queries: Queries, t: Tensors, head: Head) -> tl.tensor:
    """Returns the row sums less the gradient of the logsumexp, whose derivative by each score is P."""
    delta = row_sums
    if t.grad_lse is not None:
        grad_lse = load_per_query(t.grad_lse, t, head, queries.first, row_sums.shape[0])
        delta -= tl.where(queries.log2_denominator == float("inf"), 0.0, grad_lse)
    return delta


@triton.jit
def _delta_from_output(queries: Queries, t: Tensors, head: Head) -> tl.tensor:
    inside = rows_inside(head.queries, queries.first, queries.q.shape[0])
    out = load_rows(t.out, head.queries, head.index, queries.first, inside)
    return delta_from(tl.sum(out.to(tl.float32) * queries.grad_out.to(tl.float32), 1), queries, t, head)


@triton.jit
def weight_gradients(
    queries: Queries, keys: Keys, t: Tensors, head: Head, scoring: Scoring, EDGE: tl.constexpr
) -> tuple:
    """Returns [queries, keys] tiles: (P, P where dropout kept it, dP, the soft cap's derivative)."""
    rows = queries.first + tl.arange(0, queries.q.shape[0])
    scores, slope = score_tile(queries.q, rows, keys, head, scoring, EDGE)
    weights = recover_weights(scores, queries.row_max[:, None], queries.log2_denominator[:, None], scoring)
    grad_weights = dot(queries.grad_out, tl.trans(keys.v), scoring)
    kept = weights
    if scoring.dropout is not None:
        keep = kept_weights(t, head, rows, keys.first, scoring, keys.k.shape[0])
        kept = tl.where(keep, weights, 0.0)
        grad_weights = drop(grad_weights, keep, scoring.dropout)
    return weights, kept, grad_weights, slope


@triton.jit
def score_gradients(
    resident: tl.tuple,
    t: Tensors,
    head: Head,
    first_key: tl.tensor,
    scoring: Scoring,
    KEYS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple:
    """Returns (dS, the soft cap's derivative, k), for the resident (queries, delta) and KEYS keys."""
    queries, delta = resident
    keys = load_keys(t, head.keys, head.index // t.group, first_key, scoring, KEYS, EDGE)
    weights, _, grad_weights, slope = weight_gradients(queries, keys, t, head, scoring, EDGE)
    return weights * (grad_weights - delta[:, None]), slope, keys.k


@triton.jit
def _add_to_grad_q(
    grad_q: tl.tensor,
    resident: tl.tuple,
    t: Tensors,
    head: Head,
    first_key: tl.tensor,
    scoring: Scoring,
    KEYS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tensor:
    grad_scores, slope, k = score_gradients(resident, t, head, first_key, scoring, KEYS, EDGE)
    return dot(grad_scores * slope, k, scoring, grad_q)


@triton.jit
def query_tile_gradients(
    t: Tensors,
    head: Head,
    first_row: tl.tensor,
    scoring: Scoring,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    FEW_TILES: tl.constexpr,
) -> None:
    """Write `delta` and `grad_q` for ROWS queries."""
    queries = load_queries(t, head, first_row, ROWS)
    delta = _delta_from_output(queries, t, head)
    store_per_query(t.delta, t, head, first_row, delta)
    if t.grad_q is not None:
        grad_q = zero_rows(t.q, ROWS)
        resident = (queries, delta)
        grad_q = sweep_keys(_add_to_grad_q, grad_q, resident, t, head, first_row, scoring, ROWS, KEYS, FEW_TILES)
        store_rows(t.grad_q, head.queries, head.index, first_row, grad_q * scoring.scale)


@triton.jit
def _add_to_grad_kv(
    state: tl.tuple,
    keys: Keys,
    t: Tensors,
    head: Head,
    first_row: tl.tensor,
    scoring: Scoring,
    ROWS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple:
    """Add ROWS queries' share to (grad_k, grad_v).

    Tiles are [keys, queries] here, so that they feed the next matmul without being transposed. A hidden key spoils
    only its own rows of the sums, which `store_key_gradients` clears.
    """
    grad_k, grad_v = state
    KEYS: tl.constexpr = keys.k.shape[0]
    queries = load_queries(t, head, first_row, ROWS)
    if t.delta is None:  # no earlier launch has written it
        delta = _delta_from_output(queries, t, head)
    else:
        delta = load_per_query(t.delta, t, head, first_row, ROWS)
    rows = first_row + tl.arange(0, ROWS)
    cols = keys.first + tl.arange(0, KEYS)
    qk = dot(keys.k, tl.trans(queries.q), scoring)
    scores, slope = score(qk, rows[None, :], cols[:, None], True, head, scoring, EDGE)
    weights = recover_weights(scores, queries.row_max[None, :], queries.log2_denominator[None, :], scoring)
    grad_weights = dot(keys.v, tl.trans(queries.grad_out), scoring)

    kept = weights
    if scoring.dropout is not None:
        keep = tl.trans(kept_weights(t, head, rows, keys.first, scoring, KEYS))
        kept = tl.where(keep, weights, 0.0)
        grad_weights = drop(grad_weights, keep, scoring.dropout)
    if t.grad_v is not None:
        grad_v = dot(kept, queries.grad_out, scoring, grad_v)
    if t.grad_k is not None:
        grad_k = dot(weights * (grad_weights - delta[None, :]) * slope, queries.q, scoring, grad_k)
    return grad_k, grad_v


@triton.jit
def store_key_gradients(
    grad_k: tl.tensor, grad_v: tl.tensor, t: Tensors, span: Span, kv_head: tl.tensor, keys: Keys, scoring: Scoring
) -> None:
    """Apply the key mask and the factors, which the sums left out."""
    if scoring.key_mask is not None:
        grad_k = tl.where(keys.visible[:, None], grad_k, 0.0)
        grad_v = tl.where(keys.visible[:, None], grad_v, 0.0)
    if t.grad_k is not None:
        store_rows(t.grad_k, span, kv_head, keys.first, grad_k * scoring.scale)
    if t.grad_v is not None:
        if scoring.dropout is not None:
            grad_v *= scoring.dropout.scale
        store_rows(t.grad_v, span, kv_head, keys.first, grad_v)


@triton.jit
def key_tile_gradients(
    t: Tensors,
    sequence: Sequence,
    kv_head: tl.tensor,
    first_key: tl.tensor,
    scoring: Scoring,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    FEW_TILES: tl.constexpr,
) -> None:
    """Write `grad_k` and `grad_v` for KEYS keys, summed over the query heads that share them."""
    keys = load_keys(t, sequence.keys, kv_head, first_key, scoring, KEYS, True)
    state = zero_rows(t.k, KEYS), zero_rows(t.v, KEYS)
    if (sequence.queries.length > 0) & (scoring.key_mask is None or tl.max(keys.visible.to(tl.int32)) != 0):
        head = Head(sequence.queries, sequence.keys, kv_head * t.group)
        state = sweep_queries(_add_to_grad_kv, state, keys, t, head, first_key, scoring, ROWS, KEYS, FEW_TILES)
    store_key_gradients(state[0], state[1], t, sequence.keys, kv_head, keys, scoring)
