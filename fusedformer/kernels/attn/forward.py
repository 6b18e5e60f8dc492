"""Attention's forward pass, as in FlashAttention-2 (Dao, 2023): keys stream past a tile of queries."""

import triton
import triton.language as tl

from fusedformer.kernels.attn.schedule import UNSPECIALISED, clear_unused_outputs, find_tile, longer_side
from fusedformer.kernels.attn.scores import Scoring, kept_weights, load_keys, score_tile
from fusedformer.kernels.attn.sequences import (
    Head,
    Tensors,
    load_rows,
    rows_inside,
    store_per_query,
    store_rows,
    store_statistics,
)
from fusedformer.kernels.attn.softmax import Softmax, add_tile, finish_softmax, start_softmax, statistics_of
from fusedformer.kernels.attn.sweeps import sweep_keys


@triton.jit
def _attend_to_keys(
    state: Softmax,
    resident: tl.tuple,
    t: Tensors,
    head: Head,
    first_key: tl.tensor,
    scoring: Scoring,
    KEYS: tl.constexpr,
    EDGE: tl.constexpr,
) -> Softmax:
    q, rows = resident
    keys = load_keys(t, head.keys, head.index // t.group, first_key, scoring, KEYS, EDGE)
    scores, _ = score_tile(q, rows, keys, head, scoring, EDGE)
    keep = None
    if scoring.dropout is not None:
        keep = kept_weights(t, head, rows, first_key, scoring, KEYS)
    return add_tile(state, scores, keys.v, keep, scoring)


@triton.jit
def attend_rows(
    t: Tensors,
    head: Head,
    first_row: tl.tensor,
    scoring: Scoring,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    FEW_TILES: tl.constexpr = False,
    ONE_TILE: tl.constexpr = False,
) -> None:
    """Write the output and the statistics of ROWS queries."""
    inside = rows_inside(head.queries, first_row, ROWS)
    resident = load_rows(t.q, head.queries, head.index, first_row, inside), first_row + tl.arange(0, ROWS)
    state = start_softmax(t.v, head.index, scoring, ROWS)
    if ONE_TILE:
        state = _attend_to_keys(state, resident, t, head, tl.cast(0, tl.int32), scoring, KEYS, True)
    else:
        state = sweep_keys(_attend_to_keys, state, resident, t, head, first_row, scoring, ROWS, KEYS, FEW_TILES)
    out, lse = finish_softmax(state, scoring)
    store_rows(t.out, head.queries, head.index, first_row, out)
    store_statistics(t, head, first_row, statistics_of(state))
    store_per_query(t.lse, t, head, first_row, lse)


@triton.jit
def find_query_tile(t: Tensors, sizes: tl.tuple, done_up_to: tl.tensor, ROWS: tl.constexpr) -> tuple:
    """Returns this program's head and first query, and whether it has any. Late, heavy causal tiles start first."""
    sequence, first_row = find_tile(t, sizes, (tl.num_programs(0) - 1 - tl.program_id(0)) // t.heads, ROWS, False)
    has_work = (first_row < sequence.queries.length) & (longer_side(sequence) > done_up_to)
    return Head(sequence.queries, sequence.keys, tl.program_id(0) % t.heads), first_row, has_work


@triton.jit(do_not_specialize=UNSPECIALISED)
def attention_forward(
    t: Tensors,
    scoring: Scoring,
    batch_size: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    done_up_to: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program streams a head's `k` and `v` past ROWS queries of a long sequence."""
    sizes = batch_size, query_count, key_count
    clear_unused_outputs(t, sizes, done_up_to)  # first, or what it needs would hold registers through the loops
    head, first_row, has_work = find_query_tile(t, sizes, done_up_to, ROWS)
    if has_work:
        attend_rows(t, head, first_row, scoring, ROWS, KEYS)
