"""The hidden layer of a feed-forward block: a matmul with the elementwise work in its epilogue.

With no weights the same kernels read what cuBLAS has computed, and are only the epilogue.

Forward keeps the values that enter the activation, and backward recomputes the hidden layer from them. A plain
ReLU keeps just the hidden layer: where that is positive, the unit was both active and not dropped.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.activations import activate
from fusedformer.kernels.addressing import Strided, constant, load_tile, rounded_to, store_tile, strided
from fusedformer.kernels.calls import FeedForwardOptions, Hidden, HiddenGradients, MatmulOperands
from fusedformer.kernels.column_sums import partial_sums
from fusedformer.kernels.dropout import Dropout, drop, dropout_for, keep_mask
from fusedformer.kernels.launching import runtime, tiles
from fusedformer.kernels.launching.launch import dot_precision, launch
from fusedformer.kernels.launching.runtime import contiguous

_ROW_TILES_PER_BAND = tl.constexpr(8)
_ROWS_PER_PARTIAL = tl.constexpr(tiles.FFN_ROWS_PER_PARTIAL)


class Matmul(NamedTuple):
    """`MatmulOperands` as a kernel argument."""

    source: Strided | None = None
    weight: Strided | None = None
    bias: tl.tensor | None = None
    transposed: tl.constexpr = None  # `weight` is [in, out]: the contiguous axis goes last, to be vectorised


@triton.jit
def _find_tile(row_count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr) -> tuple:
    """Returns (row tile, first column). Programs sweep a band of rows by columns, so that L2 serves both operands."""
    PER_BAND: tl.constexpr = _ROW_TILES_PER_BAND * ((WIDTH + COLS - 1) // COLS)
    band_start = tl.program_id(0) // PER_BAND * _ROW_TILES_PER_BAND
    height = tl.minimum(tl.cdiv(row_count, ROWS) - band_start, _ROW_TILES_PER_BAND)
    within = tl.program_id(0) % PER_BAND
    return band_start + within % height, within // height * COLS


@triton.jit
def _project(
    first: Matmul,
    second: Matmul,
    rows: tl.tensor,
    cols: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    BOTH: tl.constexpr,
) -> tuple:
    """Returns fp32 tiles of one projection or of BOTH, which then share one pass over their source."""
    tile = tl.zeros((rows.shape[0], cols.shape[1]), tl.float32)
    other = tile
    if first.weight is None:
        inside = (rows < row_count) & (cols < WIDTH)
        tile = load_tile(first.source, rows, cols, inside).to(tl.float32)
        if BOTH:
            other = load_tile(second.source, rows, cols, inside).to(tl.float32)
    else:
        K: tl.constexpr = first.source.width  # type: ignore[union-attr]
        for start in range(0, K, BLOCK_K):
            inner = start + tl.arange(0, BLOCK_K)
            present = tl.full((BLOCK_K,), True, tl.int1)
            if K % BLOCK_K != 0:
                present = inner < K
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
def _load_weight(projection: Matmul, inner: tl.tensor, cols: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if projection.transposed:
        tile = load_tile(projection.weight, inner[:, None], cols, inside)
    else:
        tile = load_tile(projection.weight, cols, inner[:, None], inside)
    return tile


@triton.jit
def _side_by_side(tile: tl.tensor, PARTS: tl.constexpr) -> tuple:
    """Returns a tile, or its two halves. A whole accumulator and its epilogue would not fit the registers."""
    if PARTS == 2:
        parts = tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
    else:
        parts = (tile,)
    return parts


@triton.jit(do_not_specialize=["row_count"])
def ffn_forward(
    up: Matmul,
    gate: Matmul,
    hidden: Strided,
    kept_up: Strided,
    kept_gate: Strided,
    row_count: tl.tensor,
    dropout: Dropout,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program writes a tile of hidden = dropout(act(up)), or of dropout(act(gate) * up)."""
    WIDTH: tl.constexpr = hidden.width
    row_tile, first_col = _find_tile(row_count, WIDTH, ROWS, COLS)
    row_ids = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = row_ids[:, None]
    cols = first_col + tl.arange(0, COLS)[None, :]

    GATED: tl.constexpr = gate.source is not None
    up_tile, gate_tile = _project(up, gate, rows, cols, row_count, WIDTH, BLOCK_K, PRECISION, GATED)
    PARTS: tl.constexpr = 2 if BLOCK_K > 0 and COLS > 64 else 1
    up_parts = _side_by_side(up_tile, PARTS)
    gate_parts = _side_by_side(gate_tile, PARTS)
    for part in tl.static_range(PARTS):
        start = first_col + part * (COLS // PARTS)
        cols = start + tl.arange(0, COLS // PARTS)[None, :]
        inside = (rows < row_count) & (cols < WIDTH)
        if dropout is not None:  # drawn early, while there are registers for Philox
            keep = keep_mask(dropout, 0, row_ids, start, COLS // PARTS, False)
        # Rounded first, so that backward recomputes the very same hidden layer.
        values = rounded_to(hidden, up_parts[part])
        gates = rounded_to(hidden, gate_parts[part])
        store_tile(kept_up, rows, cols, inside, values)
        store_tile(kept_gate, rows, cols, inside, gates)
        if GATED:
            result = activate(gates, ACTIVATION)[0] * values
        else:
            result = activate(values, ACTIVATION)[0]
        if dropout is not None:
            result = drop(result, keep, dropout)
        store_tile(hidden, rows, cols, inside, result)


@triton.jit
def _write_gradient(
    gradient: Strided, partials: Strided, first_row: tl.tensor, row_count: tl.tensor, cols: tl.tensor, tile: tl.tensor
) -> None:
    """Write a tile of a projection's gradient, and its rows' share of the bias gradient."""
    ROWS: tl.constexpr = tile.shape[0]
    rows = first_row + tl.arange(0, ROWS)[:, None]
    store_tile(gradient, rows, cols, (rows < row_count) & (cols < gradient.width), tile)
    if partials is not None:  # rows past the end hold zeros
        BLOCKS: tl.constexpr = ROWS // _ROWS_PER_PARTIAL
        shares = tl.sum(tl.reshape(tile, (BLOCKS, _ROWS_PER_PARTIAL, tile.shape[1])), 1)
        blocks = first_row // _ROWS_PER_PARTIAL + tl.arange(0, BLOCKS)[:, None]
        store_tile(partials, blocks, cols, (blocks * _ROWS_PER_PARTIAL < row_count) & (cols < gradient.width), shares)


@triton.jit(do_not_specialize=["row_count"])
def ffn_backward(
    grad_hidden: Matmul,
    kept_up: Strided,
    kept_gate: Strided,
    hidden: Strided,
    grad_up: Strided,
    grad_gate: Strided,
    up_partials: Strided,
    gate_partials: Strided,
    row_count: tl.tensor,
    dropout: Dropout,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program writes a tile of `grad_up`, `grad_gate` and `hidden`, and their share of the `partials`."""
    WIDTH: tl.constexpr = kept_up.width
    row_tile, first_col = _find_tile(row_count, WIDTH, ROWS, COLS)
    first_row = row_tile.to(tl.int64) * ROWS
    row_ids = first_row + tl.arange(0, ROWS)
    rows = row_ids[:, None]
    cols = first_col + tl.arange(0, COLS)[None, :]
    grad_tile = _project(grad_hidden, grad_hidden, rows, cols, row_count, WIDTH, BLOCK_K, PRECISION, False)[0]

    PARTS: tl.constexpr = 1 if BLOCK_K == 0 else 2
    PART: tl.constexpr = COLS // PARTS
    parts = _side_by_side(grad_tile, PARTS)
    for part in tl.static_range(PARTS):
        grad = parts[part]
        start = first_col + part * PART
        cols = start + tl.arange(0, PART)[None, :]
        inside = (rows < row_count) & (cols < WIDTH)
        values = load_tile(kept_up, rows, cols, inside).to(tl.float32)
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
                result = drop(result, keep, dropout)
                grad = drop(grad, keep, dropout)
        store_tile(hidden, rows, cols, inside, result)
        _write_gradient(grad_up, up_partials, first_row, row_count, cols, grad * derivative)
        if kept_gate is not None:
            _write_gradient(grad_gate, gate_partials, first_row, row_count, cols, grad * values * gate_slope)


def _matmul(operands: MatmulOperands) -> Matmul:
    source, weight, bias = operands
    if weight is None:
        return Matmul(strided(source))
    transposed = weight.stride(0) == 1
    return Matmul(strided(source), strided(weight.T if transposed else weight), contiguous(bias), constant(transposed))


def _tile(kernel: str, source: Tensor, weight: Tensor | None, gated: bool) -> tiles.Tile:
    if weight is None:
        return tiles.ELEMENTWISE
    rows, in_features = source.shape
    if rows <= tiles.FEW_ROWS:
        return tiles.FFN_WITH_FEW_ROWS
    tile = tiles.for_ffn(kernel, runtime.gpu_of(source), source.element_size(), in_features, gated)
    return tile if tile.block_k else tiles.FFN_WITH_FEW_ROWS  # `tune` chose cuBLAS after this call was compiled


def _programs(hidden: Tensor, tile: tiles.Tile) -> int:
    return runtime.ceil_div(hidden.shape[0], tile.rows) * runtime.ceil_div(hidden.shape[1], tile.cols)


def forward(
    outputs: Hidden,
    up: MatmulOperands,
    gate: MatmulOperands,
    seed: Tensor | None,
    options: FeedForwardOptions,
    _keep: bool,
) -> None:
    hidden = outputs.hidden
    assert up.source is not None
    tile = _tile("ffn_forward", up.source, up.weight, gate.source is not None)
    launch(
        ffn_forward,
        _programs(hidden, tile),
        tile,
        hidden,
        _matmul(up),
        _matmul(gate),
        strided(hidden),
        strided(outputs.up),
        strided(outputs.gate),
        len(hidden),
        dropout_for(options.dropout_p, seed),
        options.activation,
        dot_precision(hidden.dtype),
        tile.rows,
        tile.cols,
        tile.block_k,
    )


def _up_and_gate(side_by_side: Tensor | None, gated: bool, gate_first: bool) -> tuple[Strided | None, ...]:
    if side_by_side is None or not gated:
        return strided(side_by_side), None
    left, right = map(strided, side_by_side.chunk(2, 1))
    return (right, left) if gate_first else (left, right)


def backward(
    outputs: HiddenGradients,
    grad: Tensor,
    down_weight: Tensor | None,
    kept_up: Tensor,
    kept_gate: Tensor | None,
    seed: Tensor | None,
    options: FeedForwardOptions,
    _wanted: object,
) -> None:
    """`grad` is that of the down projection's output or, with no `down_weight`, of the hidden layer."""
    gated = kept_gate is not None
    tile = _tile("ffn_backward", grad, down_weight, gated)
    draws_mask = seed is not None and (gated or options.activation != "relu")
    if draws_mask or (tile.block_k and grad.shape[1] % tile.block_k):
        tile = tile._replace(rows=tiles.FFN_ROWS_PER_PARTIAL)  # either kind of mask takes the other rows' registers
    with partial_sums([outputs.bias], runtime.ceil_div(len(grad), tiles.FFN_ROWS_PER_PARTIAL)) as (partials,):
        launch(
            ffn_backward,
            _programs(kept_up, tile),
            tile,
            grad,
            _matmul(MatmulOperands(grad, None if down_weight is None else down_weight.T)),
            strided(kept_up),
            strided(kept_gate),
            strided(outputs.hidden),
            *_up_and_gate(outputs.projected, gated, options.gate_first),
            *_up_and_gate(partials, gated, options.gate_first),
            len(grad),
            dropout_for(options.dropout_p, seed),
            options.activation,
            dot_precision(grad.dtype),
            tile.rows,
            tile.cols,
            tile.block_k,
        )
