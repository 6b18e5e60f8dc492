"""Cross-entropy from torch's own functions: in place for speed, and as a plain composition for other derivatives."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.cuda.loss import LossOptions
from fusedformer.kernels.launching.runtime import ceil_div
from fusedformer.ops.support.precision import at_least_fp32, cast, without_autocast
from fusedformer.ops.torch_path.linear import linear


def plain_losses(logits: Tensor, target: Tensor, class_weight: Tensor | None, options: LossOptions) -> Tensor:
    """Return each row's loss, in ops that autograd can differentiate to any order and in forward mode."""
    live = target != options.ignore_index
    logits = torch.where(live[:, None], logits, 0).to(at_least_fp32(logits.dtype)) * options.logit_scale
    if options.softcap is not None:
        logits = options.softcap * torch.tanh(logits / options.softcap)
    losses = F.cross_entropy(
        logits,
        target,
        class_weight,
        ignore_index=options.ignore_index,
        reduction="none",
        label_smoothing=options.label_smoothing,
    )
    if options.z_loss:
        weights = live if class_weight is None else live * class_weight[target * live]
        losses = losses + options.z_loss * (weights * logits.logsumexp(1).square())
    return losses


def plain_linear_losses(
    weight: Tensor,
    x: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    dtype: torch.dtype,
    options: LossOptions,
) -> Tensor:
    x = torch.where((target != options.ignore_index)[:, None], x, 0)
    with without_autocast(x):
        logits = F.linear(cast(x, dtype), cast(weight, dtype), cast(bias, dtype))
        return plain_losses(logits, target, class_weight, options)


def chunks(rows: int, classes: int, on_cpu: bool) -> Iterator[slice]:
    """Return runs of rows whose logits stay in a CPU's cache, or are enough to keep a GPU's tensor cores busy."""
    least_rows, elements = (256, 2**21) if on_cpu else (4096, 2**27)
    count = max(ceil_div(rows, max(least_rows, elements // classes)), 1)
    size = max(ceil_div(rows, 32 * count), 1) * 32
    return (slice(start, start + size) for start in range(0, rows, size))


def cross_entropy_rows(
    losses: Tensor,
    grad: Tensor | None,
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    upstream: Tensor | None,
    options: LossOptions,
) -> None:
    """As the kernel's launcher of the same name."""
    upstream = torch.ones_like(losses) if upstream is None else upstream
    for rows in chunks(len(logits), logits.shape[1], logits.is_cpu):
        grad_rows = None if grad is None else grad[rows]
        losses[rows] = _chunk(logits[rows], target[rows], class_weight, grad_rows, upstream[rows, None], options)


def _transformed(logits: Tensor, dtype: torch.dtype, options: LossOptions) -> tuple[Tensor, Tensor | float]:
    """Return a copy of the logits as the softmax sees them, and the derivative of that."""
    work = logits.to(dtype, memory_format=torch.contiguous_format, copy=True)
    if options.softcap is None:
        return work if options.logit_scale == 1 else work.mul_(options.logit_scale), options.logit_scale
    work.mul_(options.logit_scale / options.softcap).tanh_()
    slope = work.square().sub_(1).mul_(-options.logit_scale)
    return work.mul_(options.softcap), slope


def _chunk(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    grad: Tensor | None,
    upstream: Tensor,
    options: LossOptions,
) -> Tensor:
    """The loss is `-sum(wanted * log_softmax)`, where `wanted` is `spread` at each class plus `peak` at the label."""
    classes = logits.shape[1]
    smoothing = options.label_smoothing
    dtype = upstream.dtype
    transforms = options.logit_scale != 1 or options.softcap is not None
    ignored = (target == options.ignore_index)[:, None]
    label = target.clamp(0, classes - 1)[:, None]
    spread: float | Tensor  # one number, or one for each class
    if class_weight is None:
        label_weight = upstream.new_ones(())
        spread = smoothing / classes
        peak = label_weight * (1 - smoothing)
        mass = label_weight
    else:
        label_weight = class_weight[label]
        spread = class_weight * (smoothing / classes)
        peak = label_weight * (1 - smoothing)
        mass = peak + spread.sum()

    # One buffer serves every step, and it is the gradient's own if that is wide enough.
    work, slope = _transformed(logits, dtype, options) if transforms or logits.dtype != dtype else (logits, 1.0)
    largest = work.amax(1, keepdim=True)
    work = torch.sub(work, largest, out=grad if work is logits else work)
    wanted_logit = peak * work.gather(1, label)
    if smoothing and isinstance(spread, Tensor):
        wanted_logit += (work @ spread)[:, None]
    elif smoothing:
        wanted_logit += work.sum(1, keepdim=True) * spread
    # On a CPU, exp2 with its scaling takes a third to two thirds of the time of exp.
    work = work.mul_(math.log2(math.e)).exp2_() if work.is_cpu else work.exp_()
    total = work.sum(1, keepdim=True)
    losses = mass * total.log() - wanted_logit
    if options.z_loss:
        logsumexp = largest + total.log()
        z_term = options.z_loss * label_weight * logsumexp
        losses = losses + z_term * logsumexp
        mass = mass + 2 * z_term

    if grad is not None:
        work *= upstream * mass / total
        if smoothing and isinstance(spread, Tensor):
            work.addcmul_(upstream, spread, value=-1)
        elif smoothing:
            work -= upstream * spread
        work.scatter_(1, label, work.gather(1, label) - upstream * peak)
        if transforms:
            work *= slope
        if not work.is_cpu or ignored.any():
            work.masked_fill_(ignored, 0)
        grad.copy_(work)
    return losses.masked_fill_(ignored, 0)[:, 0]


def multiply_into(total: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    """`total = left @ right`, or `+=`, where `total` may be wider than the factors and no matmul can write that."""
    if left.dtype == torch.float16:  # an fp16 result could overflow
        left = left.float()
        right = right.float()
    write_or_add(total, linear(left, right.T) if total.is_contiguous() else linear(right.T, left).T, add)


def write_or_add(total: Tensor, values: Tensor, add: bool) -> None:
    if add:
        total.add_(values)
    else:
        total.copy_(values)
