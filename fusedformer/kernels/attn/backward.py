"""Attention's backward kernels. Each element has one writer, so there are no atomics and results repeat."""

import triton
import triton.language as tl

from fusedformer.kernels.attn.forward import SIZES, find_query_tile
from fusedformer.kernels.attn.gradients import key_tile_gradients, query_tile_gradients
from fusedformer.kernels.attn.scores import Scoring
from fusedformer.kernels.attn.sequences import Head, Tensors, clear_rows, find_tile, is_short, span_of, unused_rows


@triton.jit(do_not_specialize=SIZES)
def attention_backward_queries(
    t: Tensors,
    scoring: Scoring,
    batch_size: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    short_limit: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program writes `delta` and `grad_q` for ROWS queries of a long sequence."""
    head, first_row, has_work = find_query_tile(t, batch_size, query_count, key_count, short_limit, ROWS)
    if has_work:
        query_tile_gradients(t, head, first_row, scoring, ROWS, KEYS, False)


@triton.jit(do_not_specialize=SIZES)
def attention_backward_keys(
    t: Tensors,
    scoring: Scoring,
    batch_size: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    short_limit: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program reads `delta`, and writes `grad_k` and `grad_v` for KEYS keys of a long sequence."""
    KV_HEADS: tl.constexpr = t.heads // t.group
    slot, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    index, first_key = find_tile(t, t.key_offsets, slot, batch_size, key_count, short_limit, KEYS)
    queries, keys = span_of(t.query_offsets, index, query_count), span_of(t.key_offsets, index, key_count)
    if (first_key < keys.length) & ~is_short(queries, keys, short_limit):
        key_tile_gradients(t, queries, keys, kv_head, first_key, scoring, ROWS, KEYS, False)


@triton.jit(do_not_specialize=SIZES)
def attention_short_backward(
    t: Tensors,
    scoring: Scoring,
    batch_size: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    short_limit: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program writes all three gradients for one key head of one short sequence.

    If one tile holds all its keys, every input is read once and `out` not at all.
    """
    KV_HEADS: tl.constexpr = t.heads // t.group
    index, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    queries, keys = span_of(t.query_offsets, index, query_count), span_of(t.key_offsets, index, key_count)
    if t.query_offsets is not None:
        unused_queries = unused_rows(t.query_offsets, batch_size, query_count)
        unused_keys = unused_rows(t.key_offsets, batch_size, key_count)
        for member in range(t.group):
            clear_rows(t.grad_q, unused_queries, kv_head * t.group + member, index, batch_size, ROWS)
        clear_rows(t.grad_k, unused_keys, kv_head, index, batch_size, KEYS)
        clear_rows(t.grad_v, unused_keys, kv_head, index, batch_size, KEYS)

    if is_short(queries, keys, short_limit):
        if keys.length <= KEYS:
            key_tile_gradients(t, queries, keys, kv_head, tl.cast(0, tl.int32), scoring, ROWS, KEYS, True, True)
        else:
            for member in range(t.group):
                head = Head(queries, keys, kv_head * t.group + member)
                for first_row in range(0, queries.length, ROWS):
                    query_tile_gradients(t, head, first_row, scoring, ROWS, KEYS, True)
            if t.grad_k is not None or t.grad_v is not None:
                tl.debug_barrier()  # other threads wrote the delta that this one reads
                for first_key in range(0, keys.length, KEYS):
                    key_tile_gradients(t, queries, keys, kv_head, first_key, scoring, ROWS, KEYS, True)
