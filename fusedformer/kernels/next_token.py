"""All that follows the logits in a decoding step, in one launch. One program serves one sentence.

The state changes in place, and any thread may store what another has yet to load. A barrier parts the two.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.addressing import Strided, col_offset, offset, strided
from fusedformer.kernels.launching.launch import launch
from fusedformer.kernels.launching.runtime import Tile, next_power_of_2
from fusedformer.kernels.search_state import Beams, Candidates, Search

_TOKENS_AT_ONCE = 8192
_POSITIONS_AT_ONCE = 64
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _move_on(
    search: Search, rows: tl.tensor, inside: tl.tensor, tokens: tl.tensor, position: tl.tensor, goes_on: tl.tensor
) -> None:
    """Hand `tokens` to the model at the next position, or end the sentence."""
    tl.store(search.tokens + rows, tokens, inside & goes_on)
    tl.store(search.positions + rows, position + 1, inside & goes_on)
    tl.store(search.lengths + rows, tl.where(goes_on, position + 2, 0), inside)


@triton.jit(do_not_specialize=["capacity", "eos_id"])
def greedy_step(
    logits: Strided, banned: tl.tensor, search: Search, capacity: tl.tensor, eos_id: tl.tensor, COLS: tl.constexpr
) -> None:
    """Append the first of the highest logits that is not banned. NaN counts as the highest."""
    sentence = tl.program_id(0).to(tl.int64)
    active = tl.load(search.lengths + sentence) > 0
    position = tl.load(search.positions + sentence)
    step = tl.load(search.steps + sentence)
    checksum = tl.load(search.checksum + sentence)

    highest = tl.full([COLS], -_INFINITY, tl.float32)
    tokens = tl.zeros([COLS], tl.int32)
    for first in range(0, logits.width, COLS):
        cols = first + tl.arange(0, COLS)
        inside = cols < logits.width
        values = tl.load(logits.pointer + offset(logits, 0, sentence) + col_offset(logits, cols), inside).to(tl.float32)
        values = tl.where(values != values, _INFINITY, values)
        is_higher = inside & (tl.load(banned + cols, inside) == 0) & (values > highest)
        highest = tl.where(is_higher, values, highest)
        tokens = tl.where(is_higher, cols, tokens)
    score = tl.max(highest)
    token = tl.min(tl.where(highest == score, tokens, logits.width))
    goes_on = active & (token != eos_id) & (step + 1 < tl.load(search.limits + sentence))

    tl.debug_barrier()
    tl.store(search.output + sentence * capacity + step, token, active)
    tl.store(search.checksum + sentence, checksum + score, active)
    tl.store(search.steps + sentence, step + 1)
    _move_on(search, sentence, active, token, position, goes_on)


@triton.jit
def _pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Returns the element that the last axis of `chosen` marks."""
    return tl.sum(tl.where(chosen, values, 0), -1)


@triton.jit
def _penalised(score: tl.tensor, length: tl.tensor, length_penalty: tl.tensor) -> tl.tensor:
    return score * tl.exp2(-length_penalty * tl.log2(length.to(tl.float32)))


@triton.jit
def _reorder(
    table: tl.tensor,
    rows: tl.tensor,
    sources: tl.tensor,
    inside: tl.tensor,
    capacity: tl.tensor,
    used: tl.tensor,
    COLS: tl.constexpr,
) -> None:
    """`table[rows, :used] = table[sources, :used]`"""
    for first in range(0, used.to(tl.int32), COLS):
        cols = first + tl.arange(0, COLS)[None, :]
        wanted = inside[:, None] & (cols < used)
        moved = tl.load(table + sources[:, None] * capacity + cols, wanted)
        tl.debug_barrier()
        tl.store(table + rows[:, None] * capacity + cols, moved, wanted)


@triton.jit(do_not_specialize=["capacity", "eos_id"])
def beam_search_step(
    candidates: Candidates,
    search: Search,
    beams: Beams,
    capacity: tl.tensor,
    eos_id: tl.tensor,
    length_penalty: tl.tensor,
    BEAMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Keep the best of the first K candidates that end, if it leads, and make beams of the first K that do not."""
    sentence = tl.program_id(0).to(tl.int64)
    first_row = sentence * BEAMS
    active = tl.load(search.lengths + first_row) > 0
    position = tl.load(search.positions + first_row)
    step = tl.load(search.steps + sentence)
    limit = tl.load(search.limits + sentence)
    checksum = tl.load(search.checksum + sentence)
    best = tl.load(beams.best + sentence)
    finished = tl.load(beams.finished + sentence)

    rank = tl.arange(0, 2 * ROWS)
    exists = rank < 2 * BEAMS
    scores = tl.load(candidates.scores + 2 * first_row + rank, exists, other=-_INFINITY)
    parents = first_row + tl.load(candidates.parents + 2 * first_row + rank, exists, other=0)
    tokens = tl.load(candidates.tokens + 2 * first_row + rank, exists, other=0)

    ends = ((tokens == eos_id) | (step + 1 >= limit)) & (rank < BEAMS) & (scores > -_INFINITY)
    finished += tl.sum(ends.to(tl.int32))
    winner = rank == tl.min(tl.where(ends, rank, 2 * ROWS))
    winners_score = _penalised(_pick(scores, winner), step + 1, length_penalty)
    leads = active & (tl.max(winner.to(tl.int32)) > 0) & (winners_score > best)
    best = tl.where(leads, winners_score, best)

    beam = tl.arange(0, ROWS)
    continues = exists & (tokens != eos_id)
    place = tl.sum((continues[None, :] & (rank[None, :] < rank[:, None])).to(tl.int32), 1)
    chosen = continues[None, :] & (place[None, :] == beam[:, None])
    hoped_length = tl.where((length_penalty > 0) & (finished < BEAMS), limit, step + 1)
    hoped_score = _penalised(_pick(scores, continues & (place == 0)), hoped_length, length_penalty)
    goes_on = active & (step + 1 < limit) & (hoped_score > best)

    for first in range(0, tl.where(leads, step + 1, 0).to(tl.int32), COLS):
        cols = first + tl.arange(0, COLS)
        prefix = tl.load(beams.prefixes + _pick(parents, winner) * capacity + cols, cols < step)
        tl.store(
            search.output + sentence * capacity + cols,
            tl.where(cols < step, prefix, _pick(tokens, winner)),
            cols <= step,
        )

    tl.debug_barrier()
    rows = first_row + beam
    inside = active & (beam < BEAMS)
    new_parents = _pick(parents[None, :], chosen)
    new_tokens = _pick(tokens[None, :], chosen)
    _reorder(beams.prefixes, rows, new_parents, inside, capacity, step, COLS)
    _reorder(beams.ancestors, rows, new_parents, inside, capacity, position + 1, COLS)
    tl.store(beams.prefixes + rows * capacity + step, new_tokens, inside)
    tl.store(beams.ancestors + rows * capacity + position + 1, rows, inside & goes_on)
    tl.store(beams.scores + rows, _pick(scores[None, :], chosen), inside)
    tl.store(beams.best + sentence, best)
    tl.store(beams.finished + sentence, finished, active)
    tl.store(search.checksum + sentence, checksum + _pick(scores, rank == 0), active)
    tl.store(search.steps + sentence, step + 1)
    _move_on(search, rows, inside, new_tokens, position, goes_on)


def greedy(_outputs: None, logits: Tensor, banned: Tensor, search: Search, eos_id: int) -> None:
    sentences, capacity = search.output.shape
    cols = min(next_power_of_2(logits.shape[1]), _TOKENS_AT_ONCE)
    tile = Tile(1, cols, warps=max(cols // 512, 1))
    launch(greedy_step, sentences, tile, logits, strided(logits), banned, search, capacity, eos_id, cols)


def beam_search(
    _outputs: None, candidates: Candidates, search: Search, beams: Beams, eos_id: int, length_penalty: float
) -> None:
    sentences, width, capacity = beams.prefixes.shape
    tile = Tile(next_power_of_2(width), _POSITIONS_AT_ONCE, warps=4)
    launch(
        beam_search_step,
        sentences,
        tile,
        search.output,
        candidates,
        search,
        beams,
        capacity,
        eos_id,
        length_penalty,
        width,
        tile.rows,
        tile.cols,
    )
