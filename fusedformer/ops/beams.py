"""One step of beam search: log-softmax, the beams' scores and each sentence's best continuations."""

import torch
from torch import Tensor

from fusedformer.kernels.cuda import beams as kernel
from fusedformer.kernels.launching import runtime
from fusedformer.ops.support.backends import use_extension
from fusedformer.ops.support.checks import check_tensor
from fusedformer.ops.support.library import define_op
from fusedformer.ops.torch_path.beams import best_continuations

Continuations = tuple[Tensor, Tensor, Tensor]  # scores, beam indices and tokens


def _allocate(logits: Tensor, beam_scores: Tensor, banned: Tensor | None, k: int, kernels: bool) -> Continuations:
    shape = logits.shape[0], k
    scores, beams, tokens = (runtime.empty(shape, logits, dtype) for dtype in (torch.float32, torch.int64, torch.int64))
    return scores, beams, tokens


def _step(logits: Tensor, beam_scores: Tensor, banned: Tensor | None, k: int, kernels: bool) -> Continuations:
    if not kernels:
        return best_continuations(logits, beam_scores, banned, k)
    outputs = _allocate(logits, beam_scores, banned, k, kernels)
    kernel.select(outputs, logits, beam_scores, banned)
    return outputs


_step_op = define_op("beam_step", _step, _allocate)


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
