"""Which program does which tile. The host never reads a packed batch's offsets, so programs find out themselves.

`sizes` is (B, query_count, key_count), where a packed batch counts all its rows. `done_up_to` is the length up to
which earlier launches have done the sequences; it is -1 in the first launch, which also zeroes the unused rows.
"""

import triton
import triton.language as tl

from fusedformer.kernels.addressing import Strided
from fusedformer.kernels.attn.scores import Scoring
from fusedformer.kernels.attn.sequences import (
    Head,
    Sequence,
    Span,
    Tensors,
    require,
    span_of,
    store_per_query,
    store_rows,
    store_statistics,
    zero_rows,
)
from fusedformer.kernels.launching.runtime import ceil_div

# The arguments for whose values no kernel is compiled anew.
UNSPECIALISED = ["batch_size", "query_count", "key_count", "done_up_to", "long_programs"]
_SEQUENCES_PER_SCAN = tl.constexpr(256)
_ROWS_PER_CLEAR = tl.constexpr(16)


@triton.jit
def sequence_at(t: Tensors, sizes: tl.tuple, index: tl.tensor) -> Sequence:
    return Sequence(span_of(t.query_offsets, index, sizes[1]), span_of(t.key_offsets, index, sizes[2]))


@triton.jit
def longer_side(sequence: Sequence) -> tl.tensor:
    return tl.maximum(sequence.queries.length, sequence.keys.length)


def tile_slots(batch_size: int, rows: int, tile: int, packed: bool) -> int:
    """Returns how many slots `find_tile` numbers."""
    return rows // tile + batch_size if packed else batch_size * ceil_div(rows, tile)


@triton.jit
def find_tile(t: Tensors, sizes: tl.tuple, slot: tl.tensor, TILE: tl.constexpr, OF_KEYS: tl.constexpr) -> tuple:
    """Returns a slot's sequence, and the first query (or key) of its tile.

    A packed sequence has a slot for each multiple of TILE that it spans and one more, which may lie past its end.
    """
    offsets = t.key_offsets if OF_KEYS else t.query_offsets
    if t.query_offsets is None:
        tiles = tl.cdiv(sizes[2] if OF_KEYS else sizes[1], TILE)
        index = slot // tiles
        tile = slot % tiles
    else:
        index = tl.cast(0, tl.int32)
        beyond = sizes[0]
        while index + 1 < beyond:
            middle = (index + beyond) // 2
            reached = tl.load(offsets + middle) // TILE + middle <= slot
            index = tl.where(reached, middle, index)
            beyond = tl.where(reached, beyond, middle)
        tile = slot - (tl.load(offsets + index) // TILE + index)
    return sequence_at(t, sizes, index), tile * TILE


@triton.jit
def _lengths(offsets: tl.tensor, indices: tl.tensor, batch_size: tl.tensor) -> tl.tensor:
    return tl.load(offsets + indices + 1, indices < batch_size, 0) - tl.load(offsets + indices, indices < batch_size, 0)


@triton.jit
def share_long_tiles(
    work: tl.constexpr,
    t: Tensors,
    scoring: Scoring,
    sizes: tl.tuple,
    long_programs: tl.tensor,
    JOBS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The first `long_programs` programs share out the packed sequences that exceed one tile.

    Each tile of those has JOBS jobs: `work(t, sequence, job, first_row, scoring, TILE, STEP)`. Where long sequences
    are rare, `find_tile` would start thousands of programs only to find that they have nothing to do.
    """
    next_job = tl.program_id(0)
    # Addresses hoisted out of these loops would take registers from every program of the launch.
    for first in tl.range(0, sizes[0], _SEQUENCES_PER_SCAN, num_stages=1, disable_licm=True):
        indices = first + tl.arange(0, _SEQUENCES_PER_SCAN)
        lengths = tl.maximum(_lengths(t.query_offsets, indices, sizes[0]), _lengths(t.key_offsets, indices, sizes[0]))
        tiles = tl.where(lengths > TILE, tl.cdiv(lengths, TILE), 0)
        ends = tl.cumsum(tiles)
        job_count = tl.sum(tiles) * JOBS
        for job in tl.range(next_job, job_count, long_programs, num_stages=1, disable_licm=True):
            is_before = ends <= job // JOBS
            index = tl.minimum(first + tl.sum(is_before.to(tl.int32)), sizes[0] - 1)  # bad offsets could overflow
            tile = job // JOBS - tl.sum(tl.where(is_before, tiles, 0))
            work(t, sequence_at(t, sizes, index), job % JOBS, tl.maximum(tile * TILE, 0), scoring, TILE, STEP)
            next_job += long_programs
        next_job -= job_count


@triton.jit
def _unused_rows(offsets: tl.tensor, batch_size: tl.tensor, axis_length: tl.tensor) -> Span:
    """Returns the rows of a packed tensor that follow its last sequence."""
    start = tl.load(offsets + batch_size)
    require((start >= 0) & (start <= axis_length), "varlen_attention: cu_seqlens must end within the tensor")
    return Span(batch_size, start, axis_length - start, axis_length)


@triton.jit
def _clear(tensor: Strided, unused: Span, HEADS: tl.constexpr) -> None:
    """Zero this program's share of the unused rows."""
    if tensor is not None:
        for index in range(tl.program_id(0), tl.cdiv(unused.length, _ROWS_PER_CLEAR) * HEADS, tl.num_programs(0)):
            first = index // HEADS * _ROWS_PER_CLEAR
            store_rows(tensor, unused, index % HEADS, first, zero_rows(tensor, _ROWS_PER_CLEAR))


@triton.jit
def clear_unused_outputs(t: Tensors, sizes: tl.tuple, done_up_to: tl.tensor) -> None:
    if t.query_offsets is not None and done_up_to < 0:
        unused = _unused_rows(t.query_offsets, sizes[0], sizes[1])
        _clear(t.out, unused, t.heads)
        for index in range(tl.program_id(0), tl.cdiv(unused.length, _ROWS_PER_CLEAR) * t.heads, tl.num_programs(0)):
            head = Head(unused, unused, index % t.heads)
            first = index // t.heads * _ROWS_PER_CLEAR
            nothing = tl.full((_ROWS_PER_CLEAR,), -float("inf"), tl.float32)
            store_per_query(t.lse, t, head, first, nothing)
            store_statistics(t, head, first, (nothing, -nothing))


@triton.jit
def clear_unused_gradients(t: Tensors, sizes: tl.tuple, done_up_to: tl.tensor) -> None:
    if t.query_offsets is not None and done_up_to < 0:
        _clear(t.grad_q, _unused_rows(t.query_offsets, sizes[0], sizes[1]), t.heads)
        unused_keys = _unused_rows(t.key_offsets, sizes[0], sizes[2])
        _clear(t.grad_k, unused_keys, t.heads // t.group)
        _clear(t.grad_v, unused_keys, t.heads // t.group)
