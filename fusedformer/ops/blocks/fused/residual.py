"""The first and last steps of a fused block: the pre-norm, and dropout + add + post-norm."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.calls import Norm, NormOptions, NormWanted
from fusedformer.ops.blocks.fused.function import Call, ColumnSums, is_trainable
from fusedformer.ops.blocks.fused.projections import GroupBackward
from fusedformer.ops.norm import NO_NORM, dropout_forward, norm_backward, norm_forward
from fusedformer.ops.support.matmuls import as_rows, in_shape_of
from fusedformer.ops.support.precision import cast

if TYPE_CHECKING:
    from fusedformer.ops.blocks.residual import Residual


class FusedResidual(NamedTuple):
    """A `Residual` that holds nothing to be called."""

    pre_norm: Norm | None
    post_norm: Norm | None
    dropout_p: float
    return_sum: bool


def as_fused(residual: Residual) -> FusedResidual | None:
    pre_norm, post_norm, dropout, return_sum = residual
    if callable(pre_norm) or callable(post_norm) or callable(dropout):
        return None
    return FusedResidual(pre_norm, post_norm, float(dropout), bool(return_sum) and post_norm is not None)


class SavedNorm(NamedTuple):
    norm: Norm  # without its bias
    rows: Tensor  # its input
    statistics: Tensor | None


class SavedAdd(NamedTuple):
    post_norm: SavedNorm | None
    seed: Tensor | None


def pre_norm_forward(x: Tensor, norm: Norm, dtype: torch.dtype) -> tuple[Tensor, SavedNorm]:
    normed, _, statistics = norm_forward(x, None, norm, None, NormOptions(0.0, dtype, False))
    assert normed is not None
    return normed, SavedNorm(norm._replace(bias=None), x, statistics)


def add_forward(
    call: Call, residual: FusedResidual, branch: Tensor, is_training: bool
) -> tuple[Tensor, Tensor | None, SavedAdd]:
    """Return `post_norm(dropout(branch) + residual)`, the sum if it is asked for, and what backward needs."""
    skipped = call.x if call.residual is None else call.residual
    seed = call.seed if residual.dropout_p else None
    norm = residual.post_norm
    if norm is None:
        return dropout_forward(branch, skipped, seed, residual.dropout_p), None, SavedAdd(None, seed)
    options = NormOptions(residual.dropout_p, call.x.dtype, residual.return_sum or is_training)
    out, summed, statistics = norm_forward(branch, skipped, norm, seed, options)
    assert out is not None
    saved_norm = None if summed is None else SavedNorm(norm._replace(bias=None), summed, statistics)
    return out, summed if residual.return_sum else None, SavedAdd(saved_norm, seed)


class Skipped(NamedTuple):
    """The gradient that reaches `x` along the residual connection."""

    grad: Tensor | None = None
    is_ours: bool = False  # an incoming gradient is not ours to overwrite


def add_backward(
    call: Call,
    residual: FusedResidual,
    out_bias: Tensor | None,
    saved: SavedAdd,
    grad_out: Tensor | None,
    grad_summed: Tensor | None,
    dtype: torch.dtype,
    sums: ColumnSums,
) -> tuple[Tensor, Skipped]:
    """Return the gradient of the branch, as rows, and the one that skips it. Without dropout they may be one tensor.

    It sets the gradients of the post-norm, of the output projection's bias, and of a residual that is not `x`.
    """
    skipped = call.x if call.residual is None else call.residual
    norm = residual.post_norm
    if norm is None:  # the block's one result is the sum
        grad_summed = grad_out
        grad_out = None

    grad_branch: Tensor | None
    if grad_out is not None:
        assert norm is not None
        assert saved.post_norm is not None
        shares_gradient = not residual.dropout_p and skipped.dtype == dtype
        wanted = NormWanted(
            x=dtype,
            residual=skipped.dtype if skipped.requires_grad and not shares_gradient else None,
            weight=is_trainable(norm.weight),
            bias=is_trainable(norm.bias),
            x_bias=is_trainable(out_bias),
        )
        saved_norm, summed, statistics = saved.post_norm
        found = norm_backward(
            grad_out, grad_summed, summed, statistics, saved_norm, saved.seed, residual.dropout_p, wanted
        )
        grad_branch = found.x
        grad_skipped = found.x if shares_gradient else found.residual
        sums.add(found.weight, [norm.weight])
        sums.add(found.bias, [norm.bias])
        sums.add(found.x_bias, [out_bias])
    elif grad_summed is not None and not residual.dropout_p and grad_summed.dtype == dtype:
        grad_branch = as_rows(grad_summed).contiguous()
        grad_skipped = grad_summed
        sums.add(grad_branch, [out_bias])
    else:
        wanted = NormWanted(x=dtype, residual=None, weight=False, bias=False, x_bias=is_trainable(out_bias))
        found = norm_backward(None, grad_summed, None, None, NO_NORM, saved.seed, residual.dropout_p, wanted)
        grad_branch = found.x
        grad_skipped = grad_summed
        sums.add(found.x_bias, [out_bias])

    assert grad_branch is not None
    if call.residual is not None:
        call.residual.grad = grad_skipped
        return as_rows(grad_branch), Skipped()
    return as_rows(grad_branch), Skipped(grad_skipped, is_ours=grad_out is not None)


def input_backward(
    x: Tensor,
    pre_norm: Norm | None,
    saved: SavedNorm | None,
    projections: GroupBackward,
    skipped: Skipped,
    dtype: torch.dtype,
    sums: ColumnSums,
) -> None:
    """Set the gradients of `x` and of the pre-norm, from those of the first projections and of the skip."""
    if pre_norm is None or saved is None:
        if x.requires_grad:
            add = None if skipped.grad is None else as_rows(cast(skipped.grad, x.dtype))
            x.grad = in_shape_of(x, projections.to_source(x.dtype, add, in_place=skipped.is_ours))
        return
    wanted = NormWanted(
        x=x.dtype if x.requires_grad else None,
        residual=None,
        weight=is_trainable(pre_norm.weight),
        bias=is_trainable(pre_norm.bias),
    )
    if x.requires_grad or wanted.weight or wanted.bias:
        grad_normed = projections.to_source(dtype)
        found = norm_backward(grad_normed, skipped.grad, saved.rows, saved.statistics, saved.norm, None, 0.0, wanted)
        x.grad = None if found.x is None else in_shape_of(x, found.x)
        sums.add(found.weight, [pre_norm.weight])
        sums.add(found.bias, [pre_norm.bias])
