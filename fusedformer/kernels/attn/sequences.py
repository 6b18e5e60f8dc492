"""Which sequence and rows a program works on, for padded and packed batches alike."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.addressing import Strided, col_offset, offset


class Tensors(NamedTuple):
    """A launch's operands. What it neither reads nor writes is None."""

    query_offsets: Any  # None for a padded batch
    key_offsets: Any
    q: Any
    k: Any
    v: Any
    out: Any
    # Row statistics: contiguous fp32, [B, H, Lq] or [H, Tq].
    lse: Any
    lse_rest: Any = None  # what rounding took from `lse`: under a large bias, the whole denominator
    delta: Any = None  # each row's sum of weight x its gradient, less the gradient of its `lse`
    grad_lse: Any = None
    grad_out: Any = None
    grad_q: Any = None
    grad_k: Any = None
    grad_v: Any = None
    # Triton 3.6 forgets the constants in nested tuples unless the outer tuple ends in a constant of its own.
    heads: tl.constexpr = None
    group: tl.constexpr = None  # query heads per key head


class Span(NamedTuple):
    """One sequence's queries, or its keys."""

    index: Any  # in the batch
    start: Any  # the first row in a packed tensor
    length: Any
    axis_length: Any  # of the tensor's row axis: the padded length, or all packed rows


class Head(NamedTuple):
    """One query head of one sequence."""

    queries: Any
    keys: Any
    index: Any


@triton.jit
def span_of(offsets: tl.tensor, index: tl.tensor, axis_length: tl.tensor) -> Span:
    start = tl.cast(0, tl.int32)
    length = axis_length
    if offsets is not None:
        start = tl.load(offsets + index)
        length = tl.load(offsets + index + 1) - start
    return Span(index, start, length, axis_length)


@triton.jit
def unused_rows(offsets: tl.tensor, batch_size: tl.tensor, axis_length: tl.tensor) -> Span:
    """The rows of a packed tensor that follow its last sequence."""
    start = tl.load(offsets + batch_size)
    tl.device_assert((start >= 0) & (start <= axis_length), "varlen_attention: cu_seqlens must end within the tensor")
    return Span(batch_size, start, axis_length - start, axis_length)


@triton.jit
def assert_valid(span: Span) -> None:
    ordered = (span.start >= 0) & (span.length >= 0) & ((span.index > 0) | (span.start == 0))
    inside = span.length <= span.axis_length - span.start
    tl.device_assert(ordered & inside, "varlen_attention: cu_seqlens must rise from 0 and stay within the tensor")


@triton.jit
def is_short(queries: Span, keys: Span, short_limit: tl.tensor) -> tl.tensor:
    """Whether a sequence is left to the kernels that take it whole, one program per head."""
    return tl.maximum(queries.length, keys.length) <= short_limit


@triton.jit
def _first_slot(t: Tensors, offsets: tl.tensor, index: tl.tensor, short_limit: tl.tensor, TILE: tl.constexpr) -> Any:
    """Slots number the tiles of the long packed sequences, with no table and no host read.

    A sequence gets a slot for each multiple of TILE that it spans, and a spare for its last, partial tile. Both
    bounds on the number of spares grow by at least one over a long sequence. `tile_slots` is the host's twin.
    """
    spanned = tl.load(t.query_offsets + index) // short_limit + tl.load(t.key_offsets + index) // short_limit
    return tl.load(offsets + index) // TILE + tl.minimum(index, spanned)


def tile_slots(rows: int, other_rows: int, batch_size: int, short_limit: int, tile: int) -> int:
    return rows // tile + min(batch_size, rows // short_limit + other_rows // short_limit)


@triton.jit
def find_tile(
    t: Tensors,
    offsets: tl.tensor,
    slot: tl.tensor,
    batch_size: tl.tensor,
    axis_length: tl.tensor,
    short_limit: tl.tensor,
    TILE: tl.constexpr,
) -> tuple:
    """A slot's sequence and the first row of its tile, which for a spare slot may lie past the end."""
    if offsets is None:
        tiles = tl.cdiv(axis_length, TILE)
        index, tile = slot // tiles, slot % tiles
    else:
        index, beyond = tl.cast(0, tl.int32), batch_size
        while index + 1 < beyond:
            middle = (index + beyond) // 2
            reached = _first_slot(t, offsets, middle, short_limit, TILE) <= slot
            index, beyond = tl.where(reached, middle, index), tl.where(reached, beyond, middle)
        tile = slot - _first_slot(t, offsets, index, short_limit, TILE)
    return index, tile * TILE


@triton.jit
def _row_pointers(tensor: Strided, span: Span, head: tl.tensor, first: tl.tensor, ROWS: tl.constexpr) -> tuple:
    """Pointers to ROWS rows of one head, and which columns exist. Only a scalar depends on `first`."""
    BLOCK: tl.constexpr = tensor.block
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    if len(tensor.outer_strides) == 2:  # packed: [T, H, D]
        corner = offset(tensor, 0, span.start + first)
        within = offset(tensor, 0, rows)
    else:
        corner = offset(tensor, 0, span.index) + offset(tensor, 2, first)
        within = offset(tensor, 2, rows)
    corner += offset(tensor, 1, head)
    return tensor.pointer + corner + (within + col_offset(tensor, cols)), cols < tensor.width


@triton.jit
def rows_inside(span: Span, first: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.arange(0, ROWS) < span.length - first


@triton.jit
def load_rows(tensor: Strided, span: Span, head: tl.tensor, first: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """A tile of rows. Those not `wanted` read as zeros, since a weight of 0 would not cancel a NaN."""
    pointers, cols_inside = _row_pointers(tensor, span, head, first, wanted.shape[0])
    return tl.load(pointers, wanted[:, None] & cols_inside, other=0.0)


@triton.jit
def store_rows(tensor: Strided, span: Span, head: tl.tensor, first: tl.tensor, tile: tl.tensor) -> None:
    pointers, cols_inside = _row_pointers(tensor, span, head, first, tile.shape[0])
    tl.store(pointers, tile, rows_inside(span, first, tile.shape[0])[:, None] & cols_inside)


@triton.jit
def zero_rows(tensor: Strided, ROWS: tl.constexpr) -> tl.tensor:
    """An fp32 accumulator as wide as the tensor's tiles."""
    BLOCK: tl.constexpr = tensor.block
    return tl.zeros((ROWS, BLOCK), tl.float32)


@triton.jit
def clear_rows(
    tensor: Strided, unused: Span, head: tl.tensor, share: tl.tensor, shares: tl.tensor, ROWS: tl.constexpr
) -> None:
    """Zero one of `shares` interleaved parts of a head's unused rows."""
    if tensor is not None:
        for first in range(share * ROWS, unused.length, shares * ROWS):
            store_rows(tensor, unused, head, first, zero_rows(tensor, ROWS))


@triton.jit
def _statistic_pointers(
    statistic: tl.tensor, t: Tensors, head: Head, first: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    plane = tl.cast(head.index, tl.int64)
    if t.query_offsets is None:
        plane += tl.cast(head.queries.index, tl.int64) * t.heads
    return statistic + (plane * head.queries.axis_length + head.queries.start + first) + tl.arange(0, ROWS)


@triton.jit
def load_statistic(
    statistic: tl.tensor, t: Tensors, head: Head, first: tl.tensor, ROWS: tl.constexpr, OTHER: tl.constexpr = 0.0
) -> tl.tensor:
    """`lse` or another row statistic; OTHER past the end, or if the statistic is None."""
    values = tl.full((ROWS,), OTHER, tl.float32)
    if statistic is not None:
        pointers = _statistic_pointers(statistic, t, head, first, ROWS)
        values = tl.load(pointers, rows_inside(head.queries, first, ROWS), other=OTHER)
    return values


@triton.jit
def store_statistic(statistic: tl.tensor, t: Tensors, head: Head, first: tl.tensor, values: tl.tensor) -> None:
    if statistic is not None:
        pointers = _statistic_pointers(statistic, t, head, first, values.shape[0])
        tl.store(pointers, values, rows_inside(head.queries, first, values.shape[0]))
