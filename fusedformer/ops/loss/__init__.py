"""Softmax cross-entropy, alone and fused with the linear layer that makes its logits."""

from fusedformer.ops.loss.public import cross_entropy, linear_cross_entropy

__all__ = ["cross_entropy", "linear_cross_entropy"]
