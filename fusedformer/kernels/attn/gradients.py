"""The gradients of one tile of queries, and of one tile of keys, that the backward kernels are made of.

With P the weights, dP = dO V^T and delta = rowsum(P * dP) = rowsum(O * dO):

    dS = P * (dP - delta)        dQ = dS K        dK = dS^T Q        dV = P^T dO
"""

import triton
import triton.language as tl

from fusedformer.kernels.attn.scores import Scoring, kept_weights, product, score, visible_keys
from fusedformer.kernels.attn.sequences import (
    Head,
    Span,
    Tensors,
    load_rows,
    load_statistic,
    rows_inside,
    store_rows,
    store_statistic,
    zero_rows,
)
from fusedformer.kernels.attn.softmax import recover_weights
from fusedformer.kernels.attn.sweeps import sweep_keys, sweep_queries
from fusedformer.kernels.dropout import drop


@triton.jit
def load_queries(t: Tensors, head: Head, first_row: tl.tensor, ROWS: tl.constexpr) -> tuple:
    """(q, grad_out, lse, lse_rest). A row past the end has an infinite `lse`, and so no weight."""
    inside = rows_inside(head.queries, first_row, ROWS)
    q = load_rows(t.q, head.queries, head.index, first_row, inside)
    grad_out = load_rows(t.grad_out, head.queries, head.index, first_row, inside)
    lse = load_statistic(t.lse, t, head, first_row, ROWS, float("inf"))
    return q, grad_out, lse, load_statistic(t.lse_rest, t, head, first_row, ROWS)


@triton.jit
def _publish_delta(t: Tensors, head: Head, first_row: tl.tensor, row_sums: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """Fold in the gradient of `lse`, which is P for each score, and store delta for the passes that follow."""
    delta = row_sums
    if t.grad_lse is not None:
        grad_lse = load_statistic(t.grad_lse, t, head, first_row, lse.shape[0])
        delta -= tl.where(lse == -float("inf"), 0.0, grad_lse)
    store_statistic(t.delta, t, head, first_row, delta)
    return delta


@triton.jit
def score_gradients(
    held: tl.tuple,
    t: Tensors,
    head: Head,
    first_key: tl.tensor,
    scoring: Scoring,
    KEYS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple:
    """For held queries and KEYS keys: (dS, the soft cap's derivative, k)."""
    queries, delta, rows = held
    q, grad_out, lse, lse_rest = queries
    cols = first_key + tl.arange(0, KEYS)
    visible = visible_keys(head.keys, first_key, scoring, KEYS, EDGE)
    k = load_rows(t.k, head.keys, head.index // t.group, first_key, visible)
    v = load_rows(t.v, head.keys, head.index // t.group, first_key, visible)
    products = product(q, tl.trans(k), scoring)
    scores, slope = score(products, rows[:, None], cols[None, :], visible[None, :], head, scoring, EDGE)
    weights = recover_weights(scores, lse[:, None], lse_rest[:, None], scoring)
    grad_weights = product(grad_out, tl.trans(v), scoring)
    if scoring.dropout is not None:
        grad_weights = drop(grad_weights, kept_weights(t, head, rows, first_key, scoring, KEYS), scoring.dropout)
    return weights * (grad_weights - delta[:, None]), slope, k


@triton.jit
def _add_to_grad_q(
    grad_q: tl.tensor,
    held: tl.tuple,
    t: Tensors,
    head: Head,
    first_key: tl.tensor,
    scoring: Scoring,
    KEYS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tensor:
    grad_scores, slope, k = score_gradients(held, t, head, first_key, scoring, KEYS, EDGE)
    return product(grad_scores * slope, k, scoring, grad_q)


@triton.jit
def query_tile_gradients(
    t: Tensors,
    head: Head,
    first_row: tl.tensor,
    scoring: Scoring,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SHORT: tl.constexpr,
) -> None:
    """Write `delta` and `grad_q` for ROWS queries."""
    queries = load_queries(t, head, first_row, ROWS)
    _, grad_out, lse, _ = queries
    out = load_rows(t.out, head.queries, head.index, first_row, rows_inside(head.queries, first_row, ROWS))
    delta = _publish_delta(t, head, first_row, tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1), lse)
    if t.grad_q is not None:
        held = queries, delta, first_row + tl.arange(0, ROWS)
        grad_q = sweep_keys(_add_to_grad_q, zero_rows(t.q, ROWS), held, t, head, first_row, scoring, ROWS, KEYS, SHORT)
        store_rows(t.grad_q, head.queries, head.index, first_row, grad_q * scoring.scale)


@triton.jit
def _add_to_grad_kv(
    state: tl.tuple,
    held: tl.tuple,
    t: Tensors,
    head: Head,
    first_row: tl.tensor,
    scoring: Scoring,
    ROWS: tl.constexpr,
    EDGE: tl.constexpr,
    ALL_KEYS: tl.constexpr = False,
) -> tuple:
    """Add ROWS queries' share to (grad_k, grad_v). If ALL_KEYS are held, also write those rows' `grad_q`.

    Tiles are [keys, queries], so that they feed the next product without being transposed.
    """
    grad_k, grad_v = state
    k, v, visible, first_key = held
    KEYS: tl.constexpr = k.shape[0]
    rows, cols = first_row + tl.arange(0, ROWS), first_key + tl.arange(0, KEYS)
    q, grad_out, lse, lse_rest = load_queries(t, head, first_row, ROWS)
    products = product(k, tl.trans(q), scoring)
    scores, slope = score(products, rows[None, :], cols[:, None], visible[:, None], head, scoring, EDGE)
    weights = recover_weights(scores, lse[None, :], lse_rest[None, :], scoring)
    grad_weights = product(v, tl.trans(grad_out), scoring)

    surviving = weights
    if scoring.dropout is not None:
        keep = tl.trans(kept_weights(t, head, rows, first_key, scoring, KEYS))
        surviving = tl.where(keep, weights, 0.0)
        grad_weights = drop(grad_weights, keep, scoring.dropout)
    if t.grad_v is not None:
        grad_v = product(surviving, grad_out, scoring, grad_v)

    if ALL_KEYS:
        # A rounded `lse` leaves the weights' sum off 1 (or it is 0, with no key), which `dP - delta` would magnify.
        row_sums = tl.sum(weights * grad_weights, 0) / tl.maximum(tl.sum(weights, 0), 0.5)
        delta = _publish_delta(t, head, first_row, row_sums, lse)
    else:
        delta = load_statistic(t.delta, t, head, first_row, ROWS)
    grad_products = (weights * (grad_weights - delta[None, :]) * slope).to(q.dtype)
    if t.grad_k is not None:
        grad_k = product(grad_products, q, scoring, grad_k)
    if ALL_KEYS and t.grad_q is not None:
        # Triton has miscompiled a transposed product on sm_90's 64-row instruction, which these tiles avoid.
        tl.static_assert(ROWS <= 32 and KEYS <= 32)
        grad_q = product(tl.trans(grad_products), k, scoring)
        store_rows(t.grad_q, head.queries, head.index, first_row, grad_q * scoring.scale)
    return grad_k, grad_v


@triton.jit
def key_tile_gradients(
    t: Tensors,
    queries: Span,
    keys: Span,
    kv_head: tl.tensor,
    first_key: tl.tensor,
    scoring: Scoring,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SHORT: tl.constexpr,
    ALL_KEYS: tl.constexpr = False,
) -> None:
    """Write `grad_k` and `grad_v` for KEYS keys, summed over the query heads that share them."""
    visible = visible_keys(keys, first_key, scoring, KEYS, True)
    k = load_rows(t.k, keys, kv_head, first_key, visible)
    v = load_rows(t.v, keys, kv_head, first_key, visible)
    held = k, v, visible, first_key
    state = zero_rows(t.k, KEYS), zero_rows(t.v, KEYS)

    if ALL_KEYS:
        for member in range(t.group):
            head = Head(queries, keys, kv_head * t.group + member)
            for first_row in range(0, queries.length, ROWS):
                state = _add_to_grad_kv(state, held, t, head, first_row, scoring, ROWS, True, True)
    elif (queries.length > 0) & (scoring.key_mask is None or tl.max(visible.to(tl.int32)) != 0):
        for member in range(t.group):
            head = Head(queries, keys, kv_head * t.group + member)
            state = sweep_queries(_add_to_grad_kv, state, held, t, head, first_key, scoring, ROWS, KEYS, SHORT)

    grad_k, grad_v = state
    if scoring.key_mask is not None:  # inner tiles ignored the mask, which spoils only the hidden keys' own rows
        grad_k, grad_v = tl.where(visible[:, None], grad_k, 0.0), tl.where(visible[:, None], grad_v, 0.0)
    if t.grad_k is not None:
        store_rows(t.grad_k, keys, kv_head, first_key, grad_k * scoring.scale)
    if t.grad_v is not None:
        if scoring.dropout is not None:
            grad_v *= scoring.dropout.scale
        store_rows(t.grad_v, keys, kv_head, first_key, grad_v)
