"""The torch path of `beam_step`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.launching.runtime import next_power_of_2

_CPU_SCORES_AT_ONCE = 2**21  # they are read several times, so should stay in the processor's cache


def ban(scores: Tensor, banned: Tensor) -> None:
    """Set the banned tokens' scores, along the last axis, to -inf."""
    if scores.is_cpu:  # few are banned, and here it costs nothing to look
        scores.index_fill_(-1, banned.nonzero().view(-1), -math.inf)
    else:
        scores.masked_fill_(banned, -math.inf)


def best_continuations(
    logits: Tensor, beam_scores: Tensor, banned: Tensor | None, k: int, overwrite: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    sentences, beams, vocabulary = logits.shape
    at_once = max(_CPU_SCORES_AT_ONCE // (beams * vocabulary), 1)
    if logits.is_cpu and sentences > at_once:
        parts = zip(logits.split(at_once), beam_scores.split(at_once), strict=True)
        scores, parents, tokens = zip(*(best_continuations(*part, banned, k, overwrite) for part in parts), strict=True)
        return torch.cat(scores), torch.cat(parents), torch.cat(tokens)

    totals = _log_softmax(logits, overwrite).add_(beam_scores.unsqueeze(2))
    if banned is not None:
        ban(totals, banned)
    totals = totals.flatten(1)
    chosen = _best_through_blocks(totals, k) if totals.shape[1] > 64 * k else _best(totals, k)
    return totals.gather(1, chosen), chosen.floor_divide(vocabulary), chosen.remainder(vocabulary)


def _log_softmax(logits: Tensor, overwrite: bool) -> Tensor:
    """Return it in fp32, with at most one new buffer."""
    wide = logits.float().contiguous()
    return torch.log_softmax(wide, 2, out=wide) if overwrite or wide is not logits else wide.log_softmax(2)


def _best(values: Tensor, k: int) -> Tensor:
    """Return where each row's k largest are. `topk` orders ties as it likes, so it gets integers that never tie."""
    bits = values.nan_to_num(math.inf, math.inf, -math.inf).view(torch.int32)
    ordered = bits.bitwise_and(2**31 - 1).mul_(bits.sign())
    return torch.add(torch.arange(0, -values.shape[1], -1, device=values.device), ordered, alpha=2**32).topk(k).indices


def _best_through_blocks(values: Tensor, k: int) -> Tensor:
    """The k largest lie in the k blocks with the largest maxima, and a maximum costs far less than a selection."""
    block = min(next_power_of_2(math.isqrt(values.shape[1] // k)), 128)  # balances the two selections
    if short := -values.shape[1] % block:
        values = F.pad(values, (0, short), value=-math.inf)
    kept = _best(values.unfold(1, block, block).amax(2), k).sort().values
    places = torch.add(torch.arange(block, device=values.device), kept.unsqueeze(2), alpha=block).flatten(1)
    return places.gather(1, _best(values.gather(1, places), k))
