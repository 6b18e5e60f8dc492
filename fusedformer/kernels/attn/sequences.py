"""A sequence's rows and their softmax statistics, in padded and packed tensors alike."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.addressing import Strided, col_offset, offset

_INFINITY_BITS = tl.constexpr(0x7F80_0000)


class Tensors(NamedTuple):
    """A launch's operands. What it neither reads nor writes is None."""

    query_offsets: tl.tensor | None  # None for a padded batch
    key_offsets: tl.tensor | None
    q: Strided
    k: Strided
    v: Strided
    out: Strided
    # One value for each query: contiguous, [B, H, Lq] or [H, Tq].
    statistics: tl.tensor  # see `store_statistics`
    lse: tl.tensor | None = None
    delta: tl.tensor | None = None  # each row's sum of weight x its gradient, less the gradient of its `lse`
    grad_lse: tl.tensor | None = None
    grad_out: Strided | None = None
    grad_q: Strided | None = None
    grad_k: Strided | None = None
    grad_v: Strided | None = None
    # Triton 3.6 forgets the constants in nested tuples unless the outer tuple ends in a constant of its own.
    heads: tl.constexpr = None
    group: tl.constexpr = None  # query heads per key head


class Span(NamedTuple):
    """One sequence's queries, or its keys."""

    index: tl.tensor  # in the batch
    start: tl.tensor  # the first row in a packed tensor
    length: tl.tensor
    axis_length: tl.tensor  # of the tensor's row axis: the padded length, or all packed rows


class Sequence(NamedTuple):
    queries: Span
    keys: Span


class Head(NamedTuple):
    """One query head of one sequence."""

    queries: Span
    keys: Span
    index: tl.tensor


@triton.constexpr_function
def _trap(message: str) -> str:
    return f"{'s_trap 2' if tl.target_info.is_hip() else 'trap'}; // $0 {message}"


@triton.jit
def require(condition: tl.tensor, MESSAGE: tl.constexpr) -> None:
    """Stop the kernel unless `condition` holds. With TRITON_DEBUG=1, print the message first.

    An assertion calls a function, and in a kernel with a call ptxas serialises the tensor core instructions.
    """
    if not condition:
        tl.device_assert(condition, MESSAGE)
        tl.inline_asm_elementwise(_trap(MESSAGE), "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def span_of(offsets: tl.tensor, index: tl.tensor, axis_length: tl.tensor) -> Span:
    start = tl.cast(0, tl.int32)
    length = axis_length
    if offsets is not None:
        start = tl.load(offsets + index)
        end = tl.load(offsets + index + 1)
        is_valid = (start >= 0) & (start <= end) & (end <= axis_length) & ((index > 0) | (start == 0))
        require(is_valid, "varlen_attention: cu_seqlens must rise from 0 and stay within the tensor")
        length = end - start
    return Span(index, start, length, axis_length)


@triton.jit
def _row_pointers(tensor: Strided, span: Span, head: tl.tensor, first: tl.tensor, ROWS: tl.constexpr) -> tuple:
    """Returns pointers to ROWS rows of one head, and which columns exist. Only a scalar depends on `first`."""
    BLOCK: tl.constexpr = tensor.block
    rows = tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, BLOCK)[None, :]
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
    """Returns a tile of rows. Those not `wanted` read as zeros, since a weight of 0 would not cancel a NaN."""
    pointers, cols_inside = _row_pointers(tensor, span, head, first, wanted.shape[0])
    return tl.load(pointers, wanted[:, None] & cols_inside, other=0.0)


@triton.jit
def store_rows(tensor: Strided, span: Span, head: tl.tensor, first: tl.tensor, tile: tl.tensor) -> None:
    pointers, cols_inside = _row_pointers(tensor, span, head, first, tile.shape[0])
    tl.store(pointers, tile, rows_inside(span, first, tile.shape[0])[:, None] & cols_inside)


@triton.jit
def zero_rows(tensor: Strided, ROWS: tl.constexpr) -> tl.tensor:
    """Returns an fp32 accumulator as wide as the tensor's tiles."""
    BLOCK: tl.constexpr = tensor.block
    return tl.zeros((ROWS, BLOCK), tl.float32)


@triton.jit
def _per_query(values: tl.tensor, t: Tensors, head: Head, first: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    plane = tl.cast(head.index, tl.int64)
    if t.query_offsets is None:
        plane += tl.cast(head.queries.index, tl.int64) * t.heads
    return values + (plane * head.queries.axis_length + head.queries.start + first) + tl.arange(0, ROWS)


@triton.jit
def load_per_query(
    values: tl.tensor, t: Tensors, head: Head, first: tl.tensor, ROWS: tl.constexpr, PAST_THE_END: tl.constexpr = 0
) -> tl.tensor:
    return tl.load(_per_query(values, t, head, first, ROWS), rows_inside(head.queries, first, ROWS), PAST_THE_END)


@triton.jit
def store_per_query(values: tl.tensor, t: Tensors, head: Head, first: tl.tensor, tile: tl.tensor) -> None:
    if values is not None:
        ROWS: tl.constexpr = tile.shape[0]
        tl.store(_per_query(values, t, head, first, ROWS), tile, rows_inside(head.queries, first, ROWS))


@triton.jit
def store_statistics(t: Tensors, head: Head, first: tl.tensor, statistics: tl.tuple) -> None:
    """Store each query's largest score and the log2 of its softmax denominator.

    They stay apart because at large scores their sum, the logsumexp, rounds the denominator away. They share an
    int64 so that the backward loops read both with one instruction.
    """
    row_max, log2_denominator = statistics
    low = row_max.to(tl.uint32, bitcast=True)
    high = log2_denominator.to(tl.int32, bitcast=True)
    store_per_query(t.statistics, t, head, first, low.to(tl.int64) | (high.to(tl.int64) << 32))


@triton.jit
def load_statistics(t: Tensors, head: Head, first: tl.tensor, ROWS: tl.constexpr) -> tuple:
    """Returns (row_max, log2_denominator). A row past the end has an infinite denominator, and so no weights."""
    both = load_per_query(t.statistics, t, head, first, ROWS, _INFINITY_BITS << 32)
    row_max = both.to(tl.int32).to(tl.float32, bitcast=True)
    log2_denominator = (both >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    return row_max, log2_denominator
