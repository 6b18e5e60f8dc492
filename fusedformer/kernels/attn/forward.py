"""Attention's forward pass: one kernel for short sequences and one for long, around the same tile loop."""

import triton
import triton.language as tl

from fusedformer.kernels.attn.scores import Scoring, kept_weights, product, score, visible_keys
from fusedformer.kernels.attn.sequences import (
    Head,
    Tensors,
    assert_valid,
    clear_rows,
    find_tile,
    is_short,
    load_rows,
    rows_inside,
    span_of,
    store_rows,
    store_statistic,
    unused_rows,
)
from fusedformer.kernels.attn.softmax import Softmax, add_tile, finish_softmax, start_softmax
from fusedformer.kernels.attn.sweeps import sweep_keys

SIZES = ["batch_size", "query_count", "key_count", "short_limit"]


@triton.jit
def _attend_to_keys(
    state: Softmax,
    held: tl.tuple,
    t: Tensors,
    head: Head,
    first_key: tl.tensor,
    scoring: Scoring,
    KEYS: tl.constexpr,
    EDGE: tl.constexpr,
) -> Softmax:
    q, rows = held
    cols = first_key + tl.arange(0, KEYS)
    visible = visible_keys(head.keys, first_key, scoring, KEYS, EDGE)
    k = load_rows(t.k, head.keys, head.index // t.group, first_key, visible)
    v = load_rows(t.v, head.keys, head.index // t.group, first_key, visible)
    scores, _ = score(
        product(q, tl.trans(k), scoring), rows[:, None], cols[None, :], visible[None, :], head, scoring, EDGE
    )
    keep = None
    if scoring.dropout is not None:
        keep = kept_weights(t, head, rows, first_key, scoring, KEYS)
    return add_tile(state, scores, v, keep, scoring)


@triton.jit
def _attend(
    t: Tensors,
    head: Head,
    first_row: tl.tensor,
    scoring: Scoring,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SHORT: tl.constexpr,
) -> None:
    """Write `out` and `lse` for ROWS queries."""
    inside = rows_inside(head.queries, first_row, ROWS)
    held = load_rows(t.q, head.queries, head.index, first_row, inside), first_row + tl.arange(0, ROWS)
    state = sweep_keys(_attend_to_keys, start_softmax(t.v, ROWS), held, t, head, first_row, scoring, ROWS, KEYS, SHORT)
    out, lse, lse_rest = finish_softmax(state, scoring)
    store_rows(t.out, head.queries, head.index, first_row, out)
    store_statistic(t.lse, t, head, first_row, lse)
    store_statistic(t.lse_rest, t, head, first_row, lse_rest)


@triton.jit
def find_query_tile(
    t: Tensors,
    batch_size: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    short_limit: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple:
    """This program's head and first query, and whether it has any. Late, heavy causal tiles start first."""
    slot = (tl.num_programs(0) - 1 - tl.program_id(0)) // t.heads
    index, first_row = find_tile(t, t.query_offsets, slot, batch_size, query_count, short_limit, ROWS)
    queries, keys = span_of(t.query_offsets, index, query_count), span_of(t.key_offsets, index, key_count)
    has_work = (first_row < queries.length) & ~is_short(queries, keys, short_limit)
    return Head(queries, keys, tl.program_id(0) % t.heads), first_row, has_work


@triton.jit(do_not_specialize=SIZES)
def attention_forward(
    t: Tensors,
    scoring: Scoring,
    batch_size: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    short_limit: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program streams a head's `k` and `v` past ROWS queries of a long sequence."""
    head, first_row, has_work = find_query_tile(t, batch_size, query_count, key_count, short_limit, ROWS)
    if has_work:
        _attend(t, head, first_row, scoring, ROWS, KEYS, False)


@triton.jit(do_not_specialize=SIZES)
def attention_short_forward(
    t: Tensors,
    scoring: Scoring,
    batch_size: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    short_limit: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program does one head of one short sequence, in small tiles.

    For a packed batch it also checks that sequence's offsets, and fills a share of the unused rows.
    """
    index, head = tl.program_id(0) // t.heads, tl.program_id(0) % t.heads
    queries, keys = span_of(t.query_offsets, index, query_count), span_of(t.key_offsets, index, key_count)
    if t.query_offsets is not None:
        unused = unused_rows(t.query_offsets, batch_size, query_count)
        assert_valid(queries)
        assert_valid(keys)
        clear_rows(t.out, unused, head, index, batch_size, ROWS)
        for first in range(index * ROWS, unused.length, batch_size * ROWS):
            store_statistic(t.lse, t, Head(unused, keys, head), first, tl.full((ROWS,), -float("inf"), tl.float32))
    if is_short(queries, keys, short_limit):
        if queries.length <= ROWS:
            _attend(t, Head(queries, keys, head), tl.cast(0, tl.int32), scoring, ROWS, KEYS, True)
        else:  # taller tiles read the keys half as often
            for first_row in range(0, queries.length, 2 * ROWS):
                _attend(t, Head(queries, keys, head), first_row, scoring, 2 * ROWS, KEYS, True)
