"""A linear layer and its cross-entropy, a chunk of rows at a time, so that the logits never exist together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedformer.kernels import runtime
from fusedformer.ops.loss_rows import LossOptions, check_labels, chunks, fill_rows
from fusedformer.ops.precision import at_least_fp32, without_autocast

_CLASS_MULTIPLE = 8  # cuBLAS's fast kernels need rows of whole 16-byte vectors
_FP16_HEADROOM = 2.0**14


def allocate(
    x: Tensor, weight: Tensor, dtype: torch.dtype, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The losses, and the gradients of x, weight and bias that are wanted. All are fp32, or fp64."""
    wide = at_least_fp32(dtype)
    shapes = x.shape, weight.shape, weight.shape[:1]
    grad_x, grad_weight, grad_bias = (
        x.new_zeros(shape, dtype=wide) if needed else None for shape, needed in zip(shapes, wanted, strict=True)
    )
    return x.new_zeros(x.shape[:1], dtype=wide), grad_x, grad_weight, grad_bias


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
    check_labels("linear_cross_entropy", target, classes, options.ignore_index)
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
        for chunk in chunks(len(x), classes, x.device):
            padded = _linear(x[chunk], weight, bias)
            logits = padded[:, :classes]
            grad, scale = (None, None) if upstream is None else (logits, upstream[chunk])
            fill_rows(losses[chunk], grad, logits, target[chunk], class_weight, scale, options)
            if grad_x is not None:
                _add_product(grad_x[chunk], padded, weight)
            if grad_weight is not None:
                _add_product(grad_weight, padded.T, x[chunk])
            if grad_bias is not None:
                grad_bias += padded.sum(0, dtype=grad_bias.dtype)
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


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch sends fp32 products to MKL, which on AMD processors takes over twice as long as oneDNN."""
    if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
        if not (weight.is_contiguous() or weight.T.is_contiguous()):
            weight = weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` may be wider than the factors."""
    if left.is_cuda and left.dtype != total.dtype and not torch.version.hip:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
        return
    if left.dtype == torch.float16:  # an fp16 result could overflow
        left, right = left.float(), right.float()
    if not left.is_cpu and left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_contiguous():
        total += _linear(left, right.T)
    else:
        total += _linear(right.T, left).T
