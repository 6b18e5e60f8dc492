"""Attention on sequences that fit one tile: no loop, every input read once, and all three gradients from one launch.

A launch does one length bucket: the sequences longer than `done_up_to` and at most TILE long. In a packed batch with a
few longer ones, `long_programs` more programs do those tile by tile. They start first, so they overlap the short ones.
"""

import triton
import triton.language as tl

from fusedformer.kernels.attn.forward import attend_rows
from fusedformer.kernels.attn.gradients import (
    delta_from,
    key_tile_gradients,
    load_queries,
    query_tile_gradients,
    store_key_gradients,
    weight_gradients,
)
from fusedformer.kernels.attn.schedule import (
    UNSPECIALISED,
    clear_unused_gradients,
    clear_unused_outputs,
    longer_side,
    sequence_at,
    share_long_tiles,
)
from fusedformer.kernels.attn.scores import Scoring, dot, load_keys
from fusedformer.kernels.attn.sequences import Head, Sequence, Tensors, require, store_per_query, store_rows, zero_rows


@triton.jit
def _long_tile_forward(
    t: Tensors,
    sequence: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    scoring: Scoring,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    if first < sequence.queries.length:
        attend_rows(t, Head(sequence.queries, sequence.keys, head), first, scoring, TILE, STEP, FEW_TILES=True)


@triton.jit(do_not_specialize=UNSPECIALISED)
def attention_short_forward(
    t: Tensors,
    scoring: Scoring,
    batch_size: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    done_up_to: tl.tensor,
    long_programs: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    MUST_FIT: tl.constexpr,
) -> None:
    """One program does one head of one sequence. MUST_FIT says that nobody else will do a longer one."""
    sizes = batch_size, query_count, key_count
    program = tl.program_id(0) if long_programs is None else tl.program_id(0) - long_programs
    if long_programs is not None and program < 0:
        share_long_tiles(_long_tile_forward, t, scoring, sizes, long_programs, t.heads, TILE, STEP)
    else:
        sequence = sequence_at(t, sizes, program // t.heads)
        if MUST_FIT:
            require(longer_side(sequence) <= TILE, "varlen_attention: max_seqlen is less than the longest sequence")
        if (done_up_to < longer_side(sequence)) & (longer_side(sequence) <= TILE):
            head = Head(sequence.queries, sequence.keys, program % t.heads)
            attend_rows(t, head, tl.cast(0, tl.int32), scoring, TILE, TILE, ONE_TILE=True)
    clear_unused_outputs(t, sizes, done_up_to)


@triton.jit
def _all_gradients(t: Tensors, sequence: Sequence, kv_head: tl.tensor, scoring: Scoring, TILE: tl.constexpr) -> None:
    """With all keys at hand, delta is rowsum(P * dP), and the output is not read.

    dK and dV are summed transposed, as Q^T dS and dO^T P, so that only loaded tiles enter a matmul transposed.
    """
    first = tl.cast(0, tl.int32)
    keys = load_keys(t, sequence.keys, kv_head, first, scoring, TILE, True)
    grad_k = tl.trans(zero_rows(t.k, TILE))
    grad_v = tl.trans(zero_rows(t.v, TILE))
    for member in tl.range(t.group, num_stages=1):
        head = Head(sequence.queries, sequence.keys, kv_head * t.group + member)
        queries = load_queries(t, head, first, TILE)
        weights, kept, grad_weights, slope = weight_gradients(queries, keys, t, head, scoring, True)
        delta = delta_from(tl.sum(weights * grad_weights, 1), queries, t, head)
        store_per_query(t.delta, t, head, first, delta)
        grad_qk = (weights * (grad_weights - delta[:, None]) * slope).to(keys.k.dtype)
        kept = kept.to(keys.k.dtype)
        if t.grad_q is not None:
            store_rows(t.grad_q, head.queries, head.index, first, dot(grad_qk, keys.k, scoring) * scoring.scale)
        if t.grad_k is not None:
            grad_k = dot(tl.trans(queries.q), grad_qk, scoring, grad_k)
        if t.grad_v is not None:
            grad_v = dot(tl.trans(queries.grad_out), kept, scoring, grad_v)
    store_key_gradients(tl.trans(grad_k), tl.trans(grad_v), t, sequence.keys, kv_head, keys, scoring)


@triton.jit
def _long_tile_backward(
    t: Tensors,
    sequence: Sequence,
    job: tl.tensor,
    first: tl.tensor,
    scoring: Scoring,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A tile has a job for each query head's dQ, then one for each key head's dK and dV."""
    if job < t.heads:
        if first < sequence.queries.length:
            query_tile_gradients(t, Head(sequence.queries, sequence.keys, job), first, scoring, TILE, STEP, True)
    elif first < sequence.keys.length:
        key_tile_gradients(t, sequence, job - t.heads, first, scoring, STEP, TILE, True)


@triton.jit(do_not_specialize=UNSPECIALISED)
def attention_short_backward(
    t: Tensors,
    scoring: Scoring,
    batch_size: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    done_up_to: tl.tensor,
    long_programs: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program writes all three gradients for one key head of one sequence."""
    KV_HEADS: tl.constexpr = t.heads // t.group
    sizes = batch_size, query_count, key_count
    program = tl.program_id(0) if long_programs is None else tl.program_id(0) - long_programs
    if long_programs is not None and program < 0:
        share_long_tiles(_long_tile_backward, t, scoring, sizes, long_programs, t.heads + KV_HEADS, TILE, STEP)
    else:
        sequence = sequence_at(t, sizes, program // KV_HEADS)
        if (done_up_to < longer_side(sequence)) & (longer_side(sequence) <= TILE):
            _all_gradients(t, sequence, program % KV_HEADS, scoring, TILE)
    clear_unused_gradients(t, sizes, done_up_to)
