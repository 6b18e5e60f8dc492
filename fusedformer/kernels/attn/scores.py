"""Scores and their visibility, for every attention kernel: per element, and per tile for skipping."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.activations import tanh
from fusedformer.kernels.addressing import Strided, col_offset, offset
from fusedformer.kernels.attn.sequences import Head, Span, Tensors, load_rows, rows_inside
from fusedformer.kernels.dropout import Dropout, keep_mask


class Scoring(NamedTuple):
    """How q k^T becomes weights. An absent feature is None."""

    scale: tl.tensor
    left: tl.tensor | None
    right: tl.tensor | None
    softcap: tl.tensor | None
    key_mask: tl.tensor | None = None  # contiguous [B, Lk]
    mask: Strided | None = None  # [B, H, Lq, Lk], by strides of 0 where it broadcasts
    bias: Strided | None = None
    position_bias: Strided | None = None  # [H, 2R + 1]
    sinks: tl.tensor | None = None  # contiguous [H]
    dropout: Dropout | None = None
    bottom_right: tl.constexpr = None  # last, as in `Tensors`
    precision: tl.constexpr = None


class Keys(NamedTuple):
    """A tile of keys and values. Those not `visible` are zeros."""

    k: tl.tensor
    v: tl.tensor
    visible: tl.tensor
    first: tl.tensor  # its place in the sequence


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, scoring: Scoring, accumulator: tl.tensor = None) -> tl.tensor:
    """Returns accumulator + a @ b in fp32, with `a` first rounded to the dtype of `b`."""
    PRECISION: tl.constexpr = scoring.precision
    return tl.dot(a.to(b.dtype), b, accumulator, input_precision=PRECISION)


@triton.jit
def diagonal(head: Head, scoring: Scoring) -> tl.tensor:
    """Returns the key at query 0's own position."""
    key = tl.cast(0, tl.int32)
    if scoring.bottom_right:
        key = head.keys.length - head.queries.length
    return key


@triton.jit
def visible_keys(keys: Span, first: tl.tensor, scoring: Scoring, KEYS: tl.constexpr, EDGE: tl.constexpr) -> tl.tensor:
    """Returns which of KEYS keys exist and pass the key mask. Away from an EDGE they all do."""
    visible = tl.full((KEYS,), True, tl.int1)
    if EDGE:
        visible = rows_inside(keys, first, KEYS)
        if scoring.key_mask is not None:
            row = scoring.key_mask + tl.cast(keys.index, tl.int64) * keys.axis_length
            visible = tl.load(row + first + tl.arange(0, KEYS), visible, other=0) != 0
    return visible


@triton.jit
def load_keys(
    t: Tensors,
    span: Span,
    kv_head: tl.tensor,
    first: tl.tensor,
    scoring: Scoring,
    KEYS: tl.constexpr,
    EDGE: tl.constexpr,
) -> Keys:
    visible = visible_keys(span, first, scoring, KEYS, EDGE)
    k = load_rows(t.k, span, kv_head, first, visible)
    v = load_rows(t.v, span, kv_head, first, visible)
    return Keys(k, v, visible, first)


@triton.jit
def in_window(rows: tl.tensor, cols: tl.tensor, head: Head, scoring: Scoring) -> tl.tensor:
    own_position = rows + diagonal(head, scoring)
    visible = rows >= 0
    if scoring.left is not None:
        visible = visible & (cols >= own_position - scoring.left)
    if scoring.right is not None:
        visible = visible & (cols <= own_position + scoring.right)
    return visible


@triton.jit
def _load_pairs(tensor: Strided, rows: tl.tensor, cols: tl.tensor, head: Head) -> tl.tensor:
    """Returns a tile of the mask or the bias."""
    plane = tensor.pointer + (offset(tensor, 0, head.queries.index) + offset(tensor, 1, head.index))
    key_count = tl.cdiv(head.keys.length, tensor.unit) * tensor.unit  # its rows are padded to whole vectors
    inside = (rows < head.queries.length) & (cols < key_count)
    return tl.load(plane + offset(tensor, 2, rows) + col_offset(tensor, cols), inside, other=0)


@triton.jit
def _bias_by_position(table: Strided, rows: tl.tensor, cols: tl.tensor, head: Head, scoring: Scoring) -> tl.tensor:
    RADIUS: tl.constexpr = table.width // 2
    ahead = tl.minimum(tl.maximum(cols - rows - diagonal(head, scoring), -RADIUS), RADIUS)
    return tl.load(table.pointer + offset(table, 0, head.index) + col_offset(table, ahead + RADIUS))


@triton.jit
def score_unit(scoring: Scoring) -> tl.tensor:
    """Returns the factor that `score` leaves out: where it can, the scale is folded into the exponent."""
    unit = tl.cast(1.0, tl.float32)
    if scoring.softcap is None and scoring.bias is None and scoring.position_bias is None:
        unit = tl.cast(scoring.scale, tl.float32)
    return unit


@triton.jit
def score(
    qk: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    key_is_visible: tl.tensor,
    head: Head,
    scoring: Scoring,
    EDGE: tl.constexpr,
) -> tuple:
    """Returns a tile's scores, -inf where hidden, and the soft cap's derivative.

    `rows` (queries), `cols` (keys) and `key_is_visible` broadcast to the tile, which may lie either way round.
    Only a tile at an EDGE is checked against the window, the key mask and the sequence's end.
    """
    scores = qk
    slope = 1.0
    if scoring.softcap is not None:
        squashed = tanh(qk * (scoring.scale / scoring.softcap))
        scores = squashed * scoring.softcap
        slope = 1 - squashed * squashed
    elif scoring.bias is not None or scoring.position_bias is not None:
        scores = qk * scoring.scale
    if scoring.bias is not None:
        scores += _load_pairs(scoring.bias, rows, cols, head).to(tl.float32)
    if scoring.position_bias is not None:
        scores += _bias_by_position(scoring.position_bias, rows, cols, head, scoring).to(tl.float32)

    visible = tl.full(qk.shape, True, tl.int1)
    if EDGE:
        visible = visible & key_is_visible & in_window(rows, cols, head, scoring)
    if scoring.mask is not None:
        visible = visible & (_load_pairs(scoring.mask, rows, cols, head) != 0)
    return tl.where(visible, scores, -float("inf")), slope


@triton.jit
def score_tile(q: tl.tensor, rows: tl.tensor, keys: Keys, head: Head, scoring: Scoring, EDGE: tl.constexpr) -> tuple:
    """Returns `score` for a [queries, keys] tile."""
    cols = keys.first + tl.arange(0, keys.k.shape[0])
    qk = dot(q, tl.trans(keys.k), scoring)
    return score(qk, rows[:, None], cols[None, :], keys.visible[None, :], head, scoring, EDGE)


@triton.jit
def kept_weights(
    t: Tensors, head: Head, rows: tl.tensor, first_key: tl.tensor, scoring: Scoring, KEYS: tl.constexpr
) -> tl.tensor:
    """Returns the [rows, KEYS] dropout mask. It follows places in the sequence, so packing does not change it."""
    return keep_mask(scoring.dropout, head.queries.index * t.heads + head.index, rows, first_key, KEYS, True)
