"""Softmax cross-entropy, alone and fused with the linear layer that makes its logits."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fusedformer.kernels import runtime
from fusedformer.ops.backends import use_extension
from fusedformer.ops.checks import FLOAT_DTYPES, INDEX_DTYPES, check_choice, check_probability, check_rows, check_tensor
from fusedformer.ops.library import define_op, needs_gradient
from fusedformer.ops.loss import chunks as loss_chunks
from fusedformer.ops.loss.rows import LossOptions, check_labels, fill_rows
from fusedformer.ops.precision import at_least_fp32, autocast_dtype, product_dtype, without_autocast

_OPTIONS_SCHEMA = "int ignore_index, float label_smoothing, bool kernels"


def _allocate_loss(
    logits: Tensor, target: Tensor, class_weight: Tensor | None, upstream: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor | None]:
    grad = None if upstream is None else runtime.empty(logits.shape, logits)
    return runtime.empty(target.shape, logits, at_least_fp32(logits.dtype)), grad


def _loss(
    logits: Tensor, target: Tensor, class_weight: Tensor | None, upstream: Tensor | None, *settings: Any
) -> tuple[Tensor, Tensor | None]:
    options = LossOptions(*settings)
    if upstream is None:  # backward's labels were checked by forward
        check_labels("cross_entropy", target, logits.shape[1], options)
    losses, grad = _allocate_loss(logits, target, class_weight, upstream)
    with without_autocast(logits):
        fill_rows(losses, grad, logits, target, class_weight, upstream, options)
    return losses, grad


_loss_op = define_op(
    f"cross_entropy(Tensor logits, Tensor target, Tensor? class_weight, Tensor? upstream, {_OPTIONS_SCHEMA})"
    " -> (Tensor, Tensor)",
    _loss,
    _allocate_loss,
)

_linear_loss_op = define_op(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, "
    f"Tensor? upstream, ScalarType dtype, bool[] wanted, {_OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda *arguments: loss_chunks.linear_loss(*arguments[:8], LossOptions(*arguments[8:])),  # type: ignore[call-arg]
    lambda x, weight, *arguments: loss_chunks.allocate(x, weight, *arguments[4:6]),
)


class CrossEntropy(torch.autograd.Function):
    """Each row's loss. Backward reads the logits again, which moves fewer bytes than rescaling a saved gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, class_weight: Tensor | None, options: LossOptions) -> Tensor:
        ctx.save_for_backward(logits, target, class_weight)
        ctx.options = options
        return _loss_op(logits, target, class_weight, None, *options)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _loss_op(*ctx.saved_tensors, upstream.contiguous(), *ctx.options)[1], None, None, None


class LinearCrossEntropySum(torch.autograd.Function):
    """The sum of the rows' losses. Forward forms the gradients while it has the logits: three products in all."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        class_weight: Tensor | None,
        dtype: torch.dtype,
        wanted: tuple[bool, ...],
        options: LossOptions,
    ) -> Tensor:
        losses, *gradients = _linear_loss_op(x, weight, bias, target, class_weight, None, dtype, wanted, *options)
        ctx.save_for_backward(*gradients)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *[None if grad is None else grad * upstream for grad in ctx.saved_tensors], *[None] * 5


class LinearCrossEntropyRows(torch.autograd.Function):
    """Each row's loss. The rows' upstream gradients differ, so backward forms the logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        class_weight: Tensor | None,
        dtype: torch.dtype,
        wanted: tuple[bool, ...],
        options: LossOptions,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, target, class_weight)
        ctx.settings = dtype, wanted, *options
        return _linear_loss_op(x, weight, bias, target, class_weight, None, dtype, [False] * 3, *options)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *_linear_loss_op(*ctx.saved_tensors, upstream.contiguous(), *ctx.settings)[1:], *[None] * 5


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])


def _check_shared(
    op: str,
    input: Tensor,
    target: Tensor,
    target_shape: tuple[int, ...],
    weight: Tensor | None,
    classes: int,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    out_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None, LossOptions]:
    """Check what both losses take. Returns the labels and class weights as the ops want them, and the options."""
    check_tensor(op, "target", target, dtypes=INDEX_DTYPES, shape=target_shape, device=input.device)
    if weight is not None:
        check_tensor(op, "weight", weight, shape=(classes,), device=input.device)
        if needs_gradient(weight):
            raise ValueError(f"{op}: weight, which weighs the classes, gets no gradient; detach it")
        weight = weight.to(at_least_fp32(input.dtype)).contiguous()
    check_choice(op, "reduction", reduction, ("mean", "sum", "none"))
    check_probability(op, "label_smoothing", label_smoothing)
    check_choice(op, "out_dtype", out_dtype, (None, *FLOAT_DTYPES))
    if not isinstance(ignore_index, int):
        raise TypeError(f"{op}: ignore_index must be an int, not {type(ignore_index).__name__}")
    options = LossOptions(ignore_index, float(label_smoothing), use_extension(op, input))
    return target.flatten().long().contiguous(), weight, options


def _mean(total: Tensor, labels: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """With no live label it is NaN, as torch's is, and sends back a gradient of zero."""
    live = labels != ignore_index
    count = live.sum() if weight is None else torch.where(live, weight[labels.clamp(0, len(weight) - 1)], 0).sum()
    empty = count == 0
    return (total / (count + empty)).masked_fill(empty, math.nan)


def _as_result(loss: Tensor, input: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    dtype = out_dtype or (input.dtype if autocast_dtype(input) is None else loss.dtype)
    return loss if loss.dtype == dtype else loss.to(dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.cross_entropy` for class-index targets, with no log-probabilities kept for backward.

    `input` is [classes], [N, classes] or [N, classes, ...], and `target` has its shape less the classes. The
    result has `out_dtype`: by default that of `input`, or fp32 under autocast.
    """
    op = "cross_entropy"
    check_tensor(op, "input", input)
    class_axis = min(input.dim() - 1, 1)
    if input.dim() == 0 or input.shape[class_axis] == 0:
        raise ValueError(f"{op}: input has shape {list(input.shape)}, expected [N, classes, ...] with classes > 0")
    logits = input if input.dim() <= 2 else input.movedim(1, -1)
    classes = logits.shape[-1]
    labels, weight, options = _check_shared(
        op, input, target, logits.shape[:-1], weight, classes, reduction, ignore_index, label_smoothing, out_dtype
    )
    logits = _as_rows(logits)
    if needs_gradient(logits):
        losses = CrossEntropy.apply(logits, labels, weight, options)
    else:
        losses = _loss_op(logits, labels, weight, None, *options)[0]
    loss = losses.view(target.shape) if reduction == "none" else losses.sum()
    if reduction == "mean":
        loss = _mean(loss, labels, weight, ignore_index)
    return _as_result(loss, input, out_dtype)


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
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`cross_entropy(F.linear(input, linear_weight, linear_bias), target)`, a chunk of rows at a time.

    `input` is [..., width], `linear_weight` [classes, width] and `target` [...]. With gradients, "mean" and "sum"
    cost three matrix products and "none" four. Pass `out_dtype=torch.float32` for a long sum of fp16 losses.
    """
    op = "linear_cross_entropy"
    check_rows(op, "input", input)
    width, dtype = input.shape[-1], product_dtype(input)
    dtypes = (input.dtype,) if dtype == torch.float64 or autocast_dtype(input) is None else FLOAT_DTYPES[:3]
    check_tensor(op, "linear_weight", linear_weight, dtypes=dtypes, shape=("classes", width), device=input.device)
    classes = linear_weight.shape[0]
    if classes == 0:
        raise ValueError(f"{op}: linear_weight has no rows, so there are no classes")
    if linear_bias is not None:
        check_tensor(op, "linear_bias", linear_bias, dtypes=dtypes, shape=(classes,), device=input.device)
    labels, weight, options = _check_shared(
        op, input, target, input.shape[:-1], weight, classes, reduction, ignore_index, label_smoothing, out_dtype
    )
    # Autocast's casts happen inside the op, so that an fp32 weight's gradient is never rounded to 16 bits.
    layer = _as_rows(input), linear_weight, linear_bias
    wanted = tuple([needs_gradient(tensor) for tensor in layer])
    if any(wanted):
        function = LinearCrossEntropyRows if reduction == "none" else LinearCrossEntropySum
        loss = function.apply(*layer, labels, weight, dtype, wanted, options)
    else:
        losses = _linear_loss_op(*layer, labels, weight, None, dtype, wanted, *options)[0]
        loss = losses if reduction == "none" else losses.sum()
    if reduction == "none":
        loss = loss.view(target.shape)
    elif reduction == "mean":
        loss = _mean(loss, labels, weight, ignore_index)
    return _as_result(loss, input, out_dtype)
