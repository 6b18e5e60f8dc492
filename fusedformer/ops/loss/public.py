"""The public losses: their checks, their choice of backend, and the reduction."""

import math

import torch
from torch import Tensor

from fusedformer import _torch_compat
from fusedformer.kernels.cuda.loss import LossOptions
from fusedformer.ops.loss.chunked import LinearInputs, Matmuls, Wanted, linear_loss_op, loss_op
from fusedformer.ops.loss.function import CrossEntropy, LinearCrossEntropy
from fusedformer.ops.support.backends import can_read_values, use_extension
from fusedformer.ops.support.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_choice,
    check_constant,
    check_probability,
    check_rows,
    check_tensor,
)
from fusedformer.ops.support.library import apply, needs_gradient
from fusedformer.ops.support.matmuls import as_rows
from fusedformer.ops.support.precision import at_least_fp32, autocast_dtype, cast, matmul_dtype
from fusedformer.ops.torch_path.loss import plain_linear_losses, plain_losses

# Rows x classes x width from which the matmuls take long enough to be worth a wait for the GPU.
_LEAST_WORK_WORTH_A_SYNC = 2**36


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.cross_entropy` for class-index targets, with no log-probabilities kept for backward.

    Args:
        input: [classes], [N, classes] or [N, classes, ...]. `target` has its shape less the classes.
        logit_scale, softcap: the softmax sees `softcap * tanh(logit_scale * input / softcap)`, or with no `softcap`
            just `logit_scale * input`.
        z_loss: each label's loss gains `z_loss * logsumexp ** 2`, times its class's weight.
        out_dtype: by default that of `input`, or fp32 under autocast.
    """
    op = "cross_entropy"
    check_tensor(op, "input", input)
    class_axis = min(input.dim() - 1, 1)
    if input.dim() == 0 or input.shape[class_axis] == 0:
        raise ValueError(f"{op}: input has shape {list(input.shape)}, expected [N, classes, ...] with classes > 0")
    logits = input if input.dim() <= 2 else input.movedim(1, -1)
    labels, weight = _read_labels(op, input, target, logits.shape[:-1], weight, logits.shape[-1])
    options = _read_options(op, input, ignore_index, label_smoothing, logit_scale, softcap, z_loss)
    result_dtype = _read_result_options(op, input, reduction, out_dtype)

    logits = as_rows(logits)
    if _is_transformed(options):
        losses = plain_losses(logits, labels, weight, options)
    elif needs_gradient(logits):
        losses = apply(CrossEntropy, logits, labels, weight, options)
    else:
        losses = loss_op(logits, labels, weight, None, options)[0]
    return cast(_reduce(losses, reduction, labels, target.shape, weight, ignore_index), result_dtype)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    skip_ignored: bool | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`cross_entropy(F.linear(input, linear_weight, linear_bias), target)`, a chunk of rows at a time.

    With gradients, "mean" and "sum" cost three matmuls and "none" four. The other options are `cross_entropy`'s.

    Args:
        input: [..., width]. `linear_weight` is [classes, width] and `target` [...].
        skip_ignored: leave ignored rows out of the matmuls. On a GPU that costs a host sync, so by default only a
            large call does it, and never under `torch.compile` or in a CUDA graph.
    """
    op = "linear_cross_entropy"
    check_rows(op, "input", input)
    width = input.shape[-1]
    dtype = matmul_dtype(input)
    dtypes = (input.dtype,) if dtype == torch.float64 or autocast_dtype(input) is None else FLOAT_DTYPES[:3]
    check_tensor(op, "linear_weight", linear_weight, dtypes=dtypes, shape=("classes", width), device=input.device)
    classes = linear_weight.shape[0]
    if classes == 0:
        raise ValueError(f"{op}: linear_weight has no rows, so there are no classes")
    if linear_bias is not None:
        check_tensor(op, "linear_bias", linear_bias, dtypes=dtypes, shape=(classes,), device=input.device)
    labels, weight = _read_labels(op, input, target, input.shape[:-1], weight, classes)
    options = _read_options(op, input, ignore_index, label_smoothing, logit_scale, softcap, z_loss)
    result_dtype = _read_result_options(op, input, reduction, out_dtype)
    check_choice(op, "skip_ignored", skip_ignored, (None, False, True))

    # Autocast's casts happen inside the op, so that an fp32 weight's gradient is never rounded to 16 bits.
    inputs = LinearInputs(linear_weight, as_rows(input), linear_bias, labels, weight)
    matmuls = Matmuls(dtype, _skips_ignored(input, classes, skip_ignored))
    wanted = Wanted(needs_gradient(linear_weight), needs_gradient(input), needs_gradient(linear_bias))
    if _is_transformed(options):
        loss = plain_linear_losses(*inputs, dtype, options)
    elif any(wanted):
        loss = apply(LinearCrossEntropy, *inputs, matmuls, wanted, options, reduction != "none")
    else:
        loss = linear_loss_op(inputs, None, matmuls, wanted, options).losses
    return cast(_reduce(loss, reduction, labels, target.shape, weight, ignore_index), result_dtype)


def _read_labels(
    op: str, input: Tensor, target: Tensor, shape: tuple[int, ...], weight: Tensor | None, classes: int
) -> tuple[Tensor, Tensor | None]:
    """Return the labels and class weights, checked and as the ops want them."""
    check_tensor(op, "target", target, dtypes=INDEX_DTYPES, shape=shape, device=input.device)
    if weight is not None:
        check_tensor(op, "weight", weight, shape=(classes,), device=input.device)
        if needs_gradient(weight):
            raise ValueError(f"{op}: weight, which weighs the classes, gets no gradient; detach it")
        weight = weight.to(at_least_fp32(input.dtype)).contiguous()
    return target.flatten().long().contiguous(), weight


def _read_options(
    op: str,
    input: Tensor,
    ignore_index: int,
    smoothing: float,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
) -> LossOptions:
    if not isinstance(ignore_index, int):
        raise TypeError(f"{op}: ignore_index must be an int, not {type(ignore_index).__name__}")
    check_probability(op, "label_smoothing", smoothing)
    for name, value in ("logit_scale", logit_scale), ("softcap", softcap), ("z_loss", z_loss):
        check_constant(op, name, value)
    if not 0 < logit_scale < math.inf:
        raise ValueError(f"{op}: logit_scale must be positive and finite, not {logit_scale}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"{op}: softcap must be positive and finite, or None, not {softcap}")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"{op}: z_loss must be finite and not negative, not {z_loss}")
    return LossOptions(
        ignore_index=ignore_index,
        label_smoothing=float(smoothing),
        logit_scale=float(logit_scale),
        softcap=None if softcap is None else float(softcap),
        z_loss=float(z_loss),
        kernels=use_extension(op, input),
    )


def _read_result_options(op: str, input: Tensor, reduction: str, out_dtype: torch.dtype | None) -> torch.dtype:
    check_choice(op, "reduction", reduction, ("mean", "sum", "none"))
    check_choice(op, "out_dtype", out_dtype, (None, *FLOAT_DTYPES))
    return out_dtype or (input.dtype if autocast_dtype(input) is None else at_least_fp32(input.dtype))


def _is_transformed(options: LossOptions) -> bool:
    """Forward-mode AD and `torch.func` cannot pass through our Functions. The torch path can do without them."""
    if options.kernels or torch.compiler.is_compiling():
        return False
    return _torch_compat.in_forward_mode() or _torch_compat.in_functorch_transform()


def _skips_ignored(input: Tensor, classes: int, choice: bool | None) -> bool:
    if input.is_cpu:
        return choice is not False
    if not can_read_values(input):
        return False
    return input.numel() * classes >= _LEAST_WORK_WORTH_A_SYNC if choice is None else choice


def _reduce(
    loss: Tensor, reduction: str, labels: Tensor, shape: torch.Size, weight: Tensor | None, ignore_index: int
) -> Tensor:
    """`loss` is each row's, or already their sum. With no live label the mean is NaN, and its gradient zero."""
    if reduction == "none":
        return loss.view(shape)
    total = loss.sum() if loss.dim() else loss
    if reduction == "sum":
        return total
    live = labels != ignore_index
    count = live.sum() if weight is None else torch.where(live, weight[labels.clamp(0, len(weight) - 1)], 0).sum()
    empty = count == 0
    divisor = count + empty  # 1 in the place of 0, which would make the gradient NaN too
    return (total / divisor).masked_fill(empty, math.nan)
