"""What both losses are made of: cross-entropy and its gradient on rows of logits, on either backend."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.cuda.loss import cross_entropy_rows
from fusedformer.kernels.runtime import ceil_div
from fusedformer.ops.checks import check_values


class LossOptions(NamedTuple):
    ignore_index: int
    label_smoothing: float
    kernels: bool


def check_labels(op: str, target: Tensor, classes: int, options: LossOptions) -> None:
    if options.kernels and not target.is_cpu:  # the kernel gives NaN, and spares six launches
        return
    ignore_index = options.ignore_index
    valid = (target.clamp(0, classes - 1) == target) | (target == ignore_index)
    check_values(op, valid, f"target holds a label that is neither in [0, {classes}) nor ignore_index ({ignore_index})")


def chunks(rows: int, classes: int, on_cpu: bool) -> Iterator[slice]:
    """Runs of rows whose logits stay in a CPU's cache, or are enough to keep a GPU's matrix units busy."""
    least_rows, elements = (256, 2**21) if on_cpu else (4096, 2**27)
    count = max(ceil_div(rows, max(least_rows, elements // classes)), 1)
    size = max(ceil_div(rows, 32 * count), 1) * 32
    return (slice(start, start + size) for start in range(0, rows, size))


def fill_rows(
    losses: Tensor,
    grad: Tensor | None,
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    upstream: Tensor | None,
    options: LossOptions,
) -> None:
    """Fill `losses` and, if given, `grad` with the gradient of `losses @ upstream`. `grad` may be `logits`."""
    if options.kernels:
        return cross_entropy_rows(losses, grad, logits, target, class_weight, upstream, *options[:2])
    for rows in chunks(len(logits), logits.shape[1], logits.is_cpu):
        gradient = None if grad is None or upstream is None else (grad[rows], upstream[rows])
        losses[rows] = _torch_rows(logits[rows], target[rows], class_weight, gradient, options, losses.dtype)


def _torch_rows(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    gradient: tuple[Tensor, Tensor] | None,
    options: LossOptions,
    dtype: torch.dtype,
) -> Tensor:
    """The loss is `-sum(wanted * log_softmax)`, where `wanted` is `spread` at each class plus `peak` at the label."""
    classes, smoothing = logits.shape[1], options.label_smoothing
    ignored = (target == options.ignore_index)[:, None]
    label = target.clamp(0, classes - 1)[:, None]
    spread: Any  # one number, or one for each class
    if class_weight is None:
        peak, spread = logits.new_full((), 1 - smoothing, dtype=dtype), smoothing / classes
        mass = logits.new_ones((), dtype=dtype)
    else:
        peak, spread = class_weight[label] * (1 - smoothing), class_weight * (smoothing / classes)
        mass = peak + spread.sum()

    # One buffer serves every step, and it is the gradient's own if that is wide enough.
    if logits.dtype == dtype:
        work = torch.sub(logits, logits.amax(1, keepdim=True), out=gradient[0] if gradient else None)
    else:
        work = logits.to(dtype, memory_format=torch.contiguous_format)
        work -= work.amax(1, keepdim=True)
    wanted_logit = peak * work.gather(1, label)
    if smoothing:
        wanted_logit += work.sum(1, keepdim=True) * spread if class_weight is None else (work @ spread)[:, None]
    # On a CPU, exp2 with its scaling takes a third to two thirds of the time of exp.
    work = work.mul_(math.log2(math.e)).exp2_() if work.is_cpu else work.exp_()
    total = work.sum(1, keepdim=True)

    if gradient:
        grad, upstream = gradient[0], gradient[1][:, None]
        work *= upstream * mass / total
        if smoothing and class_weight is None:
            work -= upstream * spread
        elif smoothing:
            work.addcmul_(upstream, spread, value=-1)
        work.scatter_(1, label, work.gather(1, label) - upstream * peak)
        if not work.is_cpu or ignored.any():
            work.masked_fill_(ignored, 0)
        grad.copy_(work)
    return (mass * total.log() - wanted_logit).masked_fill_(ignored, 0)[:, 0]
