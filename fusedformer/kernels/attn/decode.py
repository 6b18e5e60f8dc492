"""A few queries against a KV cache whose used lengths live on the device.

A long cache is split across programs, as in Flash-Decoding (Dao, Haziza, Massa and Sizov, 2023).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.activations import LOG2_E
from fusedformer.kernels.addressing import Strided, col_offset, offset, strided
from fusedformer.kernels.attn.interface import Options
from fusedformer.kernels.attn.launchers import scoring_for
from fusedformer.kernels.attn.scores import Keys, Scoring, diagonal, dot, score, score_tile
from fusedformer.kernels.attn.sequences import Head, span_of
from fusedformer.kernels.attn.softmax import add_tile, finish_softmax, finite, start_softmax
from fusedformer.kernels.attn.tiling import tile_for
from fusedformer.kernels.launching import runtime
from fusedformer.kernels.launching.launch import dot_precision, launch

_MOST_SPLITS = tl.constexpr(32)
_FEWEST_KEYS_PER_SPLIT = 256
_NEW_KEYS = tl.constexpr(16)  # the narrowest tile that tensor cores take


@triton.jit
def _gather_pointers(tensor: Strided, batch: tl.tensor, heads: tl.tensor, rows: tl.tensor) -> tuple:
    """Returns pointers to `tensor[batch, heads, rows]`, where any index may be a vector, and which columns exist."""
    BLOCK: tl.constexpr = tensor.block
    cols = tl.arange(0, BLOCK)[None, :]
    starts = offset(tensor, 0, batch) + offset(tensor, 1, heads) + offset(tensor, 2, rows)
    return tensor.pointer + starts[:, None] + col_offset(tensor, cols), cols < tensor.width


@triton.jit
def _gather(tensor: Strided, batch: tl.tensor, heads: tl.tensor, rows: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    pointers, cols_inside = _gather_pointers(tensor, batch, heads, rows)
    return tl.load(pointers, wanted[:, None] & cols_inside, other=0.0)


@triton.jit
def _scatter(
    tensor: Strided, batch: tl.tensor, heads: tl.tensor, rows: tl.tensor, wanted: tl.tensor, tile: tl.tensor
) -> None:
    pointers, cols_inside = _gather_pointers(tensor, batch, heads, rows)
    tl.store(pointers, tile, wanted[:, None] & cols_inside)


@triton.jit(do_not_specialize=["query_count", "cache_rows", "capacity", "splits"])
def attention_decode(
    q: Strided,
    k: Strided,
    v: Strided,
    new_k: Strided,
    new_v: Strided,
    lengths: tl.tensor,
    ancestors: Strided,
    out: Strided,
    partial_lse: tl.tensor,
    query_count: tl.tensor,
    cache_rows: tl.tensor,
    capacity: tl.tensor,
    splits: tl.tensor,
    scoring: Scoring,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program reads one of `splits` parts of a key head's cache, for all the query heads that share it.

    A tile's rows are (query head, query) pairs. With several parts, `out` is [B * splits, H, Lq, Dv] and the
    parts' logsumexps go to `partial_lse`. The last Lq keys and values come from `new_k` and `new_v`, if there are
    any, and one program copies them into the cache. A length or an ancestor out of range gives NaN.
    """
    row_tiles = tl.cdiv(GROUP * query_count, ROWS)
    pairs = tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)
    kv_head = tl.program_id(0) // row_tiles % KV_HEADS
    part = tl.program_id(0) // row_tiles // KV_HEADS
    index = part // splits
    split = part % splits
    heads = kv_head * GROUP + pairs // query_count
    rows = pairs % query_count
    rows_inside = pairs < GROUP * query_count

    length = tl.load(lengths + index)
    length_is_valid = (length >= 0) & (length <= capacity)
    length = tl.where(length_is_valid, length, 0).to(tl.int32)
    head = Head(span_of(None, index, query_count), span_of(None, index, length), kv_head)
    cached = length if new_k is None else tl.maximum(length - query_count, 0)
    start = tl.cast(0, tl.int32)
    if scoring.left is not None:
        start = tl.maximum(diagonal(head, scoring) - scoring.left, 0)
    share = tl.cdiv(cached - start, splits * KEYS) * KEYS
    start += split * share

    queries = _gather(q, index, heads, rows, rows_inside)
    state = start_softmax(v, heads, scoring, ROWS)
    if new_k is not None and split == 0:
        for first_key in range(cached, length, _NEW_KEYS):
            cols = first_key + tl.arange(0, _NEW_KEYS)
            visible = cols < length
            sources = cols - (length - query_count)
            keys = Keys(
                _gather(new_k, index, kv_head, sources, visible),
                _gather(new_v, index, kv_head, sources, visible),
                visible,
                first_key,
            )
            if tl.program_id(0) % row_tiles == 0:
                _scatter(k, index, kv_head, cols, visible, keys.k)
                _scatter(v, index, kv_head, cols, visible, keys.v)
            state = add_tile(state, score_tile(queries, rows, keys, head, scoring, True)[0], keys.v, None, scoring)
    for first_key in range(start, tl.minimum(start + share, cached), KEYS):
        cols = first_key + tl.arange(0, KEYS)
        visible = cols < cached
        owners = index
        if ancestors is not None:
            owners = tl.load(ancestors.pointer + offset(ancestors, 0, index) + col_offset(ancestors, cols), visible, 0)
        owned = (owners >= 0) & (owners < cache_rows)
        qk = dot(queries, tl.trans(_gather(k, owners, kv_head, cols, visible & owned)), scoring)
        qk = tl.where((owned | ~visible)[None, :], qk, float("nan"))
        scores, _ = score(qk, rows[:, None], cols[None, :], visible[None, :], head, scoring, True)
        state = add_tile(state, scores, _gather(v, owners, kv_head, cols, visible & owned), None, scoring)

    result, lse = finish_softmax(state, scoring)
    _scatter(out, part, heads, rows, rows_inside, tl.where(length_is_valid, result, float("nan")))
    if partial_lse is not None:
        tl.store(partial_lse + (part.to(tl.int64) * KV_HEADS * GROUP + heads) * query_count + rows, lse, rows_inside)


@triton.jit(do_not_specialize=["query_count", "splits"])
def attention_decode_merge(
    partial_out: Strided,
    partial_lse: tl.tensor,
    out: Strided,
    query_count: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    """One program weighs one query's partial outputs by their shares of the softmax denominator."""
    row = tl.program_id(0) % query_count
    head = tl.program_id(0) // query_count % HEADS
    index = tl.program_id(0) // query_count // HEADS
    present = tl.arange(0, _MOST_SPLITS) < splits
    parts = index.to(tl.int64) * splits + tl.arange(0, _MOST_SPLITS)
    lse = tl.load(partial_lse + (parts * HEADS + head) * query_count + row, present, other=-float("inf"))
    shares = tl.exp2((lse - finite(tl.max(lse))) * LOG2_E)
    total = tl.sum(shares)
    merged = tl.sum(_gather(partial_out, parts, head, row, present) * shares[:, None], 0)
    pointers, cols_inside = _gather_pointers(out, index, head, row + tl.arange(0, 1))
    tl.store(pointers, merged[None, :] / tl.where(total == 0, 1.0, total), cols_inside)


def forward(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    ancestors: Tensor | None,
    options: Options,
    new_k: Tensor | None = None,
    new_v: Tensor | None = None,
) -> None:
    batch_size, heads, query_count, _ = q.shape
    cache_rows, kv_heads, capacity, _ = k.shape
    gpu = runtime.gpu_of(q)
    tile = tile_for("attention_decode", gpu, q.element_size(), max(q.shape[3], v.shape[3]))
    programs = batch_size * kv_heads * runtime.ceil_div(heads // kv_heads * query_count, tile.rows)
    if programs == 0:
        return
    splits = max(min(2 * gpu.sm_count // programs, capacity // _FEWEST_KEYS_PER_SPLIT, _MOST_SPLITS.value), 1)

    partial_out = out
    partial_lse = None
    if splits > 1:
        partial_out = runtime.empty((batch_size * splits, *out.shape[1:]), q, torch.float32)
        partial_lse = runtime.empty(partial_out.shape[:3], partial_out)
    launch(
        attention_decode,
        programs * splits,
        tile,
        q,
        strided(q),
        strided(k),
        strided(v),
        strided(new_k),
        strided(new_v),
        lengths,
        strided(ancestors, fixed_width=False, vectorise=False),
        strided(partial_out),
        partial_lse,
        query_count,
        cache_rows,
        capacity,
        splits,
        scoring_for(options, dot_precision(q.dtype)),
        kv_heads,
        heads // kv_heads,
        tile.rows,
        tile.cols,
    )
    if splits > 1:
        launch(
            attention_decode_merge,
            batch_size * heads * query_count,
            runtime.Tile(1, _MOST_SPLITS.value, warps=4),
            q,
            strided(partial_out),
            partial_lse,
            strided(out),
            query_count,
            splits,
            heads,
        )
