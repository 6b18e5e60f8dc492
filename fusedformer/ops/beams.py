"""One step of beam search: log-softmax, the beams' scores and each sentence's best continuations."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels import runtime
from fusedformer.kernels.cuda import beams as kernel
from fusedformer.ops.backends import use_extension
from fusedformer.ops.checks import check_tensor
from fusedformer.ops.library import define_op

_FEW = 50_000  # scores


def _allocate(logits: Tensor, beam_scores: Tensor, banned: Tensor | None, k: int, kernels: bool) -> tuple[Tensor, ...]:
    dtypes = torch.float32, torch.int64, torch.int64
    return tuple(runtime.empty((logits.shape[0], k), logits, dtype) for dtype in dtypes)


def _step(logits: Tensor, beam_scores: Tensor, banned: Tensor | None, k: int, kernels: bool) -> tuple[Tensor, ...]:
    if kernels:
        outputs = _allocate(logits, beam_scores, banned, k, kernels)
        kernel.select(outputs, logits, beam_scores, banned)
        return outputs
    totals = _log_softmax(logits).add_(beam_scores.unsqueeze(2))
    if banned is not None and totals.is_cpu:
        totals.index_fill_(2, banned.nonzero().view(-1), -math.inf)
    elif banned is not None:
        totals.masked_fill_(banned, -math.inf)
    totals = totals.flatten(1)
    # Few fp32 scores seldom tie, and on a CPU it costs nothing to look.
    hopeful = logits.is_cpu and logits.dtype == torch.float32 and k < totals.shape[1] and totals.numel() <= _FEW
    chosen = _best_unless_tied(totals, k) if hopeful else None
    if chosen is None:
        chosen = _best_through_blocks(totals, k) if totals.shape[1] > 64 * k else _best(totals, k)
    return totals.gather(1, chosen), chosen.floor_divide(logits.shape[2]), chosen.remainder(logits.shape[2])


def _log_softmax(logits: Tensor) -> Tensor:
    """In fp32, with one buffer."""
    if logits.dtype == torch.float32:
        return logits.log_softmax(2)
    wide = logits.to(torch.float32, memory_format=torch.contiguous_format)
    return torch.log_softmax(wide, 2, out=wide)


def _best_unless_tied(values: Tensor, k: int) -> Tensor | None:
    best, chosen = values.topk(k + 1)
    distinct = all(higher > lower for row in best.tolist() for higher, lower in itertools.pairwise(row))
    return chosen[:, :k].contiguous() if distinct else None


def _best(values: Tensor, k: int) -> Tensor:
    """Where each row's k largest are. `topk` orders ties as it likes, so it is given integers that never tie."""
    bits = values.nan_to_num(math.inf, math.inf, -math.inf).view(torch.int32)
    ordered = bits.bitwise_and(2**31 - 1).mul_(bits.sign())
    return torch.add(torch.arange(0, -values.shape[1], -1, device=values.device), ordered, alpha=2**32).topk(k).indices


def _best_through_blocks(values: Tensor, k: int) -> Tensor:
    """The k largest lie in the k blocks with the largest maxima, and a maximum costs far less than a selection."""
    block = min(runtime.next_power_of_2(math.isqrt(values.shape[1] // k)), 128)  # balances the two selections
    if short := -values.shape[1] % block:
        values = F.pad(values, (0, short), value=-math.inf)
    kept = _best(values.unfold(1, block, block).amax(2), k).sort().values
    places = torch.add(torch.arange(block, device=values.device), kept.unsqueeze(2), alpha=block).flatten(1)
    return places.gather(1, _best(values.gather(1, places), k))


_step_op = define_op(
    "beam_step(Tensor logits, Tensor beam_scores, Tensor? banned, int k, bool kernels) -> (Tensor, Tensor, Tensor)",
    _step,
    _allocate,
)


def beam_step(
    logits: Tensor, beam_scores: Tensor, k: int, *, banned: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each sentence's `k` best of `log_softmax(logits) + beam_scores`, as (scores, beam indices, tokens).

    `logits` is [sentences, beams, vocabulary] and `beam_scores` fp32 [sentences, beams]. The results are
    [sentences, k], best first, with no gradient. A tie goes to the lower beam, then the lower token; NaN ranks
    first, so that it shows. Tokens where the bool [vocabulary] tensor `banned` is True score -inf.
    """
    op = "beam_step"
    check_tensor(op, "logits", logits, shape=("sentences", "beams", "vocabulary"))
    sentences, beams, vocabulary = logits.shape
    device = logits.device
    check_tensor(op, "beam_scores", beam_scores, dtypes=(torch.float32,), shape=(sentences, beams), device=device)
    if banned is not None:
        check_tensor(op, "banned", banned, dtypes=(torch.bool,), shape=(vocabulary,), device=device)
    if not isinstance(k, int) or not 1 <= k <= beams * vocabulary:
        raise ValueError(f"{op}: k must be an int from 1 to beams x vocabulary ({beams * vocabulary}), not {k!r}")
    if beams * vocabulary > 2**30:
        raise ValueError(f"{op}: beams x vocabulary is {beams * vocabulary}, and may be at most 2**30")
    return _step_op(logits.detach(), beam_scores.detach(), banned, k, use_extension(op, logits))
