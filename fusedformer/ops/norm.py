"""Dropout, residual add and LayerNorm or RMSNorm as one op."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor

from fusedformer.kernels.calls import Norm, NormGradients, NormOptions, NormOutputs, NormWanted
from fusedformer.kernels.launching import runtime, tiles
from fusedformer.ops.dropout import seed_for, torch_dropout
from fusedformer.ops.support.backends import use_kernels
from fusedformer.ops.support.checks import check_choice, check_constant, check_probability, check_rows, check_tensor
from fusedformer.ops.support.library import apply, first_order_only, kernel_op, needs_gradient, recorded
from fusedformer.ops.support.matmuls import common_dtype
from fusedformer.ops.torch_path.norm import torch_add_norm

NormLike = Norm | Callable[[Tensor], Tensor]
NO_NORM = Norm(None)
Result = Tensor | tuple[Tensor, Tensor]  # the second if the sum before the norm is asked for


@kernel_op("norm_forward", launcher="norm:forward")
def norm_forward(
    x: Tensor, residual: Tensor | None, norm: Norm, seed: Tensor | None, options: NormOptions
) -> NormOutputs:
    """The results take the shape of `residual`, whose rows `x` may hold as a plain matrix."""
    like = x if residual is None else residual
    summed = runtime.empty(like.shape, x, torch.promote_types(x.dtype, like.dtype)) if options.keep_sum else None
    if options.out_dtype is None:
        return NormOutputs(None, summed, None)
    statistics = runtime.empty((1 if norm.rms else 2, x.numel() // x.shape[-1]), x, torch.float32)
    return NormOutputs(runtime.empty(like.shape, x, options.out_dtype), summed, statistics)


@kernel_op("norm_backward", launcher="norm:backward")
def norm_backward(
    grad_out: Tensor | None,
    grad_summed: Tensor | None,
    summed: Tensor | None,
    statistics: Tensor | None,
    norm: Norm,
    seed: Tensor | None,
    dropout_p: float,
    wanted: NormWanted,
) -> NormGradients:
    like = grad_summed if grad_out is None else grad_out
    assert like is not None
    width = like.shape[-1]
    sums: tuple[int, ...] = (width,)
    if wanted.sum_dtype is None:
        sums = tiles.norm_backward_programs(like.numel() // width, width), width
    sum_dtype = wanted.sum_dtype or torch.float32
    return NormGradients(
        None if wanted.x is None else runtime.empty(like.shape, like, wanted.x),
        None if wanted.residual is None else runtime.empty(like.shape, like, wanted.residual),
        runtime.empty(sums, like, sum_dtype) if wanted.weight else None,
        runtime.empty(sums, like, sum_dtype) if wanted.bias else None,
        runtime.empty(sums, like, sum_dtype) if wanted.x_bias else None,
    )


def dropout_forward(x: Tensor, residual: Tensor | None, seed: Tensor | None, dropout_p: float) -> Tensor:
    """Return `dropout(x) + residual`, from the norm's kernel with no norm."""
    summed = norm_forward(x, residual, NO_NORM, seed, NormOptions(dropout_p, None, True)).summed
    assert summed is not None
    return summed


class _Settings(NamedTuple):
    """All of a call but its tensors."""

    eps: float
    rms: bool
    weight_offset: float
    options: NormOptions


@recorded
def _forward(
    settings: _Settings,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
) -> tuple[Any, ...]:
    """Return `NormOutputs`, with the sum that backward needs, and then the inputs' dtypes."""
    eps, rms, weight_offset, options = settings
    if residual is not None or seed is not None:  # otherwise the sum is `x`
        options = options._replace(keep_sum=True)
    outputs = norm_forward(x, residual, Norm(weight, bias, eps, rms, weight_offset), seed, options)
    return *outputs, tuple([None if tensor is None else tensor.dtype for tensor in (x, residual, weight, bias)])


@recorded
def _backward(
    settings: _Settings,
    dtypes: tuple[torch.dtype | None, ...],
    needs_grad: tuple[bool, ...],
    grad_out: Tensor,
    grad_summed: Tensor | None,
    summed: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    seed: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Return the gradients of x, the residual, the weight and the bias."""
    x_dtype, residual_dtype, weight_dtype, bias_dtype = (
        dtype if needs else None for dtype, needs in zip(dtypes, needs_grad, strict=True)
    )
    one_gradient_serves_both = seed is None and x_dtype == residual_dtype
    wanted = NormWanted(
        x=x_dtype,
        residual=None if one_gradient_serves_both else residual_dtype,
        weight=weight_dtype is not None,
        bias=bias_dtype is not None,
        sum_dtype=common_dtype((weight_dtype, bias_dtype)),
    )
    norm = Norm(weight, None, settings.eps, settings.rms, settings.weight_offset)
    found = norm_backward(grad_out, grad_summed, summed, statistics, norm, seed, settings.options.dropout_p, wanted)
    return found.x, found.x if one_gradient_serves_both else found.residual, found.weight, found.bias


class AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        seed: Tensor | None,
        settings: _Settings,
    ) -> Result:
        out, summed, statistics, ctx.dtypes = _forward(settings, x, residual, weight, bias, seed)
        ctx.save_for_backward(x if summed is None else summed, weight, statistics, seed)
        ctx.set_materialize_grads(False)
        ctx.settings = settings
        return (out, summed) if settings.options.keep_sum else out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_out: Tensor | None, grad_summed: Tensor | None = None) -> tuple[Tensor | None, ...]:
        summed, *saved = ctx.saved_tensors
        if grad_out is None:
            grad_out = summed.new_zeros(()).expand(summed.shape)
        needs_grad = ctx.needs_input_grad[: len(ctx.dtypes)]
        return *_backward(ctx.settings, ctx.dtypes, needs_grad, grad_out, grad_summed, summed, *saved), None, None


class DropoutAdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, seed: Tensor, dropout_p: float) -> Tensor:
        ctx.save_for_backward(seed)
        ctx.dropout_p = dropout_p
        ctx.dtype = x.dtype
        return dropout_forward(x, residual, seed, dropout_p)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (seed,) = ctx.saved_tensors
        wanted = NormWanted(x=ctx.dtype, residual=None, weight=False, bias=False)
        return norm_backward(None, grad, None, None, NO_NORM, seed, ctx.dropout_p, wanted).x, grad, None, None


def add_norm(
    op: str, x: Tensor, residual: Tensor | None, norm: Norm, options: NormOptions, seed: Tensor | None = None
) -> Result:
    """Return either norm of checked input or, if the options keep the sum, (result, sum)."""
    if not use_kernels(op, x):
        return torch_add_norm(x, residual, norm, options)
    seed = seed_for(options.dropout_p, x, seed)
    if needs_gradient(x, residual, norm.weight, norm.bias):
        settings = _Settings(norm.eps, norm.rms, norm.weight_offset, options)
        return apply(AddNorm, x, residual, norm.weight, norm.bias, seed, settings)
    out, summed, _ = norm_forward(x, residual, norm, seed, options)
    assert out is not None
    return out if summed is None else (out, summed)


def normalise(op: str, norm: NormLike, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return a checked `Norm` of the rows of `x`, in `dtype` or else that of `x`. Anything else is called."""
    if not isinstance(norm, Norm):
        return norm(x)
    normed = add_norm(op, x, None, norm, NormOptions(0.0, dtype or x.dtype, keep_sum=False))
    assert isinstance(normed, Tensor)
    return normed


def dropout_add(op: str, x: Tensor, residual: Tensor, dropout_p: float, seed: Tensor | None = None) -> Tensor:
    """Return `dropout(x) + residual`, with the mask that a norm would draw."""
    if dropout_p == 0 or not use_kernels(op, x):
        return torch_dropout(x, dropout_p, residual)
    return apply(DropoutAdd, x, residual, seed_for(dropout_p, x, seed), dropout_p)


def dtypes_beside(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """Return what a residual or a norm's parameter may be: under autocast, fp32 meets 16 bits either way round."""
    return (dtype, torch.float16, torch.bfloat16) if dtype == torch.float32 else (dtype, torch.float32)


def check_norm(
    op: str, prefix: str, norm: Norm, width: int, dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    """Errors name the norm's fields after `prefix`."""
    if norm.weight is not None:
        check_tensor(op, prefix + "weight", norm.weight, dtypes=dtypes, shape=(width,), device=device)
    elif norm.weight_offset:
        raise ValueError(f"{op}: {prefix}weight_offset was given without a weight")
    if norm.bias is not None:
        check_tensor(op, prefix + "bias", norm.bias, dtypes=dtypes, shape=(width,), device=device)
    check_constant(op, prefix + "eps", norm.eps)
    check_constant(op, prefix + "weight_offset", norm.weight_offset)
    if not norm.eps >= 0:
        raise ValueError(f"{op}: {prefix}eps must not be negative, but is {norm.eps}")


def _checked_add_norm(
    op: str,
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    dropout_p: float,
    return_sum: bool,
    out_dtype: torch.dtype | None,
) -> Result:
    check_rows(op, "x", x)
    shape = x.shape
    dtypes = dtypes_beside(x.dtype)
    device = x.device
    if residual is not None:
        check_tensor(op, "residual", residual, dtypes=dtypes, shape=shape, device=device)
    check_norm(op, "", norm, shape[-1], dtypes, device)
    check_probability(op, "dropout_p", dropout_p)
    if out_dtype is not None:
        check_choice(op, "out_dtype", out_dtype, dtypes)
    norm = Norm(norm.weight, norm.bias, float(norm.eps), norm.rms, float(norm.weight_offset))
    return add_norm(op, x, residual, norm, NormOptions(float(dropout_p), out_dtype or x.dtype, bool(return_sum)))


class _Keywords(TypedDict, total=False):
    eps: float
    weight_offset: float
    dropout_p: float
    out_dtype: torch.dtype | None


@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    return_sum: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Tensor: ...
@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    return_sum: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    return_sum: bool,
    **options: Unpack[_Keywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    dropout_p: float = 0.0,
    return_sum: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`layer_norm(dropout(x) + residual)` over the last axis, in one kernel.

    `residual`, `weight` and `bias` may each be None, and may be fp32 beside a 16-bit `x`. The result has
    `out_dtype`, by default that of `x`. With `return_sum` it is `(normed, dropout(x) + residual)`, and the sum
    has the wider of its terms' dtypes: a pre-norm block passes it on as the next residual.
    The scale is `weight_offset + weight`, summed in fp32; Gemma's offset is 1.
    """
    norm = Norm(weight, bias, eps, False, weight_offset)
    return _checked_add_norm("add_layer_norm", x, residual, norm, dropout_p, return_sum, out_dtype)


@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    *,
    return_sum: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Tensor: ...
@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    *,
    return_sum: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    *,
    return_sum: bool,
    **options: Unpack[_Keywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    dropout_p: float = 0.0,
    return_sum: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`rms_norm(dropout(x) + residual)` over the last axis. The arguments are `add_layer_norm`'s."""
    norm = Norm(weight, None, eps, True, weight_offset)
    return _checked_add_norm("add_rms_norm", x, residual, norm, dropout_p, return_sum, out_dtype)
