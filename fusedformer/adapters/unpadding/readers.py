"""Finding out whether a head or a loss reads the zeros at padded positions: a gradient then arrives there."""

import math
import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fusedformer.adapters.unpadding.batches import Flags

_ROUNDING = 1e-6  # of the largest gradient at a real token


class _Arrival(NamedTuple):
    largest: Tensor  # [B, L], on the host: each position's largest gradient
    mask: Flags
    copied: torch.cuda.Event


class PaddingWatch:
    """The first batch is tested in its backward pass. On a GPU, later ones are at the next call, with no wait."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._has_tested = False
        self._arrivals: list[_Arrival] = []

    def watch(self, output: Tensor, mask: Flags) -> None:
        """`output` is [B, L, width]."""

        def note(gradient: Tensor | None) -> None:
            if gradient is None:
                return
            largest = torch.linalg.vector_norm(gradient.detach(), math.inf, dim=-1)
            if gradient.is_cuda and self._has_tested:
                stream = torch.cuda.current_stream(gradient.device)
                self._arrivals.append(_Arrival(largest.to("cpu", non_blocking=True), mask, stream.record_event()))
            else:
                self._test(largest.cpu(), mask)

        if output.requires_grad:
            output.register_hook(note)

    def test_arrivals(self) -> None:
        while self._arrivals and self._arrivals[0].copied.query():
            self._test(*self._arrivals.pop(0)[:2])

    def _test(self, gradients: Tensor, mask: Flags) -> None:
        largest = gradients.float().numpy()
        if not np.isfinite(largest[mask]).all():  # a gradient scaler skips this step
            return
        self._has_tested = True
        if not largest[~mask].max() <= _ROUNDING * largest[mask].max():
            raise RuntimeError(
                f"swap: a gradient reached padded positions of {self._name}'s output, which unpad=True fills with "
                "zeros. So your head or loss reads padding: an unmasked mean, a recurrent layer, a label on a pad, "
                "or a division by the norm. Mask it first, or leave unpad off. To train on the zeros, pass check=False."
            )


_watches: weakref.WeakKeyDictionary[nn.Module, PaddingWatch] = weakref.WeakKeyDictionary()


def watch_of(stack: nn.Module) -> PaddingWatch:
    if stack not in _watches:
        _watches[stack] = PaddingWatch(type(stack).__name__)
    return _watches[stack]
