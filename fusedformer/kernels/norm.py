"""norm(dropout(x) + residual) over the rows of a matrix, for LayerNorm and RMSNorm.

RMSNorm is the case with no `mean`. A row that fits in registers is read once; a wider one is looped over.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels import runtime, tiles
from fusedformer.kernels.addressing import Strided, contiguous, load_tile, store_tile, strided
from fusedformer.kernels.dropout import Dropout, drop, dropout_for, keep_mask
from fusedformer.kernels.launch import launch
from fusedformer.kernels.partial_sums import PartialSums


class Norm(NamedTuple):
    """Contiguous vectors: two along the width, two along the rows. All but `rstd` may be None."""

    weight: Any
    bias: Any
    mean: Any
    rstd: Any


@triton.jit
def _columns(
    rows: tl.tensor, row_count: tl.tensor, first_col: tl.tensor, WIDTH: tl.constexpr, COLS: tl.constexpr
) -> tuple:
    """A tile's columns, as a row vector, and which of its elements exist."""
    cols = first_col + tl.arange(0, COLS)[None, :]
    return cols, (rows < row_count)[:, None] & (cols < WIDTH)


@triton.jit
def _times_weight(tile: tl.tensor, norm: Norm, cols: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if norm.weight is not None:
        tile *= tl.load(norm.weight + cols, cols < WIDTH, other=0.0).to(tl.float32)
    return tile


@triton.jit
def _dropped(tile: tl.tensor, dropout: Dropout, rows: tl.tensor, first_col: tl.tensor) -> tl.tensor:
    if dropout is not None:
        tile = drop(tile, keep_mask(dropout, 0, rows, first_col, tile.shape[1], False), dropout)
    return tile


@triton.jit
def _add(
    x: Strided,
    residual: Strided,
    dropout: Dropout,
    rows: tl.tensor,
    row_count: tl.tensor,
    first_col: tl.tensor,
    COLS: tl.constexpr,
) -> tl.tensor:
    """A tile of dropout(x) + residual, rounded as it is stored: backward then sees what forward normalised."""
    cols, inside = _columns(rows, row_count, first_col, x.width, COLS)
    tile = load_tile(x, rows[:, None], cols, inside)
    total = _dropped(tile.to(tl.float32), dropout, rows, first_col)
    if residual is not None:
        other = load_tile(residual, rows[:, None], cols, inside)
        total += other.to(tl.float32)
        if other.dtype == tile.dtype:
            total = total.to(tile.dtype)
    else:
        total = total.to(tile.dtype)
    return total.to(tl.float32)


@triton.jit(do_not_specialize=["row_count"])
def norm_forward(
    x: Strided,
    residual: Strided,
    out: Strided,
    summed: Strided,
    row_count: tl.tensor,
    eps: tl.tensor,
    norm: Norm,
    dropout: Dropout,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """One program reads ROWS rows of `x` and `residual`, and writes their `out`, `summed`, mean and rstd."""
    WIDTH: tl.constexpr = x.width
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)

    # Each chunk is centred on its own mean, then merged into the row's (Chan's update).
    mean = tl.zeros((ROWS,), tl.float32)
    squares = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, COLS), tl.float32)
    for first_col in range(0, WIDTH, COLS):
        cols, inside = _columns(rows, row_count, first_col, WIDTH, COLS)
        total = _add(x, residual, dropout, rows, row_count, first_col, COLS)
        store_tile(summed, rows[:, None], cols, inside, total)
        centred = total
        if norm.mean is not None:
            count = tl.minimum(WIDTH - first_col, COLS).to(tl.float32)
            chunk_mean = tl.sum(total, 1) / count
            centred = tl.where(inside, total - chunk_mean[:, None], 0.0)
            step = (chunk_mean - mean) * (count / (first_col + count))
            squares += step * first_col * (chunk_mean - mean)
            mean += step
        squares += tl.sum(centred * centred, 1)

    rstd = tl.rsqrt(squares / WIDTH + eps)
    tl.store(norm.rstd + rows, rstd, rows < row_count)
    if norm.mean is not None:
        tl.store(norm.mean + rows, mean, rows < row_count)

    for first_col in range(0, WIDTH, COLS):
        cols, inside = _columns(rows, row_count, first_col, WIDTH, COLS)
        if WIDTH > COLS:
            total = _add(x, residual, dropout, rows, row_count, first_col, COLS)
        normed = _times_weight((total - mean[:, None]) * rstd[:, None], norm, cols, WIDTH)
        if norm.bias is not None:
            normed += tl.load(norm.bias + cols, cols < WIDTH, other=0.0).to(tl.float32)
        store_tile(out, rows[:, None], cols, inside, normed)


@triton.jit
def _load_for_backward(
    summed: Strided,
    grad_out: Strided,
    norm: Norm,
    rstd: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    cols: tl.tensor,
    inside: tl.tensor,
) -> tuple:
    """A tile of the standardised input, of the incoming gradient, and of that gradient times the weight."""
    centred = load_tile(summed, rows[:, None], cols, inside).to(tl.float32)
    if norm.mean is not None:
        centred -= tl.load(norm.mean + rows, rows < row_count, other=0.0)[:, None]
    grad = load_tile(grad_out, rows[:, None], cols, inside).to(tl.float32)
    return centred * rstd[:, None], grad, _times_weight(grad, norm, cols, summed.width)


@triton.jit
def _write_partial(
    partials: tl.tensor, tile: tl.tensor, cols: tl.tensor, WIDTH: tl.constexpr, add_to_previous: tl.tensor
) -> None:
    if partials is not None:
        pointers = partials + tl.program_id(0).to(tl.int64) * WIDTH + cols
        previous = tl.load(pointers, (cols < WIDTH) & add_to_previous, other=0.0)
        tl.store(pointers, previous + tl.sum(tile, 0)[None, :], cols < WIDTH)


@triton.jit(do_not_specialize=["row_count"])
def norm_backward(
    summed: Strided,
    grad_out: Strided,
    grad_summed: Strided,
    grad_x: Strided,
    grad_residual: Strided,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    row_count: tl.tensor,
    norm: Norm,
    dropout: Dropout,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """One program strides over blocks of ROWS rows, writing their `grad_x` and `grad_residual`.

    It sums its rows' shares of the weight and bias gradients, and writes one row of each `partials`.
    """
    WIDTH: tl.constexpr = summed.width
    start = tl.program_id(0).to(tl.int64) * ROWS
    grad_weight = tl.zeros((ROWS, COLS), tl.float32)
    grad_bias = tl.zeros((ROWS, COLS), tl.float32)

    for first_row in range(start, row_count, tl.num_programs(0) * ROWS):
        rows = first_row + tl.arange(0, ROWS)
        rstd = tl.load(norm.rstd + rows, rows < row_count, other=0.0)

        # The gradient loses its components along the standardised row and, for LayerNorm, along all ones.
        along_row = tl.zeros((ROWS,), tl.float32)
        along_ones = tl.zeros((ROWS,), tl.float32)
        standard = tl.zeros((ROWS, COLS), tl.float32)
        grad, weighted = standard, standard
        for first_col in range(0, WIDTH, COLS):
            cols, inside = _columns(rows, row_count, first_col, WIDTH, COLS)
            standard, grad, weighted = _load_for_backward(summed, grad_out, norm, rstd, rows, row_count, cols, inside)
            along_row += tl.sum(weighted * standard, 1) / WIDTH
            if norm.mean is not None:
                along_ones += tl.sum(weighted, 1) / WIDTH

        for first_col in range(0, WIDTH, COLS):
            cols, inside = _columns(rows, row_count, first_col, WIDTH, COLS)
            if WIDTH > COLS:
                standard, grad, weighted = _load_for_backward(
                    summed, grad_out, norm, rstd, rows, row_count, cols, inside
                )
                _write_partial(weight_partials, grad * standard, cols, WIDTH, first_row > start)
                _write_partial(bias_partials, grad, cols, WIDTH, first_row > start)
            else:
                grad_weight += grad * standard
                grad_bias += grad
            grad_total = (weighted - standard * along_row[:, None] - along_ones[:, None]) * rstd[:, None]
            if grad_summed is not None:
                grad_total += load_tile(grad_summed, rows[:, None], cols, inside).to(tl.float32)
            store_tile(grad_residual, rows[:, None], cols, inside, grad_total)
            store_tile(grad_x, rows[:, None], cols, inside, _dropped(grad_total, dropout, rows, first_col))
        if WIDTH > COLS:
            tl.debug_barrier()  # the next block reads the partial sums that this one wrote

    if WIDTH <= COLS:
        _write_partial(weight_partials, grad_weight, tl.arange(0, COLS)[None, :], WIDTH, False)
        _write_partial(bias_partials, grad_bias, tl.arange(0, COLS)[None, :], WIDTH, False)


def _rows(tensor: Tensor | None) -> Strided | None:
    return strided(tensor if tensor is None or tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1]))


def forward(
    outputs: tuple[Tensor, Tensor | None, Tensor | None, Tensor],
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    eps: float,
    dropout_p: float,
    *_allocation_options: object,
) -> None:
    out, summed, mean, rstd = outputs
    tile = tiles.for_norm("norm_forward", runtime.gpu_of(x), x.element_size(), x.shape[-1])
    launch(
        norm_forward, runtime.ceil_div(rstd.numel(), tile.rows), tile, x,
        _rows(x), _rows(residual), _rows(out), _rows(summed), rstd.numel(), eps,
        Norm(contiguous(weight), contiguous(bias), mean, rstd), dropout_for(dropout_p, seed),
        tile.rows, tile.cols,
    )  # fmt: skip


def backward(
    outputs: tuple[Tensor | None, ...],
    grad_out: Tensor,
    grad_summed: Tensor | None,
    summed: Tensor,
    weight: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    seed: Tensor | None,
    dropout_p: float,
    *_allocation_options: object,
) -> None:
    grad_x, grad_residual, grad_weight, grad_bias = outputs
    gpu = runtime.gpu_of(summed)
    tile = tiles.for_norm("norm_backward", gpu, grad_out.element_size(), summed.shape[-1])
    programs = min(runtime.ceil_div(rstd.numel(), tile.rows), 2 * gpu.processors)
    partials = PartialSums(programs, grad_weight, grad_bias)
    launch(
        norm_backward, programs, tile, summed,
        _rows(summed), _rows(grad_out), _rows(grad_summed), _rows(grad_x), _rows(grad_residual),
        partials.first, partials.second, rstd.numel(),
        Norm(contiguous(weight), None, mean, rstd), dropout_for(dropout_p, seed), tile.rows, tile.cols,
    )  # fmt: skip
    partials.finish()
