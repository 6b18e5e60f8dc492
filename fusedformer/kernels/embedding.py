"""Token and position embeddings in one launch, and a table's gradient with no atomics.

A table row's gradient is the sum over the tokens that read it. Sorting the tokens by row puts each such run side by
side, so that one program can add it up in a fixed order. Only the rows that were read are touched.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.addressing import Strided, load_tile, store_tile, strided
from fusedformer.kernels.calls import EmbedInputs, EmbedOptions
from fusedformer.kernels.dropout import Dropout, drop, dropout_for, keep_mask
from fusedformer.kernels.launching import runtime, tiles
from fusedformer.kernels.launching.launch import launch

_NO_ROW = tl.constexpr(2**31 - 1)  # for a token that reads nothing; it sorts last


@triton.jit
def _load_indices(indices: Strided, tokens: tl.tensor, length: tl.tensor, live: tl.tensor) -> tl.tensor:
    return load_tile(indices, tokens // length, tokens % length, live).to(tl.int64)


@triton.jit
def _sequence_starts(offsets: Strided, sequences: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Returns the last offset at or before each token, by bisection."""
    sequence = tl.zeros_like(tokens)
    span = tl.cast(sequences, tl.int32)
    while span > 1:
        middle = sequence + span // 2
        sequence = tl.where(tl.load(offsets.pointer + middle * offsets.col_stride) <= tokens, middle, sequence)
        span -= span // 2
    return tl.load(offsets.pointer + sequence * offsets.col_stride)


@triton.jit
def _look_up(table: Strided, table_rows: tl.tensor, rows: tl.tensor, cols: tl.tensor, live: tl.tensor) -> tuple:
    """Returns a tile of `table[rows]`, and the rows read. An unused token gives zeros, a row out of range NaN."""
    found = live & (rows >= 0) & (rows < table_rows)
    tile = load_tile(table, rows, cols, found & (cols < table.width)).to(tl.float32)
    return tl.where(live & ~found, float("nan"), tile), tl.where(found, rows, _NO_ROW)


@triton.jit(do_not_specialize=["count", "length", "sequences", "vocabulary", "max_positions", "padding_idx"])
def embed_forward(
    weight: Strided,
    position_table: Strided,
    ids: Strided,
    positions: Strided,
    offsets: Strided,
    out: Strided,
    words_read: tl.tensor,
    places_read: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    sequences: tl.tensor,
    vocabulary: tl.tensor,
    max_positions: tl.tensor,
    padding_idx: tl.tensor,
    scale: tl.tensor,
    dropout: Dropout,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """One program writes COLS columns of `dropout(scale * word + place)` for ROWS of the `count` tokens.

    `ids` and `positions` are [B, length]. For backward, it notes which row of each table each token read.
    """
    col_tiles = tl.cdiv(out.width, COLS)
    first_token = (tl.program_id(0) // col_tiles).to(tl.int64) * ROWS
    first_col = tl.program_id(0) % col_tiles * COLS
    tokens = first_token + tl.arange(0, ROWS)[:, None]
    cols = first_col + tl.arange(0, COLS)[None, :]
    live = tokens < count
    notes_rows = live & (first_col == 0)
    if offsets is not None:
        live &= tokens < tl.load(offsets.pointer + tl.cast(sequences, tl.int64) * offsets.col_stride)

    tile, rows = _look_up(weight, vocabulary, _load_indices(ids, tokens, length, live), cols, live)
    tile *= scale
    if words_read is not None:
        tl.store(words_read + tokens, tl.where(rows == padding_idx, _NO_ROW, rows), notes_rows)
    if position_table is not None:
        if positions is not None:
            rows = _load_indices(positions, tokens, length, live)
        elif offsets is not None:
            rows = tokens - _sequence_starts(offsets, sequences, tokens)
        else:
            rows = tokens % length
        places, rows = _look_up(position_table, max_positions, rows, cols, live)
        tile += places
        if places_read is not None:
            tl.store(places_read + tokens, rows, notes_rows)
    if dropout is not None:
        tile = drop(tile, keep_mask(dropout, 0, first_token + tl.arange(0, ROWS), first_col, COLS, False), dropout)
    store_tile(out, tokens, cols, (tokens < count) & (cols < out.width), tile)


@triton.jit
def _row_at(rows: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(rows + index, (index >= 0) & (index < count), other=_NO_ROW)


@triton.jit
def _sort_key(rows_read: tl.tensor, tokens: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Returns a token's row above its own index: keys are unique, and within a row keep the tokens' order."""
    return (_row_at(rows_read, tokens, count).to(tl.int64) << 32) | tokens


@triton.jit(do_not_specialize=["count"])
def embed_sort(
    rows_read: tl.tensor,
    sorted_rows: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """A stable sort of `rows_read` in one launch. One program places ROWS tokens, by counting those before each."""
    tokens = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    own = _sort_key(rows_read, tokens, count)
    before = tl.zeros((ROWS, COLS), tl.int32)
    for first in range(0, count, COLS):
        before += (_sort_key(rows_read, first + tl.arange(0, COLS), count)[None, :] < own[:, None]).to(tl.int32)
    slots = tl.sum(before, 1)
    tl.store(sorted_rows + slots, own >> 32, tokens < count)
    tl.store(order + slots, tokens, tokens < count)


@triton.jit
def _add_members(sums: tl.tensor, is_member: tl.tensor, grad: tl.tensor) -> tl.tensor:
    """Returns `sums + is_member @ grad`. As 0 x NaN is NaN, what is not finite goes apart, to spoil only its sum."""
    is_finite = tl.abs(grad) < float("inf")
    sums = tl.dot(is_member.to(grad.dtype), tl.where(is_finite, grad, 0.0).to(grad.dtype), sums, input_precision="ieee")
    spoilt = tl.dot(is_member.to(tl.float16), (~is_finite).to(tl.float16))
    return tl.where(spoilt > 0, float("nan"), sums)


@triton.jit(do_not_specialize=["count"])
def embed_backward(
    grad_out: Strided,
    sorted_rows: tl.tensor,
    order: tl.tensor,
    grad_table: Strided,
    count: tl.tensor,
    scale: tl.tensor,
    dropout: Dropout,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """One program takes the runs that begin among ROWS sorted tokens, and adds COLS columns of each to its table row.

    A matmul with a matrix of zeros and ones sums the runs. The last may go on for many tiles.
    """
    col_tiles = tl.cdiv(grad_out.width, COLS)
    first_slot = tl.program_id(0) // col_tiles * ROWS
    first_col = tl.program_id(0) % col_tiles * COLS
    cols = first_col + tl.arange(0, COLS)[None, :]
    slots = first_slot + tl.arange(0, ROWS)
    rows = _row_at(sorted_rows, slots, count)
    begins_run = (rows != _row_at(sorted_rows, slots - 1, count)) & (rows != _NO_ROW)
    last_row = tl.max(tl.where(begins_run, rows, -1))

    sums = tl.zeros((ROWS, COLS), tl.float32)
    while _row_at(sorted_rows, first_slot, count) <= last_row:
        slots = first_slot + tl.arange(0, ROWS)
        their_rows = _row_at(sorted_rows, slots, count)
        tokens = tl.load(order + slots, slots < count, other=0)
        grad = load_tile(grad_out, tokens[:, None], cols, (their_rows <= last_row)[:, None] & (cols < grad_out.width))
        if dropout is not None:  # its scale waits for the fp32 sums
            grad = tl.where(keep_mask(dropout, 0, tokens, first_col, COLS, False), grad, 0.0).to(grad.dtype)
        sums = _add_members(sums, rows[:, None] == their_rows[None, :], grad)
        first_slot += ROWS

    if dropout is not None:
        sums *= dropout.scale
    inside = begins_run[:, None] & (cols < grad_out.width)
    before = load_tile(grad_table, rows[:, None], cols, inside).to(tl.float32)
    store_tile(grad_table, rows[:, None], cols, inside, before + sums * scale)


def _indices(indices: Tensor | None, shape: torch.Size) -> Strided | None:
    """Returns the indices broadcast to `shape`, and seen as [B, L]."""
    if indices is None:
        return None
    return strided(indices.expand(shape).reshape(-1, shape[-1]), fixed_width=False, vectorise=False)


def forward(
    outputs: tuple[Tensor, Tensor | None, Tensor | None],
    inputs: EmbedInputs,
    options: EmbedOptions,
    *_allocation_options: object,
) -> None:
    out, words_read, places_read = outputs
    weight, position_table, ids, positions, cu_seqlens, seed = inputs
    count = ids.numel()
    width = weight.shape[1]
    if count == 0:
        return
    tile = tiles.for_embedding("embed_forward", runtime.gpu_of(out))
    max_positions = 0 if position_table is None else len(position_table)
    padding_idx = -1 if options.padding_idx is None else options.padding_idx
    sequences = 0 if cu_seqlens is None else len(cu_seqlens) - 1
    launch(
        embed_forward,
        runtime.ceil_div(count, tile.rows) * runtime.ceil_div(width, tile.cols),
        tile,
        out,
        strided(weight),
        strided(position_table),
        _indices(ids, ids.shape),
        _indices(positions, ids.shape),
        strided(cu_seqlens, fixed_width=False),
        strided(out.view(count, width)),
        words_read,
        places_read,
        count,
        ids.shape[-1],
        sequences,
        len(weight),
        max_positions,
        padding_idx,
        options.scale,
        dropout_for(options.dropout_p, seed),
        tile.rows,
        tile.cols,
    )


def sort(outputs: tuple[Tensor, Tensor], rows_read: Tensor) -> None:
    count = len(rows_read)
    tile = tiles.for_embedding("embed_sort", runtime.gpu_of(rows_read))
    programs = runtime.ceil_div(count, tile.rows)
    launch(embed_sort, programs, tile, rows_read, rows_read, *outputs, count, tile.rows, tile.cols)


def backward(
    _outputs: None,
    grad_table: Tensor,
    grad_out: Tensor,
    sorted_rows: Tensor,
    order: Tensor,
    seed: Tensor | None,
    scale: float,
    dropout_p: float,
) -> None:
    count, width = grad_out.shape
    tile = tiles.for_embedding("embed_backward", runtime.gpu_of(grad_out))
    launch(
        embed_backward,
        runtime.ceil_div(count, tile.rows) * runtime.ceil_div(width, tile.cols),
        tile,
        grad_out,
        strided(grad_out),
        sorted_rows,
        order,
        strided(grad_table),
        count,
        scale,
        dropout_for(dropout_p, seed),
        tile.rows,
        tile.cols,
    )
