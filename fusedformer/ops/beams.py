"""One step of beam search: log-softmax, the beams' scores and each sentence's best continuations."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels import beams as kernel
from fusedformer.kernels import runtime
from fusedformer.ops.checks import check_tensor
from fusedformer.ops.extension_backend import use_extension
from fusedformer.ops.library import define_op

_BLOCK = 128


def _allocate(logits: Tensor, beam_scores: Tensor, banned: Tensor | None, k: int, kernels: bool) -> tuple[Tensor, ...]:
    dtypes = torch.float32, torch.int64, torch.int64
    return tuple(runtime.empty((logits.shape[0], k), logits, dtype) for dtype in dtypes)


def _step(logits: Tensor, beam_scores: Tensor, banned: Tensor | None, k: int, kernels: bool) -> tuple[Tensor, ...]:
    if kernels:
        outputs = _allocate(logits, beam_scores, banned, k, kernels)
        kernel.select(outputs, logits, beam_scores, banned)
        return outputs
    totals = logits.log_softmax(2, torch.float32).add_(beam_scores[:, :, None])
    if banned is not None and totals.is_cpu:
        totals.index_fill_(2, banned.nonzero()[:, 0], -math.inf)
    elif banned is not None:
        totals.masked_fill_(banned, -math.inf)
    totals = totals.flatten(1)
    chosen = _best_through_blocks(totals, k) if totals.shape[1] > 4 * k * _BLOCK else _best(totals, k)
    return totals.gather(1, chosen), chosen // logits.shape[2], chosen % logits.shape[2]


def _best(values: Tensor, k: int) -> Tensor:
    """Where each row's k largest are. `topk` orders ties as it likes, so it is given integers that never tie."""
    bits = values.nan_to_num(math.inf, math.inf, -math.inf).view(torch.int32)
    ordered = torch.where(bits < 0, -(2**31) - bits, bits)
    return torch.add(torch.arange(0, -values.shape[1], -1, device=values.device), ordered, alpha=2**32).topk(k).indices


def _best_through_blocks(values: Tensor, k: int) -> Tensor:
    """The k largest lie in the k blocks with the largest maxima, and a maximum costs far less than a selection."""
    if short := -values.shape[1] % _BLOCK:
        values = F.pad(values, (0, short), value=-math.inf)
    blocks = values.unflatten(1, (-1, _BLOCK))
    kept = _best(blocks.amax(2), k).sort().values
    within = _best(blocks.gather(1, kept[:, :, None].expand(-1, -1, _BLOCK)).flatten(1), k)
    return torch.add(within % _BLOCK, kept.gather(1, within // _BLOCK), alpha=_BLOCK)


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
