"""Rotary positions (RoPE; Su et al., 2021) on queries and keys, after an optional RMSNorm of each head.

A row of a tile is one head of one token, held as two tiles: the first and the second feature of each pair. Features
beyond the rotary width are paired up too, and pass through.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.addressing import Strided, col_offset, constant, offset, strided
from fusedformer.kernels.calls import RopeOptions, RopeTables
from fusedformer.kernels.column_sums import partial_sums
from fusedformer.kernels.launching import runtime, tiles
from fusedformer.kernels.launching.launch import launch
from fusedformer.kernels.launching.runtime import contiguous

_PROGRAMS_PER_SM = 6  # of a backward pass that keeps partial sums: as many as its registers allow


class Angles(NamedTuple):
    """`cos` and `sin` are [B, L, pairs that rotate]."""

    cos: Strided
    sin: Strided
    interleaved: tl.constexpr


class Heads(NamedTuple):
    """The queries or the keys. The tensors are [B, L, count, D], and `target` may be `source`."""

    source: Strided  # forward: the input; backward: the incoming gradient
    target: Strided
    unnormed: Strided | None  # for the norm's backward pass: forward's input
    weight: tl.tensor | None
    weight_offset: tl.tensor
    eps: tl.tensor | None  # None without a norm
    count: tl.constexpr  # Triton 3.6 loses the type of a nested tuple unless a constant comes last


class Rows(NamedTuple):
    """Where a tile's rows lie. Each is a column vector."""

    batch: tl.tensor
    position: tl.tensor
    head: tl.tensor
    exists: tl.tensor


@triton.jit
def _locate(
    first_row: tl.tensor, tokens: tl.tensor, length: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr
) -> Rows:
    rows = first_row + tl.arange(0, ROWS)[:, None]
    token = rows // HEADS
    return Rows(token // length, token % length, rows % HEADS, token < tokens)


@triton.jit
def _row_starts(tensor: Strided, rows: Rows) -> tl.tensor:
    return tensor.pointer + offset(tensor, 0, rows.batch) + offset(tensor, 1, rows.position)


@triton.jit
def _half_split_columns(angles: Angles, WIDTH: tl.constexpr, PAIRS: tl.constexpr) -> tuple:
    """Returns the columns of each pair's features. A head's rotated part is cut in halves, and so is the rest."""
    pairs = tl.arange(0, PAIRS)[None, :]
    ROTATING: tl.constexpr = angles.cos.width
    rotates = pairs < ROTATING
    return tl.where(rotates, pairs, pairs + ROTATING), tl.where(rotates, pairs + ROTATING, pairs + WIDTH // 2)


@triton.jit
def _load_pairs(
    starts: tl.tensor, stride: tl.tensor, exists: tl.tensor, angles: Angles, WIDTH: tl.constexpr, PAIRS: tl.constexpr
) -> tuple:
    """Returns two fp32 tiles, from vectors of WIDTH features that begin at `starts`."""
    if angles.interleaved:
        cols = tl.arange(0, 2 * PAIRS)[None, :]
        both = tl.load(starts + cols.to(tl.int64) * stride, exists & (cols < WIDTH), other=0.0)
        first, second = tl.split(tl.reshape(both, (both.shape[0], PAIRS, 2)))
    else:
        first_cols, second_cols = _half_split_columns(angles, WIDTH, PAIRS)
        inside = exists & (tl.arange(0, PAIRS)[None, :] < WIDTH // 2)
        first = tl.load(starts + first_cols.to(tl.int64) * stride, inside, other=0.0)
        second = tl.load(starts + second_cols.to(tl.int64) * stride, inside, other=0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _store_pairs(
    starts: tl.tensor,
    stride: tl.tensor,
    exists: tl.tensor,
    angles: Angles,
    WIDTH: tl.constexpr,
    first: tl.tensor,
    second: tl.tensor,
) -> None:
    PAIRS: tl.constexpr = first.shape[1]
    if angles.interleaved:
        cols = tl.arange(0, 2 * PAIRS)[None, :]
        both = tl.reshape(tl.join(first, second), (first.shape[0], 2 * PAIRS))
        tl.store(starts + cols.to(tl.int64) * stride, both, exists & (cols < WIDTH))
    else:
        first_cols, second_cols = _half_split_columns(angles, WIDTH, PAIRS)
        inside = exists & (tl.arange(0, PAIRS)[None, :] < WIDTH // 2)
        tl.store(starts + first_cols.to(tl.int64) * stride, first, inside)
        tl.store(starts + second_cols.to(tl.int64) * stride, second, inside)


@triton.jit
def _load_heads(tensor: Strided, rows: Rows, angles: Angles, PAIRS: tl.constexpr) -> tuple:
    starts = _row_starts(tensor, rows) + offset(tensor, 2, rows.head)
    return _load_pairs(starts, tensor.col_stride, rows.exists, angles, tensor.width, PAIRS)


@triton.jit
def _store_heads(tensor: Strided, rows: Rows, angles: Angles, first: tl.tensor, second: tl.tensor) -> None:
    starts = _row_starts(tensor, rows) + offset(tensor, 2, rows.head)
    _store_pairs(starts, tensor.col_stride, rows.exists, angles, tensor.width, first, second)


@triton.jit
def _rotate(first: tl.tensor, second: tl.tensor, rows: Rows, angles: Angles, DIRECTION: tl.constexpr) -> tuple:
    """Rotate each pair by its angle, or with a DIRECTION of -1 back again."""
    pairs = tl.arange(0, first.shape[1])[None, :]
    rotates = pairs < angles.cos.width
    cos = tl.load(_row_starts(angles.cos, rows) + col_offset(angles.cos, pairs), rows.exists & rotates, other=0.0)
    sin = tl.load(_row_starts(angles.sin, rows) + col_offset(angles.sin, pairs), rows.exists & rotates, other=0.0)
    cos = cos.to(tl.float32)
    sin = sin.to(tl.float32) * DIRECTION
    return tl.where(rotates, first * cos - second * sin, first), tl.where(rotates, second * cos + first * sin, second)


@triton.jit
def _standardise(first: tl.tensor, second: tl.tensor, rows: Rows, heads: Heads) -> tuple:
    """Returns each head divided by its root mean square, and the reciprocal of that."""
    squares = tl.sum(first * first + second * second, 1, keep_dims=True)
    rstd = tl.where(rows.exists, tl.rsqrt(squares / heads.source.width + heads.eps), 0.0)
    return first * rstd, second * rstd, rstd


@triton.jit
def _times_weight(first: tl.tensor, second: tl.tensor, rows: Rows, heads: Heads, angles: Angles) -> tuple:
    if heads.weight is not None:
        # Loaded for every row, so that it arrives in the tile's layout and not through shared memory.
        starts = heads.weight + tl.zeros_like(rows.head)
        first_weight, second_weight = _load_pairs(starts, 1, rows.exists, angles, heads.source.width, first.shape[1])
        first *= first_weight + heads.weight_offset
        second *= second_weight + heads.weight_offset
    return first, second


@triton.jit
def _forward(heads: Heads, rows: Rows, angles: Angles, PAIRS: tl.constexpr) -> None:
    first, second = _load_heads(heads.source, rows, angles, PAIRS)
    if heads.eps is not None:
        first, second, _ = _standardise(first, second, rows, heads)
        first, second = _times_weight(first, second, rows, heads, angles)
    first, second = _rotate(first, second, rows, angles, 1)
    _store_heads(heads.target, rows, angles, first, second)


@triton.jit(do_not_specialize=["tokens", "length"])
def rope_forward(
    q: Heads,
    k: Heads,
    v: Strided,
    v_out: Strided,
    angles: Angles,
    tokens: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """One program normalises and rotates ROWS heads of `q` and ROWS of `k`, and copies ROWS of `v` if it is given."""
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    _forward(q, _locate(first_row, tokens, length, q.count, ROWS), angles, PAIRS)
    if first_row < tl.cast(tokens, tl.int64) * k.count:  # with GQA, most programs have no keys
        rows = _locate(first_row, tokens, length, k.count, ROWS)
        _forward(k, rows, angles, PAIRS)
        if v is not None:
            first, second = _load_heads(v, rows, angles, PAIRS)
            _store_heads(v_out, rows, angles, first, second)


@triton.jit
def _backward(
    heads: Heads,
    partials: tl.tensor,
    angles: Angles,
    tokens: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = heads.source.width
    program = tl.program_id(0).to(tl.int64)
    first_total = tl.zeros((ROWS, PAIRS), tl.float32)
    second_total = tl.zeros((ROWS, PAIRS), tl.float32)

    for first_row in range(program * ROWS, tl.cast(tokens, tl.int64) * heads.count, tl.num_programs(0) * ROWS):
        rows = _locate(first_row, tokens, length, heads.count, ROWS)
        grad_first, grad_second = _load_heads(heads.source, rows, angles, PAIRS)
        grad_first, grad_second = _rotate(grad_first, grad_second, rows, angles, -1)
        if heads.eps is not None:
            first, second = _load_heads(heads.unnormed, rows, angles, PAIRS)
            first, second, rstd = _standardise(first, second, rows, heads)
            first_total += grad_first * first
            second_total += grad_second * second
            # The gradient loses its component along the standardised head.
            grad_first, grad_second = _times_weight(grad_first, grad_second, rows, heads, angles)
            along = tl.sum(grad_first * first + grad_second * second, 1, keep_dims=True) / WIDTH
            grad_first = (grad_first - first * along) * rstd
            grad_second = (grad_second - second * along) * rstd
        _store_heads(heads.target, rows, angles, grad_first, grad_second)

    if partials is not None:
        first_sum = tl.sum(first_total, 0, keep_dims=True)
        second_sum = tl.sum(second_total, 0, keep_dims=True)
        _store_pairs(partials + program * WIDTH, 1, tl.full((1, 1), 1, tl.int1), angles, WIDTH, first_sum, second_sum)


@triton.jit(do_not_specialize=["tokens", "length"])
def rope_backward(
    q: Heads,
    k: Heads,
    q_partials: tl.tensor,
    k_partials: tl.tensor,
    angles: Angles,
    tokens: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """One program strides over tiles of ROWS heads. It rotates their gradients back, and takes them through the norm.

    It sums its heads' shares of each norm weight's gradient, and writes one row of each `partials`.
    """
    _backward(q, q_partials, angles, tokens, length, ROWS, PAIRS)
    _backward(k, k_partials, angles, tokens, length, ROWS, PAIRS)


def _by_token(heads: Tensor) -> Strided:
    """Returns padded [B, H, L, D] or packed [T, H, D] heads as [B, L, H, D]."""
    return strided(heads.transpose(1, 2) if heads.dim() == 4 else heads[None])


def _heads(
    source: Tensor, target: Tensor, unnormed: Tensor | None, weight: Tensor | None, offset: float, eps: float | None
) -> Heads:
    return Heads(
        _by_token(source),
        _by_token(target),
        None if unnormed is None else _by_token(unnormed),
        contiguous(weight),
        offset,
        eps,
        constant(source.shape[1]),
    )


def _common_arguments(
    kernel: str, q: Tensor, k: Tensor, tables: RopeTables, options: RopeOptions
) -> tuple[runtime.Tile, int, tuple]:
    """Returns the tile, how many of them cover q and k, and the arguments that both kernels end with."""
    batch, length = (q.shape[0], q.shape[2]) if q.dim() == 4 else (1, q.shape[0])
    is_normed = options.q_eps is not None or options.k_eps is not None
    tile = tiles.for_rope(kernel, runtime.gpu_of(q), q.element_size(), q.shape[-1], is_normed)
    cos = tables.cos.expand(batch, -1, -1)
    sin = tables.sin.expand(batch, -1, -1)
    angles = Angles(strided(cos), strided(sin), constant(options.interleaved))
    tile_count = runtime.ceil_div(batch * length * max(q.shape[1], k.shape[1]), tile.rows)
    return tile, tile_count, (angles, batch * length, length, tile.rows, tile.cols)


def forward(
    outputs: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    tables: RopeTables,
    options: RopeOptions,
    v: Tensor | None = None,
    v_out: Tensor | None = None,
) -> None:
    q_out, k_out = outputs
    tile, programs, last_arguments = _common_arguments("rope_forward", q, k, tables, options)
    queries = _heads(q, q_out, None, tables.q_weight, options.q_weight_offset, options.q_eps)
    keys = _heads(k, k_out, None, tables.k_weight, options.k_weight_offset, options.k_eps)
    values = (None, None) if v is None or v_out is None else (_by_token(v), _by_token(v_out))
    launch(rope_forward, programs, tile, q, queries, keys, *values, *last_arguments)


def forward_stacked(
    out: Tensor,
    stacked: Tensor,
    kv_heads: int,
    tables: RopeTables,
    options: RopeOptions,
) -> None:
    counts = stacked.shape[1] - 2 * kv_heads, kv_heads, kv_heads
    q, k, v = stacked.split(counts, 1)
    q_out, k_out, v_out = out.split(counts, 1)
    forward((q_out, k_out), q, k, tables, options, v, v_out)


def backward(
    outputs: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    grad_q_out: Tensor,
    grad_k_out: Tensor,
    q: Tensor | None,
    k: Tensor | None,
    tables: RopeTables,
    options: RopeOptions,
    *_allocation_options: object,
) -> None:
    grad_q, grad_k, grad_q_weight, grad_k_weight = outputs
    tile, programs, last_arguments = _common_arguments("rope_backward", grad_q, grad_k, tables, options)
    if grad_q_weight is not None or grad_k_weight is not None:
        programs = min(programs, _PROGRAMS_PER_SM * runtime.gpu_of(grad_q).sm_count)
    queries = _heads(grad_q_out, grad_q, q, tables.q_weight, options.q_weight_offset, options.q_eps)
    keys = _heads(grad_k_out, grad_k, k, tables.k_weight, options.k_weight_offset, options.k_eps)
    with partial_sums([grad_q_weight, grad_k_weight], programs) as partials:
        launch(rope_backward, programs, tile, grad_q, queries, keys, *partials, *last_arguments)


def backward_in_place(outputs: tuple[Tensor | None, Tensor | None], grad_q: Tensor, grad_k: Tensor, *rest: Any) -> None:
    backward((grad_q, grad_k, *outputs), grad_q, grad_k, *rest)
