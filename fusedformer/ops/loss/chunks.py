"""A linear layer and its cross-entropy, a chunk of rows at a time, so that the logits never exist together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedformer.kernels import runtime
from fusedformer.ops.loss.rows import LossOptions, check_labels, chunks, fill_rows
from fusedformer.ops.precision import at_least_fp32, without_autocast
from fusedformer.ops.torch_path.linear import linear

_CLASS_MULTIPLE = 8  # cuBLAS's fast kernels need rows of whole 16-byte vectors
_FP16_HEADROOM = 2.0**14


def allocate(
    x: Tensor, weight: Tensor, dtype: torch.dtype, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The losses, and the gradients of x, weight and bias that are wanted. All are fp32, or fp64."""
    wide = at_least_fp32(dtype)
    shapes = x.shape, weight.shape, weight.shape[:1]
    grad_x, grad_weight, grad_bias = (
        runtime.empty(shape, x, wide) if needed else None for shape, needed in zip(shapes, wanted, strict=True)
    )
    return runtime.empty(x.shape[:1], x, wide), grad_x, grad_weight, grad_bias


def linear_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    upstream: Tensor | None,
    dtype: torch.dtype,
    wanted: Sequence[bool],
    options: LossOptions,
) -> tuple[Tensor | None, ...]:
    """Each row's loss, and the wanted gradients of `losses @ upstream`, or of their sum. Products are in `dtype`."""
    classes = len(weight)
    check_labels("linear_cross_entropy", target, classes, options)
    if len(x) == 0:
        return tuple(None if result is None else result.zero_() for result in allocate(x, weight, dtype, wanted))
    live = target != options.ignore_index
    if x.is_cpu and not live.all():
        # Reading the labels costs nothing here, so ignored rows need not cost products.
        rows = live.nonzero()[:, 0]
        upstream = None if upstream is None else upstream[rows]
        *by_row, grad_weight, grad_bias = linear_loss(
            x[rows], weight, bias, target[rows], class_weight, upstream, dtype, wanted, options
        )
        return *(_spread_rows(values, rows, len(x)) for values in by_row), grad_weight, grad_bias

    x = x.to(dtype) if x.is_cpu else torch.where(live[:, None], x.to(dtype), 0)  # 0 x NaN would reach grad_weight
    weight, bias = _padded(weight, dtype), None if bias is None else _padded(bias, dtype)
    losses, grad_x, grad_weight, grad_bias = allocate(x, weight, dtype, wanted)
    if grad_weight is not None and x.is_cpu:
        grad_weight = grad_weight.view(weight.T.shape).T  # oneDNN then reads each chunk's gradient as it lies
    headroom = None
    if any(wanted) and upstream is None:
        upstream = torch.ones_like(losses)
        if dtype == torch.float16:
            headroom = _fp16_headroom(class_weight)
            upstream *= headroom

    with without_autocast(x):
        for chunk in chunks(len(x), classes, x.is_cpu):
            padded = linear(x[chunk], weight, bias)
            logits = padded[:, :classes]
            grad, scale = (None, None) if upstream is None else (logits, upstream[chunk])
            fill_rows(losses[chunk], grad, logits, target[chunk], class_weight, scale, options)
            if grad_x is not None:
                _multiply_into(grad_x[chunk], padded, weight, add=False)
            if grad_weight is not None:
                _multiply_into(grad_weight, padded.T, x[chunk], add=chunk.start > 0)
            if grad_bias is not None:
                _store(grad_bias, padded.sum(0, dtype=grad_bias.dtype), add=chunk.start > 0)
            del padded, logits, grad  # or two chunks would be alive at once

    gradients = [grad_x, *(None if grad is None else grad[:classes].contiguous() for grad in (grad_weight, grad_bias))]
    if headroom is not None:
        gradients = [None if grad is None else grad.div_(headroom) for grad in gradients]
    return losses, *gradients


def _spread_rows(values: Tensor | None, rows: Tensor, count: int) -> Tensor | None:
    return None if values is None else values.new_zeros(count, *values.shape[1:]).index_copy_(0, rows, values)


def _padded(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast, and add classes of zeros. Their logits are 0, which then serves as their gradient."""
    classes = len(parameter)
    if classes % _CLASS_MULTIPLE == 0:
        return parameter.to(dtype)
    shape = runtime.ceil_div(classes, _CLASS_MULTIPLE) * _CLASS_MULTIPLE, *parameter.shape[1:]
    padded = runtime.empty(shape, parameter, dtype)
    padded[:classes], padded[classes:] = parameter, 0
    return padded


def _fp16_headroom(class_weight: Tensor | None) -> Tensor | float:
    """The loss scale is unknown until backward, so use our own: no logit's gradient exceeds the largest weight."""
    return _FP16_HEADROOM if class_weight is None else _FP16_HEADROOM / class_weight.abs().amax().clamp(min=1e-20)


def _multiply_into(total: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    """`total = left @ right`, or `+=`. `total` may be wider than the factors."""
    if left.is_cuda and left.dtype != total.dtype and not torch.version.hip:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(add), out=total)
        return
    if left.dtype == torch.float16:  # an fp16 result could overflow
        left, right = left.float(), right.float()
    if not left.is_cpu and left.dtype == total.dtype:
        total.addmm_(left, right, beta=int(add))
    else:
        _store(total, linear(left, right.T) if total.is_contiguous() else linear(right.T, left).T, add)


def _store(total: Tensor, part: Tensor, add: bool) -> None:
    (total.add_ if add else total.copy_)(part)
