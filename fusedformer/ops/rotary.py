"""Rotary position embeddings (RoPE), fused with the per-head RMSNorm that may come before them (QK-norm)."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from fusedformer.kernels.calls import RopeOptions, RopeTables
from fusedformer.kernels.launching import runtime
from fusedformer.ops.attn.function import empty_like_heads
from fusedformer.ops.norm import Norm, NormLike, check_norm, normalise
from fusedformer.ops.support.backends import use_kernels
from fusedformer.ops.support.checks import FLOAT_DTYPES, check_tensor
from fusedformer.ops.support.library import apply, first_order_only, kernel_op, needs_gradient
from fusedformer.ops.support.precision import cast
from fusedformer.ops.torch_path.rotary import torch_rope

_LARGEST_HEAD = 1024


def is_fusable(norm: NormLike | None) -> TypeGuard[Norm | None]:
    """Whether the kernels can apply this norm themselves."""
    return norm is None or (isinstance(norm, Norm) and norm.rms and norm.bias is None)


def kernel_arguments(
    q_norm: Norm | None, k_norm: Norm | None, interleaved: bool
) -> tuple[Tensor | None, Tensor | None, RopeOptions]:
    """Return the weights of two fusable norms, and the kernel ops' options."""
    q_weight, q_eps, q_offset = _unpack(q_norm)
    k_weight, k_eps, k_offset = _unpack(k_norm)
    return q_weight, k_weight, RopeOptions(bool(interleaved), q_eps, k_eps, q_offset, k_offset)


def _unpack(norm: Norm | None) -> tuple[Tensor | None, float | None, float]:
    return (None, None, 0.0) if norm is None else (norm.weight, float(norm.eps), float(norm.weight_offset))


class RopeWanted(NamedTuple):
    q_weight: bool
    k_weight: bool


def _weight_gradients(tables: RopeTables, wanted: RopeWanted) -> tuple[Tensor | None, Tensor | None]:
    def buffer_for(weight: Tensor | None, is_wanted: bool) -> Tensor | None:
        return runtime.empty(weight.shape, weight) if weight is not None and is_wanted else None

    return buffer_for(tables.q_weight, wanted.q_weight), buffer_for(tables.k_weight, wanted.k_weight)


@kernel_op("rope_forward", launcher="rotary:forward")
def rope_forward(q: Tensor, k: Tensor, tables: RopeTables, options: RopeOptions) -> tuple[Tensor, Tensor]:
    return empty_like_heads(q), empty_like_heads(k)


@kernel_op("rope_forward_stacked", launcher="rotary:forward_stacked")
def rope_forward_stacked(stacked: Tensor, kv_heads: int, tables: RopeTables, options: RopeOptions) -> Tensor:
    """For the heads of q, k and v side by side. The values are copied."""
    return empty_like_heads(stacked)


@kernel_op("rope_backward", launcher="rotary:backward")
def rope_backward(
    grad_q_out: Tensor,
    grad_k_out: Tensor,
    q: Tensor | None,
    k: Tensor | None,
    tables: RopeTables,
    options: RopeOptions,
    wanted: RopeWanted,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Return the gradients of q, k and the two weights. Only a norm needs forward's `q` or `k`."""
    return empty_like_heads(grad_q_out), empty_like_heads(grad_k_out), *_weight_gradients(tables, wanted)


@kernel_op("rope_backward_in_place", launcher="rotary:backward_in_place", mutates=("grad_q", "grad_k"))
def rope_backward_in_place(
    grad_q: Tensor,
    grad_k: Tensor,
    q: Tensor | None,
    k: Tensor | None,
    tables: RopeTables,
    options: RopeOptions,
    wanted: RopeWanted,
) -> tuple[Tensor | None, Tensor | None]:
    """As `rope_backward`, for a caller that owns `grad_q` and `grad_k`. Returns the weights' gradients."""
    return _weight_gradients(tables, wanted)


class Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: RopeOptions, q: Tensor, k: Tensor, *tables: Any) -> tuple[Tensor, Tensor]:
        unnormed_q = None if options.q_eps is None else q
        unnormed_k = None if options.k_eps is None else k
        ctx.save_for_backward(unnormed_q, unnormed_k, *tables)
        ctx.options = options
        return rope_forward(q, k, RopeTables(*tables), options)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_q_out: Tensor, grad_k_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, *tables = ctx.saved_tensors
        wanted = RopeWanted(*ctx.needs_input_grad[-2:])
        grad_q, grad_k, grad_q_weight, grad_k_weight = rope_backward(
            grad_q_out, grad_k_out, q, k, RopeTables(*tables), ctx.options, wanted
        )
        return None, grad_q, grad_k, None, None, grad_q_weight, grad_k_weight


def check_tables(op: str, q_shape: Sequence[int], device: torch.device, cos: Tensor, sin: Tensor) -> None:
    """Check the tables against queries of this shape."""
    size = q_shape[-1]
    is_packed = len(q_shape) == 3
    shape: tuple[int | str, ...] = q_shape[0 if is_packed else 2], "pairs"
    if not is_packed and isinstance(cos, Tensor) and cos.dim() == 3:
        shape = 1 if cos.shape[0] == 1 else q_shape[0], *shape
    check_tensor(op, "cos", cos, shape=shape, device=device)
    check_tensor(op, "sin", sin, shape=cos.shape, device=device)
    if not 0 < 2 * cos.shape[-1] <= size:
        raise ValueError(
            f"{op}: cos has {cos.shape[-1]} columns, but takes one for each pair of features to rotate, and a head "
            f"has {size // 2} pairs; of a table that repeats its first half, pass only that half"
        )


def check_norms(op: str, size: int, device: torch.device, q_norm: NormLike | None, k_norm: NormLike | None) -> None:
    for name, norm in ("q_norm", q_norm), ("k_norm", k_norm):
        if isinstance(norm, Norm):
            check_norm(op, f"{name}.", norm, size, FLOAT_DTYPES, device)
        elif not (norm is None or callable(norm)):
            raise TypeError(f"{op}: {name} must be an ff.Norm or a callable, not {type(norm).__name__}")


def why_unsupported(head_size: int, cos: Tensor, sin: Tensor) -> str | None:
    """Return why the kernels cannot rotate such heads by these tables, if they cannot."""
    if needs_gradient(cos, sin):
        return "cos or sin needs a gradient"
    if head_size % 2 or head_size > _LARGEST_HEAD:
        return f"the head size, {head_size}, is odd or above {_LARGEST_HEAD}"
    return None


def _normed(heads: Tensor, norm: NormLike | None) -> Tensor:
    return heads if norm is None else cast(normalise("rope", norm, heads), heads.dtype)


def _with_fusable_norm(heads: Tensor, norm: NormLike | None) -> tuple[Tensor, Norm | None]:
    """Return the heads and the norm that is left for the kernel. One that it cannot apply is applied here."""
    return (heads, norm) if is_fusable(norm) else (_normed(heads, norm), None)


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
    """Rotate each pair of features in the queries and keys by its angle, in one kernel. Returns `(q, k)`.

    Args:
        q, k: padded [B, H, L, D] and [B, Hkv, L, D], or packed [T, H, D] and [T, Hkv, D], with any strides.
        cos, sin: one column for each pair that is rotated: [L, P] or [B, L, P], or if packed [T, P]. Features from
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
        return torch_rope(_normed(q, q_norm), _normed(k, k_norm), cos, sin, interleaved)
    q, fused_q_norm = _with_fusable_norm(q, q_norm)
    k, fused_k_norm = _with_fusable_norm(k, k_norm)
    q_weight, k_weight, options = kernel_arguments(fused_q_norm, fused_k_norm, interleaved)
    tables = RopeTables(cos, sin, q_weight, k_weight)
    if needs_gradient(q, k, q_weight, k_weight):
        return apply(Rope, options, q, k, *tables)
    return rope_forward(q, k, tables, options)
