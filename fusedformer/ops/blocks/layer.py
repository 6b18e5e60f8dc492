"""Running a layer's sublayers one after the other."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.ops.blocks.attention import AttentionSublayer
from fusedformer.ops.blocks.attention_batch import AttentionBatch
from fusedformer.ops.blocks.feed_forward import FeedForwardSublayer
from fusedformer.ops.blocks.fused.function import Fused, run_fused
from fusedformer.ops.blocks.residual import Result
from fusedformer.ops.support.backends import use_kernels


class Step(NamedTuple):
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


def run_layer(steps: Sequence[Step], x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """Run the sublayers in turn, and return the next `(x, residual)`, where None stands for `x` itself.

    The sum that a sublayer returns is the next one's residual. If all are fused they run as one autograd Function, so
    the layer pays once for the way into autograd and back.
    """
    fused = _all_fused(steps, x, residual)
    if fused is not None:
        return run_fused(fused, x, residual, [step.seed for step in steps])
    for step in steps:
        result = step.run(x, residual)
        x, residual = result if isinstance(result, tuple) else (result, None)
    return x, None if residual is x else residual


def _all_fused(steps: Sequence[Step], x: Tensor, residual: Tensor | None) -> list[Fused] | None:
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
