"""The gradients of what is added to the scores: a broadcast bias, a position bias, and sinks.

These kernels run last. They recompute dS from `delta`, and sum it in a fixed order.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.attn.gradients import load_queries, score_gradients
from fusedformer.kernels.attn.interface import Gradients
from fusedformer.kernels.attn.schedule import UNSPECIALISED, find_tile, tile_slots
from fusedformer.kernels.attn.scores import Scoring, diagonal, in_window, visible_keys
from fusedformer.kernels.attn.sequences import Head, Tensors, load_per_query, span_of
from fusedformer.kernels.attn.softmax import recover_weights, sink_score
from fusedformer.kernels.attn.sweeps import sweep_keys
from fusedformer.kernels.column_sums import sum_columns
from fusedformer.kernels.launching import runtime
from fusedformer.kernels.launching.launch import launch
from fusedformer.kernels.launching.runtime import Tile

_UNSPECIALISED = [
    "batch_size",
    "query_count",
    "key_count",
    "bias_batches",
    "bias_heads",
    "bias_rows",
    "bias_keys",
    "splits",
]


@triton.jit
def _unravel(flat: tl.tensor, sizes: tl.tuple) -> tuple:
    """Returns (what is left over, batch, head, row tile, key tile)"""
    batches, heads, row_tiles, key_tiles = sizes
    rest = flat // key_tiles // row_tiles
    return (
        rest // heads // batches,
        rest // heads % batches,
        rest % heads,
        flat // key_tiles % row_tiles,
        flat % key_tiles,
    )


@triton.jit(do_not_specialize=_UNSPECIALISED)
def attention_backward_bias(
    t: Tensors,
    scoring: Scoring,
    grad_bias: tl.tensor,
    partials: tl.tensor,
    batch_size: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    bias_batches: tl.tensor,
    bias_heads: tl.tensor,
    bias_rows: tl.tensor,
    bias_keys: tl.tensor,
    splits: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program owns a tile of `grad_bias`, and sums one of `splits` parts of the score tiles that share it.

    With more than one part it writes to its own slice of `partials`.
    """
    owned = bias_batches, bias_heads, tl.cdiv(bias_rows, ROWS), tl.cdiv(bias_keys, KEYS)
    split, own_batch, own_head, own_row_tile, own_key_tile = _unravel(tl.program_id(0), owned)
    summed = (
        batch_size // bias_batches,
        t.heads // bias_heads,
        tl.cdiv(query_count, ROWS) // owned[2],
        tl.cdiv(key_count, KEYS) // owned[3],
    )

    total = tl.zeros((ROWS, KEYS), tl.float32)
    for step in range(split, summed[0] * summed[1] * summed[2] * summed[3], splits):
        # Each axis is either owned or summed over, so one term of each sum below is 0.
        _, batch, head_index, row_tile, key_tile = _unravel(step, summed)
        index = own_batch + batch
        head = Head(span_of(None, index, query_count), span_of(None, index, key_count), own_head + head_index)
        first_row = (own_row_tile + row_tile) * ROWS
        first_key = (own_key_tile + key_tile) * KEYS
        cols = first_key + tl.arange(0, KEYS)
        # A key is in some row's window only if it is in that of the row nearest to it.
        nearest = tl.minimum(tl.maximum(cols - diagonal(head, scoring), first_row), first_row + ROWS - 1)
        seen = visible_keys(head.keys, first_key, scoring, KEYS, True) & in_window(nearest, cols, head, scoring)
        if tl.max(seen.to(tl.int32)) != 0:
            resident = load_queries(t, head, first_row, ROWS), load_per_query(t.delta, t, head, first_row, ROWS)
            total += score_gradients(resident, t, head, first_key, scoring, KEYS, True)[0]

    if bias_rows == 1:
        total = tl.broadcast_to(tl.sum(total, 0)[None, :], (ROWS, KEYS))
    if bias_keys == 1:
        total = tl.broadcast_to(tl.sum(total, 1)[:, None], (ROWS, KEYS))
    own_rows = own_row_tile * ROWS + tl.arange(0, ROWS)[:, None]
    own_cols = own_key_tile * KEYS + tl.arange(0, KEYS)[None, :]
    plane = (split.to(tl.int64) * bias_batches + own_batch) * bias_heads + own_head
    elements = (plane * bias_rows + own_rows) * bias_keys + own_cols
    inside = (own_rows < bias_rows) & (own_cols < bias_keys)
    if splits == 1:
        tl.store(grad_bias + elements, total, inside)
    else:
        tl.store(partials + elements, total, inside)


@triton.jit(do_not_specialize=["splits", "size"])
def attention_sum_splits(
    partials: tl.tensor, total: tl.tensor, splits: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One program sums BLOCK columns of the [splits, size] partials. `column_sums` would compile for each size."""
    cols = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    running = tl.zeros((BLOCK,), tl.float32)
    for split in range(splits):
        running += tl.load(partials + tl.cast(split, tl.int64) * size + cols, cols < size, other=0.0)
    tl.store(total + cols, running, cols < size)


def bias_gradient(grad_bias: Tensor, t: Tensors, scoring: Scoring, sizes: tuple[int, int, int], tile: Tile) -> None:
    """Fill the contiguous `grad_bias`, once `t.delta` is written. `sizes` is (B, Lq, Lk)."""

    def tile_count(batches: int, heads: int, rows: int, keys: int) -> int:
        return batches * heads * runtime.ceil_div(rows, tile.rows) * runtime.ceil_div(keys, tile.cols)

    owners = tile_count(*grad_bias.shape)
    if owners == 0:
        return
    steps = tile_count(sizes[0], t.heads.value, *sizes[1:]) // owners
    splits = max(min(4 * runtime.gpu_of(grad_bias).sm_count // owners, math.isqrt(steps)), 1)
    partials = runtime.empty((splits if splits > 1 else 0, *grad_bias.shape), grad_bias, torch.float32)
    launch(
        attention_backward_bias,
        splits * owners,
        tile,
        grad_bias,
        t,
        scoring,
        grad_bias,
        partials,
        *sizes,
        *grad_bias.shape,
        splits,
        tile.rows,
        tile.cols,
    )
    if splits > 1:
        size = grad_bias.numel()
        row = Tile(1, 512, warps=4)
        programs = runtime.ceil_div(size, row.cols)
        launch(attention_sum_splits, programs, row, grad_bias, partials, grad_bias, splits, size, row.cols)


@triton.jit
def _add_to_position_bias(
    bins: tl.tensor,
    resident: tl.tuple,
    t: Tensors,
    head: Head,
    first_key: tl.tensor,
    scoring: Scoring,
    KEYS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tensor:
    """Add each diagonal of a dS tile to the bin of its relative position."""
    grad_scores = score_gradients(resident, t, head, first_key, scoring, KEYS, EDGE)[0]
    tl.static_assert(grad_scores.shape[0] <= KEYS)
    RADIUS: tl.constexpr = scoring.position_bias.width // 2  # type: ignore[union-attr]
    cols = tl.arange(0, KEYS)
    bin_numbers = tl.arange(0, bins.shape[0])
    # Rotate row i left by i. Column c then holds diagonal c, and, where the rotation wrapped, diagonal c - KEYS.
    sources = tl.arange(0, grad_scores.shape[0])[:, None] + cols[None, :]
    rotated = tl.gather(grad_scores, sources % KEYS, 1)
    for wraps in tl.static_range(2):
        sums = tl.sum(tl.where(sources // KEYS == wraps, rotated, 0.0), 0)
        first_bin = first_key - wraps * KEYS - resident[0].first - diagonal(head, scoring) + RADIUS
        col = bin_numbers - first_bin
        bins += tl.where((col >= 0) & (col < KEYS), tl.gather(sums, col & (KEYS - 1), 0), 0.0)
        bins += tl.where(bin_numbers == 0, tl.sum(tl.where(first_bin + cols < 0, sums, 0.0)), 0.0)
        bins += tl.where(bin_numbers == 2 * RADIUS, tl.sum(tl.where(first_bin + cols > 2 * RADIUS, sums, 0.0)), 0.0)
    return bins


@triton.jit(do_not_specialize=UNSPECIALISED)
def attention_backward_per_head(
    t: Tensors,
    scoring: Scoring,
    batch_size: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    position_parts: tl.tensor,
    sink_parts: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program writes what ROWS queries of one head add to the gradients of its position bias and its sink."""
    program = tl.program_id(0)
    sequence, first_row = find_tile(t, (batch_size, query_count, key_count), program // t.heads, ROWS, False)
    head = Head(sequence.queries, sequence.keys, program % t.heads)
    queries = load_queries(t, head, first_row, ROWS)
    delta = load_per_query(t.delta, t, head, first_row, ROWS)
    if sink_parts is not None:  # a sink has no value, so its dP is 0
        weights = recover_weights(sink_score(head.index, scoring), queries.row_max, queries.log2_denominator, scoring)
        tl.store(sink_parts + program, -tl.sum(weights * delta))
    if position_parts is not None:
        WIDTH: tl.constexpr = scoring.position_bias.width  # type: ignore[union-attr]
        BLOCK: tl.constexpr = scoring.position_bias.block  # type: ignore[union-attr]
        bins = tl.zeros((BLOCK,), tl.float32)
        resident = (queries, delta)
        if first_row < head.queries.length:
            bins = sweep_keys(_add_to_position_bias, bins, resident, t, head, first_row, scoring, ROWS, KEYS, True)
        bin_numbers = tl.arange(0, BLOCK)
        tl.store(position_parts + program.to(tl.int64) * WIDTH + bin_numbers, bins, bin_numbers < WIDTH)


def per_head_gradients(
    gradients: Gradients, t: Tensors, scoring: Scoring, sizes: tuple[int, int, int], tile: Tile
) -> None:
    """Fill the gradients of the position bias and the sinks, where wanted, once `t.delta` is written."""
    slots = tile_slots(sizes[0], sizes[1], tile.rows, packed=t.query_offsets is not None)
    totals = gradients.position_bias, gradients.sinks
    parts = [None if total is None else runtime.empty((slots, total.numel()), total, torch.float32) for total in totals]
    launch(
        attention_backward_per_head,
        slots * t.heads.value,
        tile,
        t.statistics,
        t,
        scoring,
        *sizes,
        *parts,
        tile.rows,
        tile.cols,
    )
    sum_columns([total for total in totals if total is not None], [part for part in parts if part is not None])
