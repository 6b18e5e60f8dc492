"""The losses' autograd Functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.cuda.loss import LossOptions
from fusedformer.ops.loss.chunked import LinearInputs, Matmuls, Wanted, linear_loss_op, loss_op
from fusedformer.ops.support import tied
from fusedformer.ops.support.library import first_order_only
from fusedformer.ops.torch_path.loss import plain_linear_losses, plain_losses

Gradients = tuple[Tensor | None, ...]


class CrossEntropy(torch.autograd.Function):
    """Each row's loss. Backward reads the logits again, which moves fewer bytes than rescaling a saved gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, class_weight: Tensor | None, options: LossOptions) -> Tensor:
        ctx.save_for_backward(logits, target, class_weight)
        ctx.options = options
        return loss_op(logits, target, class_weight, None, options)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        if _builds_a_graph(ctx.options):
            logits, *constants = ctx.saved_tensors
            (grad,) = _gradients_with_graph(plain_losses, [logits], [*constants, ctx.options], upstream)
        else:
            grad = cross_entropy_backward(ctx, upstream)
        return grad, None, None, None


@first_order_only
def cross_entropy_backward(ctx: Any, upstream: Tensor) -> Tensor | None:
    logits, target, class_weight = ctx.saved_tensors
    return loss_op(logits, target, class_weight, upstream.contiguous(), ctx.options)[1]


class LinearCrossEntropy(torch.autograd.Function):
    """Each row's loss, or if `summed` their sum.

    A sum's gradients are formed in forward, while it has the logits: three matmuls in all. Rows each have an upstream
    gradient of their own, so backward forms the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        x: Tensor,
        bias: Tensor | None,
        target: Tensor,
        class_weight: Tensor | None,
        matmuls: Matmuls,
        wanted: Wanted,
        options: LossOptions,
        summed: bool,
    ) -> Tensor:
        inputs = LinearInputs(weight, x, bias, target, class_weight)
        losses, *gradients = linear_loss_op(inputs, None, matmuls, wanted if summed else Wanted(), options)
        may_run_again = not (summed and options.kernels)  # the torch path does, for a second derivative
        ctx.save_for_backward(*gradients, *(inputs if may_run_again else ()))
        ctx.matmuls = matmuls
        ctx.wanted = wanted
        ctx.options = options
        ctx.summed = summed
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in (weight, x, bias)]
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        if _builds_a_graph(ctx.options):
            *_, weight, x, bias, target, class_weight = ctx.saved_tensors
            constants = target, class_weight, ctx.matmuls.dtype, ctx.options
            gradients = _gradients_with_graph(plain_linear_losses, [weight, x, bias], constants, upstream)
        else:
            gradients = linear_cross_entropy_backward(ctx, upstream)
        return *gradients, *[None] * 6


@first_order_only
def linear_cross_entropy_backward(ctx: Any, upstream: Tensor) -> Gradients:
    grad_weight, grad_x, grad_bias, *inputs = ctx.saved_tensors
    if ctx.summed:
        gradients = zip((grad_weight, grad_x, grad_bias), ctx.dtypes, strict=True)
        grad_weight, grad_x, grad_bias = (_scaled(grad, upstream, dtype) for grad, dtype in gradients)
    else:
        _, grad_weight, grad_x, grad_bias = linear_loss_op(
            LinearInputs(*inputs), upstream.contiguous(), ctx.matmuls, ctx.wanted, ctx.options
        )
    return tied.offer(ctx, grad_weight), grad_x, grad_bias


def _scaled(grad: Tensor | None, upstream: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Return the gradient, scaled and cast in one pass."""
    if grad is None:
        return None
    if dtype == grad.dtype:
        return grad * upstream
    return torch.mul(grad, upstream, out=torch.empty_like(grad, dtype=dtype))


def _builds_a_graph(options: LossOptions) -> bool:
    """Whether this backward pass, on the torch path, was asked for `create_graph=True`."""
    return torch.is_grad_enabled() and not options.kernels and not torch.compiler.is_compiling()


def _gradients_with_graph(
    losses_of: Callable[..., Tensor], inputs: Sequence[Tensor | None], constants: Sequence[Any], upstream: Tensor
) -> Gradients:
    # Views, since one input may be made from another, and that path is autograd's to add.
    views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    trainable = [view for view in views if view is not None and view.requires_grad]
    losses = losses_of(*views, *constants)
    gradients = iter(torch.autograd.grad(losses, trainable, upstream.expand_as(losses), create_graph=True))
    return tuple(next(gradients) if view is not None and view.requires_grad else None for view in views)
