"""The two losses as opaque ops. The linear one takes a chunk of rows at a time, so its logits never exist together."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.cuda import loss as kernel
from fusedformer.kernels.cuda.loss import LossOptions
from fusedformer.kernels.launching import runtime
from fusedformer.ops.support.checks import check_values
from fusedformer.ops.support.library import define_op
from fusedformer.ops.support.matmuls import can_write_fp32
from fusedformer.ops.support.precision import at_least_fp32, without_autocast
from fusedformer.ops.torch_path import loss as torch_path
from fusedformer.ops.torch_path.linear import linear

_CLASS_MULTIPLE = 8  # cuBLAS's fast kernels need rows of whole 16-byte vectors
_FP16_HEADROOM = 2.0**14
_LARGE_LOGSUMEXP = 1024  # far beyond that of any model that has not diverged


class Wanted(NamedTuple):
    """Which gradients to form."""

    weight: bool = False
    x: bool = False
    bias: bool = False


class LinearInputs(NamedTuple):
    weight: Tensor  # first, as `tied` needs it
    x: Tensor
    bias: Tensor | None
    target: Tensor
    class_weight: Tensor | None


class Matmuls(NamedTuple):
    dtype: torch.dtype
    skip_ignored: bool  # read the labels on the host, and leave ignored rows out of the matmuls


class LinearLoss(NamedTuple):
    """All are fp32, or fp64."""

    losses: Tensor
    grad_weight: Tensor | None
    grad_x: Tensor | None
    grad_bias: Tensor | None


def check_labels(op: str, target: Tensor, classes: int, options: LossOptions) -> None:
    if options.kernels and not target.is_cpu:  # the kernel gives NaN, and spares six launches
        return
    ignore_index = options.ignore_index
    valid = (target.clamp(0, classes - 1) == target) | (target == ignore_index)
    check_values(op, valid, f"target holds a label that is neither in [0, {classes}) nor ignore_index ({ignore_index})")


def _allocate_loss(
    logits: Tensor, target: Tensor, class_weight: Tensor | None, upstream: Tensor | None, options: LossOptions
) -> tuple[Tensor, Tensor | None]:
    grad = None if upstream is None else runtime.empty(logits.shape, logits)
    return runtime.empty(target.shape, logits, at_least_fp32(logits.dtype)), grad


def _loss(
    logits: Tensor, target: Tensor, class_weight: Tensor | None, upstream: Tensor | None, options: LossOptions
) -> tuple[Tensor, Tensor | None]:
    """Return each row's loss and, given `upstream`, the gradient of `losses @ upstream`."""
    if upstream is None:  # backward's labels were checked by forward
        check_labels("cross_entropy", target, logits.shape[1], options)
    losses, grad = _allocate_loss(logits, target, class_weight, upstream, options)
    with without_autocast(logits):
        backend = kernel if options.kernels else torch_path
        backend.cross_entropy_rows(losses, grad, logits, target, class_weight, upstream, options)
    return losses, grad


def _allocate_linear_loss(weight: Tensor, x: Tensor, matmuls: Matmuls, wanted: Wanted) -> LinearLoss:
    wide = at_least_fp32(matmuls.dtype)
    return LinearLoss(
        losses=runtime.empty(x.shape[:1], x, wide),
        grad_weight=runtime.empty(weight.shape, x, wide) if wanted.weight else None,
        grad_x=runtime.empty(x.shape, x, wide) if wanted.x else None,
        grad_bias=runtime.empty(weight.shape[:1], x, wide) if wanted.bias else None,
    )


def _linear_loss(
    inputs: LinearInputs, upstream: Tensor | None, matmuls: Matmuls, wanted: Wanted, options: LossOptions
) -> LinearLoss:
    """Return each row's loss, and the wanted gradients of `losses @ upstream`, or of their sum."""
    check_labels("linear_cross_entropy", inputs.target, len(inputs.weight), options)
    live = inputs.target != options.ignore_index
    if not matmuls.skip_ignored:
        x = torch.where(live[:, None], inputs.x.to(matmuls.dtype), 0)  # 0 x NaN would reach grad_weight
        return _by_chunks(inputs._replace(x=x), upstream, matmuls, wanted, options)
    count = len(inputs.x)
    rows = live.nonzero()[:, 0]
    if len(rows) == count:
        return _by_chunks(inputs, upstream, matmuls, wanted, options)
    live_inputs = inputs._replace(x=inputs.x[rows], target=inputs.target[rows])
    result = _by_chunks(live_inputs, None if upstream is None else upstream[rows], matmuls, wanted, options)
    grad_x = None if result.grad_x is None else _spread_rows(result.grad_x, rows, count)
    return result._replace(losses=_spread_rows(result.losses, rows, count), grad_x=grad_x)


def _by_chunks(
    inputs: LinearInputs, upstream: Tensor | None, matmuls: Matmuls, wanted: Wanted, options: LossOptions
) -> LinearLoss:
    weight, x, bias, target, class_weight = inputs
    if len(x) == 0:
        losses, *gradients = _allocate_linear_loss(weight, x, matmuls, wanted)
        return LinearLoss(losses, *(None if grad is None else grad.zero_() for grad in gradients))
    classes = len(weight)
    dtype = matmuls.dtype
    backend = kernel if options.kernels else torch_path
    x = x.to(dtype)
    weight = _padded(weight, dtype)
    bias = None if bias is None else _padded(bias, dtype)
    losses, grad_weight, grad_x, grad_bias = _allocate_linear_loss(weight, x, matmuls, wanted)
    if grad_weight is not None and x.is_cpu:
        grad_weight = grad_weight.view(weight.T.shape).T  # oneDNN then reads each chunk's gradient as it lies
    headroom = None
    if any(wanted) and upstream is None and dtype == torch.float16:
        headroom = _fp16_headroom(class_weight, options)
        upstream = torch.ones_like(losses).mul_(headroom)

    with without_autocast(x):
        for chunk in torch_path.chunks(len(x), classes, x.is_cpu):
            padded = linear(x[chunk], weight, bias)
            logits = padded[:, :classes]
            grad = logits if any(wanted) else None
            scale = None if upstream is None else upstream[chunk]
            backend.cross_entropy_rows(losses[chunk], grad, logits, target[chunk], class_weight, scale, options)
            if grad_x is not None:
                _multiply_into(grad_x[chunk], padded, weight, add=False)
            if grad_weight is not None:
                _multiply_into(grad_weight, padded.T, x[chunk], add=chunk.start > 0)
            if grad_bias is not None:
                torch_path.write_or_add(grad_bias, padded.sum(0, dtype=grad_bias.dtype), add=chunk.start > 0)
            del padded, logits, grad  # or two chunks would be alive at once

    grad_weight, grad_bias = (
        None if grad is None else grad[:classes].contiguous() for grad in (grad_weight, grad_bias)
    )
    for grad in grad_weight, grad_x, grad_bias:
        if grad is not None and headroom is not None:
            grad.div_(headroom)
    return LinearLoss(losses, grad_weight, grad_x, grad_bias)


def _spread_rows(values: Tensor, rows: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_copy_(0, rows, values)


def _padded(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast, and add classes of zeros. Their logits are 0, which then serves as their gradient."""
    classes = len(parameter)
    if classes % _CLASS_MULTIPLE == 0:
        return parameter.to(dtype)
    shape = runtime.ceil_div(classes, _CLASS_MULTIPLE) * _CLASS_MULTIPLE, *parameter.shape[1:]
    padded = runtime.empty(shape, parameter, dtype)
    padded[:classes] = parameter
    padded[classes:] = 0
    return padded


def _fp16_headroom(class_weight: Tensor | None, options: LossOptions) -> Tensor | float:
    """The loss scale is unknown until backward, so use our own, from a bound on the logits' gradients."""
    headroom = _FP16_HEADROOM / (options.logit_scale * (1 + 2 * options.z_loss * _LARGE_LOGSUMEXP))
    return headroom if class_weight is None else headroom / class_weight.abs().amax().clamp(min=1e-20)


def _multiply_into(total: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    """`total = left @ right`, or `+=`. `total` may be wider than the factors."""
    if not left.is_cpu and left.dtype == total.dtype:
        total.addmm_(left, right, beta=int(add))
    elif can_write_fp32(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(add), out=total)
    else:
        torch_path.multiply_into(total, left, right, add)


def _fake_linear_loss(
    inputs: LinearInputs, upstream: Tensor | None, matmuls: Matmuls, wanted: Wanted, options: LossOptions
) -> LinearLoss:
    return _allocate_linear_loss(inputs.weight, inputs.x, matmuls, wanted)


loss_op = define_op("cross_entropy", _loss, _allocate_loss)
linear_loss_op = define_op("linear_cross_entropy", _linear_loss, _fake_linear_loss)
