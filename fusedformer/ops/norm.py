"""Dropout, residual add and LayerNorm or RMSNorm as one op."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fusedformer.kernels import runtime
from fusedformer.ops.backends import use_kernels
from fusedformer.ops.checks import check_choice, check_probability, check_rows, check_tensor
from fusedformer.ops.dropout import seed_for, torch_dropout
from fusedformer.ops.library import distinct, kernel_op, needs_gradient
from fusedformer.ops.precision import at_least_fp32, cast


class NormOptions(NamedTuple):
    eps: float
    dropout_p: float
    centred: bool  # LayerNorm, as against RMSNorm
    out_dtype: torch.dtype
    return_sum: bool


def _op_name(centred: bool) -> str:
    return "add_layer_norm" if centred else "add_rms_norm"


@kernel_op(
    "norm_forward(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? seed, float eps, "
    "float dropout_p, bool centred, ScalarType out_dtype, bool keep_sum) -> (Tensor, Tensor, Tensor, Tensor)",
    launcher="norm:forward",
)
def _forward_op(x: Tensor, residual: Tensor | None, *arguments: Any) -> tuple[Tensor | None, ...]:
    *_, centred, out_dtype, keep_sum = arguments
    rows = (x.numel() // x.shape[-1],)
    return (
        runtime.empty(x.shape, x, out_dtype),
        runtime.empty(x.shape, x, _sum_dtype(x, residual)) if keep_sum else None,
        runtime.empty(rows, x, torch.float32) if centred else None,
        runtime.empty(rows, x, torch.float32),
    )


@kernel_op(
    "norm_backward(Tensor grad_out, Tensor? grad_sum, Tensor summed, Tensor? weight, Tensor? mean, "
    "Tensor rstd, Tensor? seed, float dropout_p, ScalarType? x_dtype, ScalarType? residual_dtype, "
    "ScalarType? weight_dtype, ScalarType? bias_dtype) -> (Tensor, Tensor, Tensor, Tensor)",
    launcher="norm:backward",
)
def _backward_op(grad_out: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    """A gradient is computed if its dtype is given."""
    shapes = grad_out.shape, grad_out.shape, grad_out.shape[-1:], grad_out.shape[-1:]
    return tuple(
        None if dtype is None else runtime.empty(shape, grad_out, dtype)
        for shape, dtype in zip(shapes, arguments[-4:], strict=True)
    )


def _sum_dtype(x: Tensor, residual: Tensor | None) -> torch.dtype:
    return x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)


class AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        seed: Tensor | None,
        options: NormOptions,
    ) -> tuple[Tensor, Tensor | None]:
        keep_sum = options.return_sum or residual is not None or seed is not None
        out, summed, mean, rstd = _forward_op(x, residual, weight, bias, seed, *options[:-1], keep_sum)
        ctx.save_for_backward(summed if keep_sum else x, weight, mean, rstd, seed)
        ctx.set_materialize_grads(False)
        ctx.dropout_p = options.dropout_p
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in (x, residual, weight, bias)]
        return out, summed if options.return_sum else None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor | None, grad_sum: Tensor | None) -> tuple[Tensor | None, ...]:
        summed, weight, mean, rstd, seed = ctx.saved_tensors
        if grad_out is None:
            grad_out = summed.new_zeros(()).expand(summed.shape)
        dtypes = [dtype if ctx.needs_input_grad[index] else None for index, dtype in enumerate(ctx.dtypes)]
        one_gradient_serves_both = seed is None and dtypes[0] == dtypes[1]
        if one_gradient_serves_both:
            dtypes[1] = None
        grad_x, grad_residual, grad_weight, grad_bias = _backward_op(
            grad_out, grad_sum, summed, weight, mean, rstd, seed, ctx.dropout_p, *dtypes
        )
        return (grad_x, grad_x if one_gradient_serves_both else grad_residual, grad_weight, grad_bias, None, None)


def _torch_add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, options: NormOptions
) -> tuple[Tensor, Tensor]:
    summed = torch_dropout(x, options.dropout_p, residual)
    if summed is x and options.return_sum:
        summed = x.clone()
    # In 16 bits, torch's CPU kernels also sum the parameters' gradients in 16 bits.
    dtype = at_least_fp32(summed.dtype)
    rows, weight = cast(summed, dtype), cast(weight, dtype)
    if options.centred:
        normed = torch.layer_norm(rows, x.shape[-1:], weight, cast(bias, dtype), options.eps)
    else:
        normed = torch.rms_norm(rows, x.shape[-1:], weight, options.eps)
    return cast(normed, options.out_dtype), summed


def add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    options: NormOptions,
    seed: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """Both norms, for checked input: (normed, sum). The sum is valid only if the options ask for it."""
    if not use_kernels(_op_name(options.centred), x):
        return _torch_add_norm(x, residual, weight, bias, options)
    seed = seed_for(options.dropout_p, x, seed)
    if needs_gradient(x, residual, weight, bias):
        return AddNorm.apply(*distinct(x, residual, weight, bias), seed, options)
    return _forward_op(x, residual, weight, bias, seed, *options)[:2]


def _checked_add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    centred: bool,
    eps: float,
    dropout_p: float,
    return_sum: bool,
    out_dtype: torch.dtype | None,
) -> Tensor | tuple[Tensor, Tensor]:
    op = _op_name(centred)
    check_rows(op, "x", x)
    # fp32 activations also meet 16-bit residuals and parameters, under autocast or in a half-precision model.
    dtypes = (x.dtype, torch.float16, torch.bfloat16) if x.dtype == torch.float32 else (x.dtype, torch.float32)
    if residual is not None:
        check_tensor(op, "residual", residual, dtypes=dtypes, shape=x.shape, device=x.device)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_tensor(op, name, parameter, dtypes=dtypes, shape=x.shape[-1:], device=x.device)
    check_probability(op, "dropout_p", dropout_p)
    if not eps >= 0:
        raise ValueError(f"{op}: eps must not be negative, but is {eps}")
    if out_dtype is not None:
        check_choice(op, "out_dtype", out_dtype, dtypes)
    options = NormOptions(float(eps), float(dropout_p), centred, out_dtype or x.dtype, return_sum)
    normed, summed = add_norm(x, residual, weight, bias, options)
    return (normed, summed) if return_sum else normed


def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
    return_sum: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """`layer_norm(dropout(x) + residual)` over the last axis, in one kernel.

    `residual`, `weight` and `bias` may each be None, and may be fp32 beside a 16-bit `x`. The result has
    `out_dtype`, by default that of `x`. With `return_sum` it is `(normed, dropout(x) + residual)`, and the sum
    has the wider of its terms' dtypes: a pre-norm block passes it on as the next residual.
    """
    return _checked_add_norm(
        x, residual, weight, bias,
        centred=True, eps=eps, dropout_p=dropout_p, return_sum=return_sum, out_dtype=out_dtype,
    )  # fmt: skip


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    *,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    return_sum: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """`rms_norm(dropout(x) + residual)` over the last axis. The arguments are `add_layer_norm`'s."""
    return _checked_add_norm(
        x, residual, weight, None,
        centred=False, eps=eps, dropout_p=dropout_p, return_sum=return_sum, out_dtype=out_dtype,
    )  # fmt: skip
