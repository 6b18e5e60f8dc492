"""Randomness for dropout: seeds for the kernels, and masks for the torch path."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fusedformer import _torch_compat
from fusedformer.ops.support.library import run_at_trace_time


def draw_seeds(count: int, device: torch.device) -> Tensor:
    """Return [count, 2] seeds from torch's generator. A kernel reads a row's first; the second keeps rows aligned."""
    if torch.compiler.is_compiling() and _has_memory_budget():
        # Backward may then draw again, and only for a checkpointed draw does the compiler restore the generator.
        return checkpoint(_random_words, count, device, use_reentrant=False)
    return _random_words(count, device)


def _random_words(count: int, device: torch.device) -> Tensor:
    return torch.randint(2**63 - 1, (count, 2), device=device)


@run_at_trace_time
def _has_memory_budget() -> bool:
    return _torch_compat.compiler_has_memory_budget()


def seed_for(rate: float | bool, like: Tensor, drawn: Tensor | None = None) -> Tensor | None:
    """Return one op's seed: None without dropout, else `drawn` if the caller drew several at once."""
    if rate == 0:
        return None
    return draw_seeds(1, like.device) if drawn is None else drawn


def torch_dropout(x: Tensor, rate: float, residual: Tensor | None = None) -> Tensor:
    """Return `F.dropout(x, rate) + residual`. On the CPU drawing dominates, so a random int64 serves four elements."""
    threshold = round(rate * 2**16)
    if not 0 < threshold < 2**16 or not x.is_cpu or torch.compiler.is_compiling():
        dropped = F.dropout(x, rate) if rate else x
        return dropped if residual is None else dropped + residual
    words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64, device="cpu").random_(-(2**63), None)
    # 0 or 1 by arithmetic, which unlike a comparison is vectorised.
    highest_dropped = threshold - 2**15 - 1
    keep = words.view(torch.int16)[: x.numel()].clamp_(highest_dropped, highest_dropped + 1).sub_(highest_dropped)
    keep = keep.view(x.shape).to(x.dtype)
    if residual is None or residual.dtype != x.dtype:
        dropped = (x * keep).mul_(1 / (1 - rate))
        return dropped if residual is None else dropped + residual
    return torch.addcmul(residual, x, keep, value=1 / (1 - rate))
