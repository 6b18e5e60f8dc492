"""Attention's backward pass for long sequences, in two launches.

Each element has one writer, so there are no atomics and results repeat. The price is to compute dS twice.
"""

import triton
import triton.language as tl

from fusedformer.kernels.attn.forward import find_query_tile
from fusedformer.kernels.attn.gradients import key_tile_gradients, query_tile_gradients
from fusedformer.kernels.attn.schedule import UNSPECIALISED, clear_unused_gradients, find_tile, longer_side
from fusedformer.kernels.attn.scores import Scoring
from fusedformer.kernels.attn.sequences import Tensors


@triton.jit(do_not_specialize=UNSPECIALISED)
def attention_backward_queries(
    t: Tensors,
    scoring: Scoring,
    batch_size: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    done_up_to: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program writes `delta` and `grad_q` for ROWS queries."""
    sizes = batch_size, query_count, key_count
    head, first_row, has_work = find_query_tile(t, sizes, done_up_to, ROWS)
    if has_work:
        query_tile_gradients(t, head, first_row, scoring, ROWS, KEYS, False)
    clear_unused_gradients(t, sizes, done_up_to)


@triton.jit(do_not_specialize=UNSPECIALISED)
def attention_backward_keys(
    t: Tensors,
    scoring: Scoring,
    batch_size: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    done_up_to: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program reads `delta`, and writes `grad_k` and `grad_v` for KEYS keys."""
    KV_HEADS: tl.constexpr = t.heads // t.group
    sequence, first_key = find_tile(t, (batch_size, query_count, key_count), tl.program_id(0) // KV_HEADS, KEYS, True)
    if (first_key < sequence.keys.length) & (longer_side(sequence) > done_up_to):
        key_tile_gradients(t, sequence, tl.program_id(0) % KV_HEADS, first_key, scoring, ROWS, KEYS, False)
