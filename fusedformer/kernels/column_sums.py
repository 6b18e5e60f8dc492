"""The column sums of several matrices in one launch, in a fixed order.

This is how a bias or a norm's weight gets its gradient: from the partial sums that a backward kernel's programs
left, one row each, or straight from the gradient of a projection's output.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.addressing import Strided, load_tile, strided
from fusedformer.kernels.launching import runtime, tiles
from fusedformer.kernels.launching.launch import launch

_MOST_ROWS_IN_SERIES = 8192


@triton.jit
def _sum_tile(
    matrix: Strided,
    total: tl.tensor,
    row_count: tl.tensor,
    cols: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    running = tl.zeros((ROWS, cols.shape[0]), tl.float32)
    for first_row in range(split.to(tl.int64) * ROWS, row_count, splits * ROWS):
        rows = first_row + tl.arange(0, ROWS)[:, None]
        running += load_tile(matrix, rows, cols[None, :], (rows < row_count) & (cols < matrix.width)[None, :])
    tl.store(total + split * matrix.width + cols, tl.sum(running, 0), cols < matrix.width)


@triton.jit(do_not_specialize=["splits"])
def column_sums(
    matrices: tl.tuple,
    totals: tl.tuple,
    row_counts_times_16: tl.tuple,
    splits: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """One program sums COLS columns of one matrix, over every `splits`-th block of rows, into a row of its total."""
    split = tl.program_id(0) % splits
    tile = tl.program_id(0) // splits
    for index in tl.static_range(len(matrices)):
        tile_count = (matrices[index].width + COLS - 1) // COLS
        if (tile >= 0) & (tile < tile_count):
            cols = tile * COLS + tl.arange(0, COLS)
            _sum_tile(matrices[index], totals[index], row_counts_times_16[index] // 16, cols, split, splits, ROWS)
        tile -= tile_count


def sum_columns(totals: Sequence[Tensor], matrices: Sequence[Tensor], _dtype: object = None) -> None:
    """`totals[i][:] = matrices[i].sum(0)`. Very tall matrices take two launches, so that all the SMs share them."""
    splits = runtime.ceil_div(max(len(matrix) for matrix in matrices), _MOST_ROWS_IN_SERIES)
    if splits > 1:
        partials = [runtime.empty((splits, matrix.shape[1]), matrix, torch.float32) for matrix in matrices]
        _launch(partials, matrices, splits)
        matrices = partials
    _launch(totals, matrices, 1)


@contextlib.contextmanager
def partial_sums(gradients: Sequence[Tensor | None], count: int) -> Iterator[list[Tensor | None]]:
    """Yields an fp32 [count, width] buffer for each gradient, for a kernel to fill, and then sums its columns.

    A gradient that is a matrix is that buffer already: its owner will sum it, together with others.
    """
    buffers = list(gradients)
    totals = []
    partials = []
    for place, gradient in enumerate(gradients):
        if gradient is not None and gradient.dim() == 1:
            buffer = runtime.empty((count, len(gradient)), gradient, torch.float32)
            buffers[place] = buffer
            totals.append(gradient)
            partials.append(buffer)
    yield buffers
    if totals:
        sum_columns(totals, partials)


def _launch(totals: Sequence[Tensor], matrices: Sequence[Tensor], splits: int) -> None:
    row_counts = [len(matrix) for matrix in matrices]
    tile = tiles.for_column_sums(max(row_counts))
    programs = splits * sum(runtime.ceil_div(matrix.shape[1], tile.cols) for matrix in matrices)
    # Triton would compile anew whenever a count inside a tuple became 1, or a multiple of 16.
    row_counts_times_16 = tuple(16 * count for count in row_counts)
    launch(
        column_sums,
        programs,
        tile,
        totals[0],
        tuple(map(strided, matrices)),
        tuple(totals),
        row_counts_times_16,
        splits,
        tile.rows,
        tile.cols,
    )
