"""The hidden layer of a feed-forward block: a matrix product with the elementwise work in its epilogue.

With no weights the same kernels read a product that cuBLAS has made, and are only the epilogue.

Forward keeps the values that enter the activation, and backward recomputes the hidden layer from them. A plain
ReLU keeps just the hidden layer: where that is positive, the unit was both active and not dropped.
"""

from typing import Any, NamedTuple

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels import runtime, tiles
from fusedformer.kernels.activations import activate
from fusedformer.kernels.addressing import Strided, constant, contiguous, load_tile, rounded_to, store_tile, strided
from fusedformer.kernels.dropout import Dropout, drop, dropout_for, keep_mask
from fusedformer.kernels.launch import dot_precision, launch
from fusedformer.kernels.partial_sums import PartialSums

_ROW_TILES_PER_BAND = tl.constexpr(8)


class Projection(NamedTuple):
    """source @ weight^T + bias. With no weight, `source` is the product; with no source, there is none."""

    source: Any = None
    weight: Any = None
    bias: Any = None
    transposed: tl.constexpr = None  # `weight` is [in, out]: the contiguous axis goes last, to be vectorised


@triton.jit
def _find_tile(row_count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr) -> tuple:
    """(row tile, first column). Programs sweep a band of rows column by column, so that L2 serves both operands."""
    PER_BAND: tl.constexpr = _ROW_TILES_PER_BAND * ((WIDTH + COLS - 1) // COLS)
    band_start = tl.program_id(0) // PER_BAND * _ROW_TILES_PER_BAND
    height = tl.minimum(tl.cdiv(row_count, ROWS) - band_start, _ROW_TILES_PER_BAND)
    within = tl.program_id(0) % PER_BAND
    return band_start + within % height, within // height * COLS


@triton.jit
def _project(
    first: Projection,
    second: Projection,
    rows: tl.tensor,
    cols: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    BOTH: tl.constexpr,
) -> tuple:
    """fp32 tiles of one projection or of BOTH, which then share one pass over their source."""
    tile = tl.zeros((rows.shape[0], cols.shape[1]), tl.float32)
    other = tile
    if first.weight is None:
        inside = (rows < row_count) & (cols < WIDTH)
        tile = load_tile(first.source, rows, cols, inside).to(tl.float32)
        if BOTH:
            other = load_tile(second.source, rows, cols, inside).to(tl.float32)
    else:
        INNER: tl.constexpr = first.source.width
        for start in range(0, INNER, DEPTH):
            inner = start + tl.arange(0, DEPTH)
            present = tl.full((DEPTH,), True, tl.int1)
            if INNER % DEPTH != 0:
                present = inner < INNER
            source = load_tile(first.source, rows, inner[None, :], (rows < row_count) & present[None, :])
            inside = present[:, None] & (cols < WIDTH)
            tile = tl.dot(source, _load_weight(first, inner, cols, inside), tile, input_precision=PRECISION)
            if BOTH:
                weight = _load_weight(second, inner, cols, inside)
                other = tl.dot(source, weight, other, input_precision=PRECISION)

    if first.bias is not None:
        tile += tl.load(first.bias + cols, cols < WIDTH, other=0.0).to(tl.float32)
    if BOTH:
        if second.bias is not None:
            other += tl.load(second.bias + cols, cols < WIDTH, other=0.0).to(tl.float32)
    return tile, other


@triton.jit
def _load_weight(projection: Projection, inner: tl.tensor, cols: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if projection.transposed:
        tile = load_tile(projection.weight, inner[:, None], cols, inside)
    else:
        tile = load_tile(projection.weight, cols, inner[:, None], inside)
    return tile


@triton.jit(do_not_specialize=["row_count"])
def ffn_forward(
    linear: Projection,
    gate: Projection,
    hidden: Strided,
    kept_linear: Strided,
    kept_gate: Strided,
    row_count: tl.tensor,
    dropout: Dropout,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program writes a tile of hidden = dropout(act(linear)), or of dropout(act(gate) * linear)."""
    WIDTH: tl.constexpr = hidden.width
    row_tile, first_col = _find_tile(row_count, WIDTH, ROWS, COLS)
    row_ids = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows, cols = row_ids[:, None], first_col + tl.arange(0, COLS)[None, :]
    inside = (rows < row_count) & (cols < WIDTH)

    GATED: tl.constexpr = gate.source is not None
    values, gates = _project(linear, gate, rows, cols, row_count, WIDTH, DEPTH, PRECISION, GATED)
    # Rounded first, so that backward recomputes the very same hidden layer.
    values, gates = rounded_to(hidden, values), rounded_to(hidden, gates)
    store_tile(kept_linear, rows, cols, inside, values)
    store_tile(kept_gate, rows, cols, inside, gates)
    if GATED:
        result = activate(gates, ACTIVATION)[0] * values
    else:
        result = activate(values, ACTIVATION)[0]
    if dropout is not None:
        result = drop(result, keep_mask(dropout, 0, row_ids, first_col, COLS, False), dropout)
    store_tile(hidden, rows, cols, inside, result)


@triton.jit
def _write_gradient(
    gradient: Strided,
    partials: tl.tensor,
    row_tile: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    inside: tl.tensor,
    tile: tl.tensor,
) -> None:
    """A tile of a projection's gradient, and its rows' share of the bias gradient."""
    store_tile(gradient, rows, cols, inside, tile)
    if partials is not None:
        share = tl.sum(tile, 0)[None, :]  # rows past the end hold zeros
        tl.store(partials + row_tile.to(tl.int64) * gradient.width + cols, share, cols < gradient.width)


@triton.jit(do_not_specialize=["row_count"])
def ffn_backward(
    grad_hidden: Projection,
    kept_linear: Strided,
    kept_gate: Strided,
    hidden: Strided,
    grad_linear: Strided,
    grad_gate: Strided,
    linear_bias_partials: tl.tensor,
    gate_bias_partials: tl.tensor,
    row_count: tl.tensor,
    dropout: Dropout,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program writes a tile of `grad_linear`, `grad_gate` and `hidden`, and a row of each `partials`."""
    WIDTH: tl.constexpr = kept_linear.width
    row_tile, first_col = _find_tile(row_count, WIDTH, ROWS, COLS)
    row_ids = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows, cols = row_ids[:, None], first_col + tl.arange(0, COLS)[None, :]
    product = _project(grad_hidden, grad_hidden, rows, cols, row_count, WIDTH, DEPTH, PRECISION, False)[0]

    # An accumulator goes through the epilogue in two halves, because the whole would not fit the registers.
    PARTS: tl.constexpr = 1 if DEPTH == 0 else 2
    PART: tl.constexpr = COLS // PARTS
    if PARTS == 2:
        parts = tl.split(tl.permute(tl.reshape(product, (ROWS, 2, PART)), (0, 2, 1)))
    else:
        parts = (product,)
    for part in tl.static_range(PARTS):
        grad, start = parts[part], first_col + part * PART
        cols = start + tl.arange(0, PART)[None, :]
        inside = (rows < row_count) & (cols < WIDTH)
        values = load_tile(kept_linear, rows, cols, inside).to(tl.float32)
        if kept_gate is None:
            result, derivative = activate(values, ACTIVATION)
        else:
            derivative, gate_slope = activate(load_tile(kept_gate, rows, cols, inside).to(tl.float32), ACTIVATION)
            result = derivative * values

        if dropout is not None:
            if ACTIVATION == "relu" and kept_gate is None:
                grad *= dropout.scale  # `values` is the hidden layer, whose zeros are the mask
            else:
                keep = keep_mask(dropout, 0, row_ids, start, PART, False)
                result, grad = drop(result, keep, dropout), drop(grad, keep, dropout)
        store_tile(hidden, rows, cols, inside, result)
        _write_gradient(grad_linear, linear_bias_partials, row_tile, rows, cols, inside, grad * derivative)
        if kept_gate is not None:
            _write_gradient(grad_gate, gate_bias_partials, row_tile, rows, cols, inside, grad * values * gate_slope)


def _projection(source: Tensor | None, weight: Tensor | None, bias: Tensor | None, tile: tiles.Tile) -> Projection:
    """`F.linear(source, weight, bias)`, left to the kernel or done by cuBLAS, as the tile says."""
    if source is None or weight is None:
        return Projection(strided(source))
    if tile.depth == 0:
        return Projection(strided(F.linear(source, weight, bias)))
    transposed = weight.stride(0) == 1
    matrix = strided(weight.T if transposed else weight)
    return Projection(strided(source), matrix, contiguous(bias), constant(transposed))


def _tile(kernel: str, source: Tensor, weight: Tensor | None, gated: bool) -> tiles.Tile:
    if weight is None:
        return tiles.ELEMENTWISE
    rows, depth = source.shape
    return tiles.for_ffn(kernel, runtime.gpu_of(source), source.element_size(), rows, depth, gated)


def _programs(hidden: Tensor, tile: tiles.Tile) -> int:
    return runtime.ceil_div(hidden.shape[0], tile.rows) * runtime.ceil_div(hidden.shape[1], tile.cols)


def forward(
    outputs: tuple[Tensor, Tensor | None, Tensor | None],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    gate_x: Tensor | None,
    gate_weight: Tensor | None,
    gate_bias: Tensor | None,
    seed: Tensor | None,
    activation: str,
    dropout_p: float,
    _keep: bool,
) -> None:
    hidden, kept_linear, kept_gate = outputs
    tile = _tile("ffn_forward", x, weight, gate_x is not None)
    launch(
        ffn_forward, _programs(hidden, tile), tile, x,
        _projection(x, weight, bias, tile),
        _projection(gate_x, gate_weight, gate_bias, tile),
        strided(hidden), strided(kept_linear), strided(kept_gate), x.shape[0], dropout_for(dropout_p, seed),
        activation, dot_precision(x.dtype), tile.rows, tile.cols, tile.depth,
    )  # fmt: skip


def backward(
    outputs: tuple[Tensor | None, ...],
    grad: Tensor,
    w_out: Tensor | None,
    kept_linear: Tensor,
    kept_gate: Tensor | None,
    seed: Tensor | None,
    activation: str,
    dropout_p: float,
    *_allocation_options: object,
) -> None:
    """`grad` is that of the block's output or, with no `w_out`, of the hidden layer."""
    hidden, grad_linear, grad_gate, grad_bias, grad_gate_bias = outputs
    tile = _tile("ffn_backward", grad, w_out, kept_gate is not None)
    partials = PartialSums(runtime.ceil_div(grad.shape[0], tile.rows), grad_bias, grad_gate_bias)
    launch(
        ffn_backward, _programs(kept_linear, tile), tile, grad,
        _projection(grad, None if w_out is None else w_out.T, None, tile),
        strided(kept_linear), strided(kept_gate), strided(hidden), strided(grad_linear), strided(grad_gate),
        partials.first, partials.second, grad.shape[0], dropout_for(dropout_p, seed),
        activation, dot_precision(grad.dtype), tile.rows, tile.cols, tile.depth,
    )  # fmt: skip
    partials.finish()
