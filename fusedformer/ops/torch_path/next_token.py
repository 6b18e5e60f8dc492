"""The torch path of `ops/next_token.py`. It reads a value only on the CPU, so it can be part of a CUDA graph."""

import math

import torch
from torch import Tensor

from fusedformer.kernels.search_state import Beams, Candidates, Search
from fusedformer.ops.support.precision import at_least_fp32, cast
from fusedformer.ops.torch_path.beams import ban


def greedy_step(logits: Tensor, banned: Tensor, search: Search, eos_id: int) -> None:
    ban(logits, banned)
    if logits.is_cpu:  # NumPy's is vectorised, and ten times as fast
        tokens = torch.from_numpy(cast(logits, at_least_fp32(logits.dtype)).numpy().argmax(1)[:, None])
    else:
        tokens = logits.argmax(1, keepdim=True)
    _append(search, tokens, logits.gather(1, tokens), eos_id)


def sampling_step(
    logits: Tensor,
    banned: Tensor,
    search: Search,
    eos_id: int,
    draws: Tensor,
    temperature: float,
    top_k: int | None,
    top_p: float,
) -> None:
    """Append a random token of [S, vocabulary] logits. The [S, N] `draws`, uniform in (0, 1], serve N steps in turn."""
    ban(logits, banned)
    vocabulary = logits.shape[1]
    order = None
    if top_k is not None or top_p < 1:
        logits, order = logits.topk(min(top_k or vocabulary, vocabulary))
    logits = logits.to(at_least_fp32(logits.dtype))
    highest = logits.amax(1, keepdim=True)
    mass = ((logits - highest) / temperature).softmax(1).cumsum(1)
    total = mass[:, -1:]
    if top_p < 1:  # the fewest tokens that reach it
        total = mass.gather(1, _first_to_reach(mass, total * top_p))
    picked = _first_to_reach(mass, total * draws.gather(1, search.steps[:, None] % draws.shape[1]))
    _append(search, picked if order is None else order.gather(1, picked), highest, eos_id)


def _first_to_reach(mass: Tensor, level: Tensor) -> Tensor:
    return torch.searchsorted(mass, level).clamp(max=mass.shape[1] - 1)


def _append(search: Search, tokens: Tensor, highest: Tensor, eos_id: int) -> None:
    """`tokens` and their steps' `highest` scores are [S, 1]."""
    active = search.lengths.bool()
    step = search.steps.unsqueeze(1)
    search.output.scatter_(1, step, tokens.where(active, search.output.gather(1, step)))
    search.checksum.add_(highest.where(active, 0).view(-1))
    step.add_(1)
    _move_on(search, tokens, active & (tokens != eos_id) & (step < search.limits.unsqueeze(1)))


def _move_on(search: Search, tokens: Tensor, goes_on: Tensor) -> None:
    search.tokens.copy_(tokens)
    search.positions.add_(goes_on)
    search.lengths.add_(1).mul_(goes_on)


def beam_search_step(candidates: Candidates, search: Search, beams: Beams, eos_id: int, length_penalty: float) -> None:
    sentences, width, capacity = beams.prefixes.shape
    active = search.lengths[:, :1].bool()
    step = search.steps.unsqueeze(1)
    limit = search.limits.unsqueeze(1)
    best = beams.best.unsqueeze(1)
    finished = beams.finished.unsqueeze(1)
    length = step + 1
    own_rows = torch.arange(sentences * width, device=step.device).view(sentences, width)
    parents = candidates.parents + own_rows[:, :1]
    is_end = candidates.tokens == eos_id
    has_room = length < limit

    def rows_of(table: Tensor, rows: Tensor) -> Tensor:
        return torch.embedding(table.view(-1, capacity), rows)

    def penalised(scores: Tensor, lengths: Tensor) -> Tensor:
        return scores / lengths.float() ** length_penalty

    ended = candidates.scores.where(is_end | ~has_room, -math.inf)[:, :width]
    finished.add_((ended > -math.inf).sum(1, keepdim=True))
    score, winner = ended.max(1, keepdim=True)
    score = penalised(score, length)
    leads = active & (score > best)
    sentence = rows_of(beams.prefixes, parents.gather(1, winner).view(-1)).scatter_(
        1, step, candidates.tokens.gather(1, winner)
    )
    torch.where(leads, sentence, search.output, out=search.output)
    torch.where(leads, score, best, out=best)

    chosen = is_end.byte().argsort(dim=1, stable=True)[:, :width]
    parents = parents.gather(1, chosen)
    tokens = candidates.tokens.gather(1, chosen)
    torch.gather(candidates.scores, 1, chosen, out=beams.scores)
    hoped_length = limit.where(finished < width, length) if length_penalty > 0 else length
    _move_on(search, tokens, active & has_room & (penalised(beams.scores[:, :1], hoped_length) > best))
    beams.prefixes.copy_(rows_of(beams.prefixes, parents)).scatter_(
        2, step.expand(-1, width).unsqueeze(2), tokens.unsqueeze(2)
    )
    beams.ancestors.copy_(rows_of(beams.ancestors, parents)).scatter_(
        2, search.positions.unsqueeze(2), own_rows.unsqueeze(2)
    )
    search.checksum.add_(candidates.scores[:, :1].where(active, 0).view(-1))
    step.add_(1)
