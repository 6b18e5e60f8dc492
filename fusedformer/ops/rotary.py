"""Rotary position embeddings (RoPE), fused with the per-head RMSNorm that may come before them (QK-norm)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.calls import RopeOptions
from fusedformer.kernels.launching import runtime
from fusedformer.ops.attn.function import empty_like_heads
from fusedformer.ops.norm import Norm, NormLike, check_norm, normalise
from fusedformer.ops.support.backends import use_kernels
from fusedformer.ops.support.checks import FLOAT_DTYPES, check_tensor
from fusedformer.ops.support.library import apply, first_order_only, kernel_op, needs_gradient
from fusedformer.ops.support.precision import at_least_fp32, cast

_LARGEST_HEAD = 1024


def is_fusable(norm: NormLike | None) -> bool:
    """Whether the kernels can apply this norm themselves."""
    return norm is None or (isinstance(norm, Norm) and norm.rms and norm.bias is None)


def kernel_arguments(q_norm: Any, k_norm: Any, interleaved: bool) -> tuple[Tensor | None, Tensor | None, RopeOptions]:
    """The kernel ops' `q_weight`, `k_weight` and `options`, for fusable norms."""
    q_weight, q_eps, q_offset = _unpack(q_norm)
    k_weight, k_eps, k_offset = _unpack(k_norm)
    return q_weight, k_weight, RopeOptions(bool(interleaved), q_eps, k_eps, q_offset, k_offset)


def _unpack(norm: Norm | None) -> tuple[Tensor | None, float | None, float]:
    return (None, None, 0.0) if norm is None else (norm.weight, float(norm.eps), float(norm.weight_offset))


def _empty_gradient(weight: Tensor | None, wanted: bool) -> Tensor | None:
    return runtime.empty(weight.shape, weight) if weight is not None and wanted else None


@kernel_op("rope_forward", launcher="rotary:forward")
def rope_forward(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    options: RopeOptions,
) -> tuple[Tensor, Tensor]:
    return empty_like_heads(q), empty_like_heads(k)


@kernel_op("rope_forward_stacked", launcher="rotary:forward_stacked")
def rope_forward_stacked(
    stacked: Tensor,
    kv_heads: int,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    options: RopeOptions,
) -> Tensor:
    """For the heads of q, k and v side by side. The values are copied."""
    return empty_like_heads(stacked)


@kernel_op("rope_backward", launcher="rotary:backward")
def rope_backward(
    grad_q_out: Tensor,
    grad_k_out: Tensor,
    q: Tensor | None,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    options: RopeOptions,
    wants_q_weight: bool,
    wants_k_weight: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of q, k and the two weights. Only a norm needs forward's `q` or `k`."""
    weight_gradients = _empty_gradient(q_weight, wants_q_weight), _empty_gradient(k_weight, wants_k_weight)
    return empty_like_heads(grad_q_out), empty_like_heads(grad_k_out), *weight_gradients


@kernel_op("rope_backward_in_place", launcher="rotary:backward_in_place", mutates=("grad_q", "grad_k"))
def rope_backward_in_place(
    grad_q: Tensor,
    grad_k: Tensor,
    q: Tensor | None,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    options: RopeOptions,
    wants_q_weight: bool,
    wants_k_weight: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """As `rope_backward`, for a caller that owns `grad_q` and `grad_k`. Returns the weights' gradients."""
    return _empty_gradient(q_weight, wants_q_weight), _empty_gradient(k_weight, wants_k_weight)


class Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        options: RopeOptions,
    ) -> tuple[Tensor, Tensor]:
        unnormed = None if options.q_eps is None else q, None if options.k_eps is None else k
        ctx.save_for_backward(*unnormed, cos, sin, q_weight, k_weight)
        ctx.options = options
        return rope_forward(q, k, cos, sin, q_weight, k_weight, options)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_q_out: Tensor, grad_k_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, cos, sin, q_weight, k_weight = ctx.saved_tensors
        *_, wants_q_weight, wants_k_weight, _ = ctx.needs_input_grad
        grad_q, grad_k, grad_q_weight, grad_k_weight = rope_backward(
            grad_q_out, grad_k_out, q, k, cos, sin, q_weight, k_weight, ctx.options, wants_q_weight, wants_k_weight
        )
        return grad_q, grad_k, None, None, grad_q_weight, grad_k_weight, None


def _torch_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Each feature times its cosine, plus its partner times a signed sine."""
    pairs, size, dtype = cos.shape[-1], q.shape[-1], at_least_fp32(q.dtype)
    head_axis, side_axis = -3 if q.dim() == 4 else -2, -1 if interleaved else -2
    cos, sin = cast(cos, dtype).unsqueeze(head_axis), cast(sin, dtype).unsqueeze(head_axis)
    cos, sin = (torch.stack(sides, side_axis).flatten(-2) for sides in ((cos, cos), (-sin, sin)))

    def turn(heads: Tensor) -> Tensor:
        partners = heads.unflatten(-1, (pairs, 2)).flip(-1).flatten(-2) if interleaved else heads.roll(pairs, -1)
        return cast(torch.addcmul(heads * cos, partners, sin), heads.dtype)

    def turn_leading_features(heads: Tensor) -> Tensor:
        turning, rest = heads.split([2 * pairs, size - 2 * pairs], -1)
        return torch.cat([turn(turning), rest], -1)

    return (turn(q), turn(k)) if 2 * pairs == size else (turn_leading_features(q), turn_leading_features(k))


def check_tables(op: str, q_shape: Sequence[int], device: torch.device, cos: Tensor, sin: Tensor) -> None:
    """Check the tables against queries of this shape."""
    size, is_packed = q_shape[-1], len(q_shape) == 3
    shape: tuple[int | str, ...] = q_shape[0 if is_packed else 2], "pairs"
    if not is_packed and isinstance(cos, Tensor) and cos.dim() == 3:
        shape = 1 if cos.shape[0] == 1 else q_shape[0], *shape
    check_tensor(op, "cos", cos, shape=shape, device=device)
    check_tensor(op, "sin", sin, shape=cos.shape, device=device)
    if not 0 < 2 * cos.shape[-1] <= size:
        raise ValueError(
            f"{op}: cos has {cos.shape[-1]} columns, but takes one for each pair of features that turns, and a head "
            f"has {size // 2} pairs; of a table that repeats its first half, pass only that half"
        )


def check_norms(op: str, size: int, device: torch.device, q_norm: NormLike | None, k_norm: NormLike | None) -> None:
    for name, norm in ("q_norm", q_norm), ("k_norm", k_norm):
        if isinstance(norm, Norm):
            check_norm(op, f"{name}.", norm, size, FLOAT_DTYPES, device)
        elif not (norm is None or callable(norm)):
            raise TypeError(f"{op}: {name} must be an ff.Norm or a callable, not {type(norm).__name__}")


def why_unsupported(head_size: int, cos: Tensor, sin: Tensor) -> str | None:
    """Why the kernels cannot turn such heads by these tables, if they cannot."""
    if needs_gradient(cos, sin):
        return "cos or sin needs a gradient"
    if head_size % 2 or head_size > _LARGEST_HEAD:
        return f"the head size, {head_size}, is odd or above {_LARGEST_HEAD}"
    return None


def _normed(heads: Tensor, norm: NormLike | None) -> Tensor:
    return heads if norm is None else cast(normalise("rope", norm, heads), heads.dtype)


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    q_norm: NormLike | None = None,
    k_norm: NormLike | None = None,
) -> tuple[Tensor, Tensor]:
    """Turn each pair of features in the queries and keys by its angle, in one kernel. Returns `(q, k)`.

    Args:
        q, k: padded [B, H, L, D] and [B, Hkv, L, D], or packed [T, H, D] and [T, Hkv, D], with any strides.
        cos, sin: one column for each pair that turns: [L, P] or [B, L, P], or if packed [T, P]. Features from
            2P on stay as they are (partial rotary).
        interleaved: pair feature 2i with 2i + 1 (GPT-J), and not i with i + P (Llama, GPT-NeoX).
        q_norm, k_norm: applied to each head first. An `ff.Norm` with `rms=True` is fused; any callable works.
    """
    op = "rope"
    check_tensor(op, "q", q)
    if q.dim() not in (3, 4):
        raise ValueError(f"{op}: q has shape {list(q.shape)}, expected [B, H, L, D] or packed [T, H, D]")
    check_tensor(op, "k", k, dtypes=(q.dtype,), shape=(q.shape[0], "Hkv", *q.shape[2:]), device=q.device)
    check_tables(op, q.shape, q.device, cos, sin)
    check_norms(op, q.shape[-1], q.device, q_norm, k_norm)
    if not use_kernels(op, q, why_unsupported(q.shape[-1], cos, sin)):
        return _torch_rope(_normed(q, q_norm), _normed(k, k_norm), cos, sin, interleaved)
    if not is_fusable(q_norm):
        q, q_norm = _normed(q, q_norm), None
    if not is_fusable(k_norm):
        k, k_norm = _normed(k, k_norm), None
    q_weight, k_weight, options = kernel_arguments(q_norm, k_norm, interleaved)
    if needs_gradient(q, k, q_weight, k_weight):
        return apply(Rope, q, k, cos, sin, q_weight, k_weight, options)
    return rope_forward(q, k, cos, sin, q_weight, k_weight, options)
