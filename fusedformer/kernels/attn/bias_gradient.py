"""The gradient of a broadcast bias: dS is recomputed and summed in registers over the broadcast axes."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels import runtime
from fusedformer.kernels.attn.gradients import load_queries, score_gradients
from fusedformer.kernels.attn.scores import Scoring, diagonal, in_window, visible_keys
from fusedformer.kernels.attn.sequences import Head, Tensors, load_statistic, span_of
from fusedformer.kernels.launch import launch
from fusedformer.kernels.runtime import Tile

_SIZES = ["batch_size", "query_count", "key_count", "bias_batches", "bias_heads", "bias_rows", "bias_keys", "splits"]


@triton.jit
def _unravel(flat: tl.tensor, sizes: tl.tuple) -> tuple:
    """(what is left over, batch, head, row tile, key tile)"""
    batches, heads, row_tiles, key_tiles = sizes
    rest = flat // key_tiles // row_tiles
    return (
        rest // heads // batches,
        rest // heads % batches,
        rest % heads,
        flat // key_tiles % row_tiles,
        flat % key_tiles,
    )


@triton.jit(do_not_specialize=_SIZES)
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
        first_row, first_key = (own_row_tile + row_tile) * ROWS, (own_key_tile + key_tile) * KEYS
        rows, cols = first_row + tl.arange(0, ROWS), first_key + tl.arange(0, KEYS)
        # A key is in some row's window only if it is in that of the row nearest to it.
        nearest = tl.minimum(tl.maximum(cols - diagonal(head, scoring), first_row), first_row + ROWS - 1)
        seen = visible_keys(head.keys, first_key, scoring, KEYS, True) & in_window(nearest, cols, head, scoring)
        if tl.max(seen.to(tl.int32)) != 0:
            held = load_queries(t, head, first_row, ROWS), load_statistic(t.delta, t, head, first_row, ROWS), rows
            total += score_gradients(held, t, head, first_key, scoring, KEYS, True)[0]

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


def bias_gradient(grad_bias: Tensor, t: Tensors, scoring: Scoring, sizes: tuple[int, int, int], tile: Tile) -> None:
    """Fill the contiguous `grad_bias`, once `t.delta` is written. `sizes` is (B, Lq, Lk)."""

    def tile_count(batches: int, heads: int, rows: int, keys: int) -> int:
        return batches * heads * runtime.ceil_div(rows, tile.rows) * runtime.ceil_div(keys, tile.cols)

    owners = tile_count(*grad_bias.shape)
    steps = tile_count(sizes[0], t.heads.value, *sizes[1:]) // owners
    splits = max(min(4 * runtime.gpu_of(grad_bias).processors // owners, math.isqrt(steps)), 1)
    partials = runtime.empty((splits if splits > 1 else 0, *grad_bias.shape), grad_bias, torch.float32)
    launch(
        attention_backward_bias, splits * owners, tile, grad_bias,
        t, scoring, grad_bias, partials, *sizes, *grad_bias.shape, splits, tile.rows, tile.cols,
    )  # fmt: skip
    if splits > 1:
        grad_bias.copy_(partials.sum(0))
