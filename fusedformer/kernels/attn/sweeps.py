"""Loops over the tiles that a resident tile, which stays in registers, can see.

Hidden tiles are skipped, and only edge tiles pay for masking. A step is a jit function
`(state, resident, t, head, first, scoring, STEP, EDGE) -> state`.
"""

import triton
import triton.language as tl

from fusedformer.kernels.attn.scores import Scoring, diagonal, visible_keys
from fusedformer.kernels.attn.sequences import Head, Span, Tensors

_TILES_PER_SCAN = tl.constexpr(16)


@triton.jit
def _reach(
    position: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    length: tl.tensor,
    RESIDENT: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple:
    """Returns (start, inner start, inner end, end), for RESIDENT positions that see `before` back and `after` ahead.

    Some of them see into [start, end); all of them see all of the inner range. Only `end` may split a tile.
    """
    start = tl.cast(0, tl.int32)
    inner_start = tl.cast(0, tl.int32)
    inner_end = length
    end = length
    if before is not None:
        start = tl.maximum(position - before, 0) // STEP * STEP
        inner_start = tl.cdiv(tl.maximum(position + RESIDENT - 1 - before, 0), STEP) * STEP
    if after is not None:
        inner_end = tl.minimum(tl.maximum(position + after + 1, 0), length)
        end = tl.minimum(position + RESIDENT + after, length)
    return start, inner_start, tl.maximum(inner_end // STEP * STEP, inner_start), end


@triton.jit
def _loop(
    step: tl.constexpr,
    state: tl.tuple,
    resident: tl.tuple,
    t: Tensors,
    head: Head,
    scoring: Scoring,
    start: tl.tensor,
    end: tl.tensor,
    STEP: tl.constexpr,
    HEADS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple:
    """HEADS neighbouring heads share one loop: nested loops would restart the pipeline, and spill registers."""
    for index in range(start * HEADS, end * HEADS, STEP):
        member = Head(head.queries, head.keys, head.index + index // STEP % HEADS)
        first = index if HEADS == 1 else index // (STEP * HEADS) * STEP
        state = step(state, resident, t, member, tl.multiple_of(first, STEP), scoring, STEP, EDGE)
    return state


@triton.jit
def _steps(
    step: tl.constexpr,
    state: tl.tuple,
    resident: tl.tuple,
    t: Tensors,
    head: Head,
    scoring: Scoring,
    bounds: tl.tuple,
    STEP: tl.constexpr,
    HEADS: tl.constexpr,
    LOW_EDGE: tl.constexpr,
    HIGH_EDGE: tl.constexpr,
    FEW_TILES: tl.constexpr,
) -> tuple:
    start, inner_start, inner_end, end = bounds
    if FEW_TILES:  # one loop beats three
        state = _loop(step, state, resident, t, head, scoring, start, end, STEP, HEADS, LOW_EDGE or HIGH_EDGE)
    else:
        if LOW_EDGE:
            edge_end = tl.minimum(inner_start, end)
            state = _loop(step, state, resident, t, head, scoring, start, edge_end, STEP, HEADS, True)
        first = tl.maximum(start, inner_start)
        beyond = tl.minimum(inner_end, end)
        state = _loop(step, state, resident, t, head, scoring, first, beyond, STEP, HEADS, False)
        if HIGH_EDGE:
            state = _loop(step, state, resident, t, head, scoring, tl.maximum(start, inner_end), end, STEP, HEADS, True)
    return state


@triton.jit
def _next_visible_run(keys: Span, start: tl.tensor, scoring: Scoring, KEYS: tl.constexpr) -> tuple:
    """Returns (start, inner end, end) of the next tiles that the key mask shows: first wholly, then in part."""
    visible = visible_keys(keys, start, scoring, _TILES_PER_SCAN * KEYS, True)
    shown = tl.sum(tl.reshape(visible, (_TILES_PER_SCAN, KEYS)).to(tl.int32), 1)
    first = _first_tile(shown > 0, 0)
    first_partial = _first_tile(shown < KEYS, first)
    beyond = _first_tile((shown == 0) | (shown == KEYS), first_partial)
    return start + first * KEYS, start + first_partial * KEYS, start + beyond * KEYS


@triton.jit
def _first_tile(matches: tl.tensor, earliest: tl.tensor) -> tl.tensor:
    tiles = tl.arange(0, _TILES_PER_SCAN)
    return tl.min(tl.where(matches & (tiles >= earliest), tiles, _TILES_PER_SCAN))


@triton.jit
def sweep_keys(
    step: tl.constexpr,
    state: tl.tuple,
    resident: tl.tuple,
    t: Tensors,
    head: Head,
    first_row: tl.tensor,
    scoring: Scoring,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    FEW_TILES: tl.constexpr,
) -> tuple:
    """Step through the key tiles that ROWS queries can see."""
    position = first_row + diagonal(head, scoring)
    start, inner_start, inner_end, end = _reach(position, scoring.left, scoring.right, head.keys.length, ROWS, KEYS)
    LOW_EDGE: tl.constexpr = scoring.left is not None
    if scoring.key_mask is None:
        bounds = start, inner_start, inner_end, end
        state = _steps(step, state, resident, t, head, scoring, bounds, KEYS, 1, LOW_EDGE, True, FEW_TILES)
    else:
        # Whole runs are skipped or swept, because a test inside the loop would stop its loads being pipelined.
        while start < end:
            run_start, run_inner_end, start = _next_visible_run(head.keys, start, scoring, KEYS)
            run_inner_end = tl.maximum(tl.minimum(run_inner_end, inner_end), inner_start)
            bounds = run_start, inner_start, run_inner_end, tl.minimum(start, end)
            state = _steps(step, state, resident, t, head, scoring, bounds, KEYS, 1, LOW_EDGE, True, FEW_TILES)
    return state


@triton.jit
def sweep_queries(
    step: tl.constexpr,
    state: tl.tuple,
    resident: tl.tuple,
    t: Tensors,
    head: Head,
    first_key: tl.tensor,
    scoring: Scoring,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    FEW_TILES: tl.constexpr,
) -> tuple:
    """Step through the query tiles that can see KEYS keys, for `head` and the rest of its group.

    Rows past the end load as zeros, and need no edge.
    """
    length = tl.cdiv(head.queries.length, ROWS) * ROWS
    tl.assume(length > 0)  # if the loop might not run, ptxas serialises its tensor core instructions
    position = first_key - diagonal(head, scoring)
    start, inner_start, inner_end, end = _reach(position, scoring.right, scoring.left, length, KEYS, ROWS)
    bounds = start, inner_start, inner_end, end if scoring.left is None else tl.cdiv(end, ROWS) * ROWS
    LOW_EDGE: tl.constexpr = scoring.right is not None
    HIGH_EDGE: tl.constexpr = scoring.left is not None
    return _steps(step, state, resident, t, head, scoring, bounds, ROWS, t.group, LOW_EDGE, HIGH_EDGE, FEW_TILES)
