"""Running a layer's sublayers one after the other."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.ops.blocks.attention import AttentionSublayer
from fusedformer.ops.blocks.attention_batch import AttentionBatch
from fusedformer.ops.blocks.feed_forward import FeedForwardSublayer
from fusedformer.ops.blocks.fused.function import Fused, run_fused
from fusedformer.ops.blocks.residual import Stream, as_stream
from fusedformer.ops.norm import Result
from fusedformer.ops.support.backends import use_kernels


class Step(NamedTuple):
    """A sublayer, with what it needs of one call beside its tokens."""

    sublayer: AttentionSublayer | FeedForwardSublayer
    batch: AttentionBatch | None = None  # for attention
    seed: Tensor | None = None

    def run(self, x: Tensor, residual: Tensor | None) -> Result:
        if isinstance(self.sublayer, FeedForwardSublayer):
            return self.sublayer.run(x, residual, self.seed)
        assert self.batch is not None
        return self.sublayer.run(x, self.batch, residual, self.seed)

    def fused(self, x: Tensor, residual: Tensor | None) -> Fused | None:
        if isinstance(self.sublayer, FeedForwardSublayer):
            return self.sublayer.fused(x, residual)
        assert self.batch is not None
        return self.sublayer.fused(x, self.batch, residual)


def run_layer(steps: Sequence[Step], x: Tensor, residual: Tensor | None = None) -> Stream:
    """Run the sublayers in turn, and return the next layer's `x` and residual.

    The sum that a sublayer returns is the next one's residual. If all are fused they run as one autograd Function, so
    the layer pays once for the way into autograd and back.
    """
    fused = _all_fused(steps, x, residual)
    if fused is not None:
        return run_fused(fused, x, residual, [step.seed for step in steps])
    for step in steps:
        x, residual = as_stream(step.run(x, residual))
    return x, residual


def _all_fused(steps: Sequence[Step], x: Tensor, residual: Tensor | None) -> list[Fused] | None:
    """Return the steps as one Function takes them, or None if they have to run apart."""
    if not steps or torch.compiler.is_compiling() or not use_kernels("layer", x):
        return None
    found: list[Fused] = []
    for index, step in enumerate(steps):
        # Only a post-norm gives a result of the dtype of `x`, against which the next sublayer is checked.
        if step.sublayer.residual.post_norm is None and index < len(steps) - 1:
            return None
        fused = step.fused(x, residual if index == 0 else None)
        if fused is None:
            return None
        found.append(fused)
    return found
