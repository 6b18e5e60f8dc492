"""norm(dropout(x) + residual) over the rows of a matrix, for LayerNorm and RMSNorm, or the sum alone.

A row that fits in registers is read once; a wider one is looped over.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.addressing import Strided, load_tile, store_tile, strided
from fusedformer.kernels.calls import Norm, NormGradients, NormOptions, NormOutputs
from fusedformer.kernels.column_sums import partial_sums
from fusedformer.kernels.dropout import Dropout, drop, dropout_for, keep_mask
from fusedformer.kernels.launching import runtime, tiles
from fusedformer.kernels.launching.launch import launch
from fusedformer.kernels.launching.runtime import contiguous

# No attention head or hidden layer draws from this plane, so one seed serves both of a block's dropouts.
_DROPOUT_PLANE = tl.constexpr(2**31 - 1)


class Vectors(NamedTuple):
    """A norm's contiguous vectors: two along the width, two along the rows. RMSNorm is the case with no `mean`."""

    weight: tl.tensor | None
    weight_offset: tl.tensor | None
    bias: tl.tensor | None
    mean: tl.tensor | None
    rstd: tl.tensor


class Partials(NamedTuple):
    """[programs, width] sums over each program's rows, for whichever gradients are wanted."""

    weight: tl.tensor | None
    bias: tl.tensor | None
    x: tl.tensor | None  # of `grad_x`: the gradient of a bias that `x` includes


@triton.jit
def _columns(
    rows: tl.tensor, row_count: tl.tensor, first_col: tl.tensor, WIDTH: tl.constexpr, COLS: tl.constexpr
) -> tuple:
    """Returns a tile's columns, as a row vector, and which of its elements exist."""
    cols = first_col + tl.arange(0, COLS)[None, :]
    return cols, (rows < row_count)[:, None] & (cols < WIDTH)


@triton.jit
def _load_parameter(vector: tl.tensor, like: tl.tensor, cols: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns the vector in a tile's shape. As one row, its layout would send the whole tile through shared memory."""
    return tl.load(vector + tl.broadcast_to(cols, like.shape), cols < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _times_weight(tile: tl.tensor, norm: Vectors, cols: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if norm.weight is not None:
        weight = _load_parameter(norm.weight, tile, cols, WIDTH)
        if norm.weight_offset is not None:
            weight += norm.weight_offset
        tile *= weight
    return tile


@triton.jit
def _dropped(tile: tl.tensor, dropout: Dropout, rows: tl.tensor, first_col: tl.tensor) -> tl.tensor:
    if dropout is not None:
        tile = drop(tile, keep_mask(dropout, _DROPOUT_PLANE, rows, first_col, tile.shape[1], False), dropout)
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
    """Returns a tile of dropout(x) + residual, rounded as it is stored: backward then sees what forward normalised."""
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


@triton.jit
def _mean_and_squares(tile: tl.tensor, inside: tl.tensor, count: tl.tensor) -> tuple:
    """Returns each row's mean, and its sum of squares about that.

    A second pass removes the first mean's rounding error, which in a constant row would be all that is normalised.
    """
    rough_mean = tl.sum(tile, 1) / count
    centred = tl.where(inside, tile - rough_mean[:, None], 0.0)
    error = tl.sum(centred, 1) / count
    squares = tl.sum(centred * centred, 1) - count * error * error
    return rough_mean + error, tl.where(squares < 0, 0.0, squares)


@triton.jit(do_not_specialize=["row_count"])
def norm_forward(
    x: Strided,
    residual: Strided,
    out: Strided,
    summed: Strided,
    row_count: tl.tensor,
    eps: tl.tensor,
    norm: Vectors,
    dropout: Dropout,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """One program reads ROWS rows of `x` and `residual`, and writes their `summed`, mean, rstd and `out`."""
    WIDTH: tl.constexpr = x.width
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)

    mean = tl.zeros((ROWS,), tl.float32)
    squares = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, COLS), tl.float32)
    for first_col in range(0, WIDTH, COLS):
        cols, inside = _columns(rows, row_count, first_col, WIDTH, COLS)
        total = _add(x, residual, dropout, rows, row_count, first_col, COLS)
        store_tile(summed, rows[:, None], cols, inside, total)
        if norm.mean is None:
            squares += tl.sum(total * total, 1)
        else:  # each chunk is centred on its own mean, then merged into the row's (Chan's update)
            count = tl.minimum(WIDTH - first_col, COLS).to(tl.float32)
            chunk_mean, chunk_squares = _mean_and_squares(total, inside, count)
            step = (chunk_mean - mean) * tl.div_rn(count, first_col + count)
            squares += chunk_squares + step * first_col * (chunk_mean - mean)
            mean += step

    if out is not None:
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
                normed += _load_parameter(norm.bias, normed, cols, WIDTH)
            store_tile(out, rows[:, None], cols, inside, normed)


@triton.jit
def _load_for_backward(
    summed: Strided,
    grad_out: Strided,
    norm: Vectors,
    rows: tl.tensor,
    row_count: tl.tensor,
    cols: tl.tensor,
    inside: tl.tensor,
) -> tuple:
    """Returns rstd, and tiles of the standardised input, the incoming gradient, and that times the weight."""
    rstd = tl.load(norm.rstd + rows, rows < row_count, other=0.0)[:, None]
    centred = load_tile(summed, rows[:, None], cols, inside).to(tl.float32)
    if norm.mean is not None:
        centred -= tl.load(norm.mean + rows, rows < row_count, other=0.0)[:, None]
    grad = load_tile(grad_out, rows[:, None], cols, inside).to(tl.float32)
    return rstd, centred * rstd, grad, _times_weight(grad, norm, cols, summed.width)


@triton.jit
def _fold(tile: tl.tensor) -> tl.tensor:
    """Returns the lower rows added to the upper ones. A thread holds both, so this halves a running sum's registers."""
    if tile.shape[0] > 1:
        tile = tl.sum(tl.reshape(tile, (2, tile.shape[0] // 2, tile.shape[1])), 0)
    return tile


@triton.jit
def _write_partial(
    partials: tl.tensor, tile: tl.tensor, cols: tl.tensor, WIDTH: tl.constexpr, add_to_previous: tl.tensor
) -> None:
    if partials is not None:
        pointers = partials + tl.program_id(0).to(tl.int64) * WIDTH + cols
        previous = tl.load(pointers, (cols < WIDTH) & add_to_previous, other=0.0)
        tl.store(pointers, previous + tl.sum(tile, 0)[None, :], cols < WIDTH)


@triton.jit
def _write_partials(
    partials: Partials, shares: tl.tuple, cols: tl.tensor, WIDTH: tl.constexpr, add_to_previous: tl.tensor
) -> None:
    _write_partial(partials.weight, shares[0], cols, WIDTH, add_to_previous)
    _write_partial(partials.bias, shares[1], cols, WIDTH, add_to_previous)
    _write_partial(partials.x, shares[2], cols, WIDTH, add_to_previous)


@triton.jit(do_not_specialize=["row_count"])
def norm_backward(
    summed: Strided,
    grad_out: Strided,
    grad_summed: Strided,
    grad_x: Strided,
    grad_residual: Strided,
    partials: Partials,
    row_count: tl.tensor,
    norm: Vectors,
    dropout: Dropout,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """One program strides over blocks of ROWS rows, writing their `grad_x` and `grad_residual`.

    It sums its rows' shares of the parameters' gradients, and writes one row of each of the `partials`.
    With no `grad_out`, only the sum has a gradient.
    """
    start = tl.program_id(0).to(tl.int64) * ROWS
    zeros = tl.zeros((ROWS, COLS), tl.float32)
    weight_share = _fold(zeros)
    bias_share = _fold(zeros)
    x_share = _fold(zeros)

    for first_row in range(start, row_count, tl.num_programs(0) * ROWS):
        rows = first_row + tl.arange(0, ROWS)

        # The gradient loses its components along the standardised row and, for LayerNorm, along all ones.
        along_row = tl.zeros((ROWS, 1), tl.float32)
        along_ones = along_row
        rstd = along_row
        standard = zeros
        grad = zeros
        weighted = zeros
        if grad_out is not None:
            for first_col in range(0, WIDTH, COLS):
                cols, inside = _columns(rows, row_count, first_col, WIDTH, COLS)
                rstd, standard, grad, weighted = _load_for_backward(
                    summed, grad_out, norm, rows, row_count, cols, inside
                )
                along_row += tl.sum(weighted * standard, 1)[:, None] / WIDTH
                if norm.mean is not None:
                    along_ones += tl.sum(weighted, 1)[:, None] / WIDTH

        for first_col in range(0, WIDTH, COLS):
            cols, inside = _columns(rows, row_count, first_col, WIDTH, COLS)
            grad_total = zeros
            if grad_out is not None:
                if WIDTH > COLS:
                    rstd, standard, grad, weighted = _load_for_backward(
                        summed, grad_out, norm, rows, row_count, cols, inside
                    )
                grad_total = (weighted - standard * along_row - along_ones) * rstd
            if grad_summed is not None:
                grad_total += load_tile(grad_summed, rows[:, None], cols, inside).to(tl.float32)
            store_tile(grad_residual, rows[:, None], cols, inside, grad_total)
            grad_total = _dropped(grad_total, dropout, rows, first_col)
            store_tile(grad_x, rows[:, None], cols, inside, grad_total)
            if WIDTH > COLS:
                _write_partials(partials, (grad * standard, grad, grad_total), cols, WIDTH, first_row > start)
            else:
                weight_share += _fold(grad * standard)
                bias_share += _fold(grad)
                x_share += _fold(grad_total)
        if WIDTH > COLS:
            tl.debug_barrier()  # the next block reads the partial sums that this one wrote

    if WIDTH <= COLS:
        _write_partials(partials, (weight_share, bias_share, x_share), tl.arange(0, COLS)[None, :], WIDTH, False)


def _rows(tensor: Tensor | None) -> Strided | None:
    return strided(tensor if tensor is None or tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1]))


def _vectors(norm: Norm, statistics: Tensor | None) -> Vectors:
    mean = None if statistics is None or norm.rms else statistics[1]
    return Vectors(contiguous(norm.weight), norm.weight_offset or None, contiguous(norm.bias), mean, statistics)


def forward(
    outputs: NormOutputs, x: Tensor, residual: Tensor | None, norm: Norm, seed: Tensor | None, options: NormOptions
) -> None:
    width = x.shape[-1]
    row_count = x.numel() // width
    tile = tiles.for_norm("norm_forward", runtime.gpu_of(x), x.element_size(), width)
    launch(
        norm_forward,
        runtime.ceil_div(row_count, tile.rows),
        tile,
        x,
        _rows(x),
        _rows(residual),
        _rows(outputs.out),
        _rows(outputs.summed),
        row_count,
        norm.eps,
        _vectors(norm, outputs.statistics),
        dropout_for(options.dropout_p, seed),
        tile.rows,
        tile.cols,
    )


def backward(
    gradients: NormGradients,
    grad_out: Tensor | None,
    grad_summed: Tensor | None,
    summed: Tensor | None,
    statistics: Tensor | None,
    norm: Norm,
    seed: Tensor | None,
    dropout_p: float,
    _wanted: object,
) -> None:
    like = grad_summed if grad_out is None else grad_out
    assert like is not None
    width = like.shape[-1]
    row_count = like.numel() // width
    tile = tiles.for_norm("norm_backward", runtime.gpu_of(like), like.element_size(), width)
    programs = tiles.norm_backward_programs(row_count, width)
    with partial_sums([gradients.weight, gradients.bias, gradients.x_bias], programs) as partials:
        launch(
            norm_backward,
            programs,
            tile,
            like,
            _rows(summed),
            _rows(grad_out),
            _rows(grad_summed),
            _rows(gradients.x),
            _rows(gradients.residual),
            Partials(*partials),
            row_count,
            _vectors(norm, statistics),
            dropout_for(dropout_p, seed),
            width,
            tile.rows,
            tile.cols,
        )
