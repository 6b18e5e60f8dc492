"""Attention to all keys at once: by torch's fused CPU op where that is right, and by the formula elsewhere.

Here q, k and v are [B, H, L, D] and not stacked, `mask` includes the key mask, and hidden keys and values are finite.
`diagonal` is the key at the first query's own position: a number, or [B, 1, 1, 1].
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa  # bound now: ours may take its place in F

from fusedformer import _torch_compat
from fusedformer.kernels.attn.interface import Inputs, Options, features
from fusedformer.ops.dropout import torch_dropout
from fusedformer.ops.support.backends import can_read_values
from fusedformer.ops.support.library import needs_gradient
from fusedformer.ops.support.precision import at_least_fp32, cast, without_autocast

# Beside a bias, the fused op's backward pass would lose the denominator of a row whose bias is very large.
_FUSED_IN_TRAINING = {"mask", "left", "right"}
_FUSED_IN_INFERENCE = _FUSED_IN_TRAINING | {"bias", "position_bias"}
_MOST_KEYS_FOR_THE_FORMULA = 32  # up to here it trains faster than the fused op, and keeps no more
VECTOR_WIDTH = 16  # of fp32, on the widest CPUs

Attended = tuple[Tensor, Tensor | None]  # a result, and its logsumexp if that was asked for


def is_transformed() -> bool:
    return _torch_compat.in_functorch_transform() or _torch_compat.in_forward_mode()


def _can_branch_on(tensor: Tensor) -> bool:
    """Not while anything traces or transforms the call, or stands in for its tensors."""
    return tensor.is_cpu and can_read_values(tensor) and not _torch_compat.dispatcher_has_listeners()


def intersect(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Return what two masks both show, where None shows everything."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


def _mask_and_bias(inputs: Inputs, options: Options, diagonal: Tensor | int) -> tuple[Tensor | None, Tensor | None]:
    """Return the mask with the window written into it, and the bias with the position bias added."""
    q, k, _ = inputs.qkv
    mask = inputs.mask
    bias = inputs.bias
    device = q.device
    if not options.has_window and inputs.position_bias is None:
        return mask, bias
    own_positions = torch.arange(q.shape[2], device=device).view(1, 1, -1, 1) + diagonal
    ahead = torch.arange(k.shape[2], device=device) - own_positions
    if options.left is not None:
        mask = intersect(mask, ahead >= -options.left)
    if options.right is not None:
        mask = intersect(mask, ahead <= options.right)
    if inputs.position_bias is not None:
        radius = inputs.position_bias.shape[1] // 2
        table = inputs.position_bias.T.to(at_least_fp32(inputs.position_bias.dtype))
        # Unlike indexing, an embedding sums its gradient in a fixed order on every device.
        by_position = F.embedding(ahead[:, 0].clamp(-radius, radius) + radius, table).movedim(3, 1).contiguous()
        bias = by_position if bias is None else bias + by_position
    return mask, bias


def softmax_weights(inputs: Inputs, options: Options, diagonal: Tensor | int, return_lse: bool = False) -> Attended:
    """Return the [B, H, Lq, Lk] weights, in fp32 at least, and their logsumexp if asked for."""
    q, k, _ = inputs.qkv
    dtype = at_least_fp32(q.dtype)
    mask, bias = _mask_and_bias(inputs, options, diagonal)
    scores = _grouped_matmul(_by_head(q, dtype), _by_head(k, dtype).mT)
    scale = options.scale
    if options.softcap is not None:
        scores = torch.tanh(scores * (scale / options.softcap))
        scale = options.softcap
    if mask is not None:  # as a term it is usually smaller than the scores, and costs nothing in backward
        bias = torch.where(mask, scores.new_zeros(()) if bias is None else bias, -math.inf)
    scores = scores * scale if bias is None else torch.add(cast(bias, dtype), scores, alpha=scale)
    if inputs.sinks is not None:
        scores = torch.cat([scores, inputs.sinks.to(dtype).view(-1, 1, 1).expand(*scores.shape[:3], 1)], 3)
    lse = None
    if return_lse:
        sees_nothing = (scores == -math.inf).all(-1)
        lse = scores.masked_fill(sees_nothing[..., None], 0).logsumexp(-1).masked_fill(sees_nothing, -math.inf)
    weights = _torch_compat.softmax_or_zeros(scores) if _may_hide_a_whole_row(bias) else scores.softmax(-1)
    return weights if inputs.sinks is None else weights[..., :-1], lse


def _may_hide_a_whole_row(bias: Tensor | None) -> bool:
    """Looking at the bias is far quicker than a softmax that looks at every score."""
    if bias is None or bias.shape[3] == 0:
        return False
    return not _can_branch_on(bias) or bool(bias.detach().amax(3).isneginf().any())


def _by_head(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return each head's rows together. Left to itself, a matmul would copy the keys one element at a time."""
    if tensor.dtype != dtype:
        return tensor.to(dtype, memory_format=torch.contiguous_format)
    return tensor.contiguous() if tensor.stride(1) < tensor.stride(2) else tensor


def _grouped_matmul(per_query_head: Tensor, per_key_head: Tensor) -> Tensor:
    """A batched matmul in which neighbouring query heads share a key head (GQA), without copies of it."""
    batch_size, heads, length, width = per_query_head.shape
    kv_heads = per_key_head.shape[1]
    grouped = per_query_head.reshape(batch_size, kv_heads, heads // kv_heads * length, width)
    return (grouped @ per_key_head).view(batch_size, heads, length, per_key_head.shape[3])


def _by_formula(
    inputs: Inputs,
    options: Options,
    diagonal: Tensor | int,
    return_lse: bool = False,
    generator: torch.Generator | None = None,
) -> Attended:
    q, _, v = inputs.qkv
    with without_autocast(q):
        weights, lse = softmax_weights(inputs, options, diagonal, return_lse)
        if generator is None or options.dropout_p in (0, 1):
            weights = torch_dropout(weights, options.dropout_p)
        else:
            draws = torch.rand(weights.shape, generator=generator, dtype=torch.float32, device=weights.device)
            weights = weights * draws.ge_(options.dropout_p).div_(1 - options.dropout_p)
        return cast(_grouped_matmul(weights, _by_head(v, weights.dtype)), q.dtype), lse


def _is_training(inputs: Inputs) -> bool:
    return needs_gradient(inputs.q, inputs.k, inputs.v, inputs.bias, inputs.position_bias)


def can_fuse(inputs: Inputs, options: Options, return_lse: bool) -> bool:
    """Whether torch's fused CPU op can do this call."""
    q, k, v = inputs.qkv
    is_training = _is_training(inputs)
    return (
        q.is_cpu
        and not return_lse
        and features(inputs, options) <= (_FUSED_IN_TRAINING if is_training else _FUSED_IN_INFERENCE)
        and q.shape[3] == v.shape[3]
        and q.stride(3) == k.stride(3) == v.stride(3) == 1
        and (k.shape[2] >= VECTOR_WIDTH or _can_branch_on(q))
        and not is_transformed()
        and not (is_training and not torch.compiler.is_compiling() and _may_have_large_scores(q, k, options.scale))
    )


def _may_have_large_scores(q: Tensor, k: Tensor, scale: float) -> bool:
    """The fused op's backward pass starts from a rounded logsumexp, so its error grows with the scores."""
    if not _can_branch_on(q):
        return True
    if q.numel() == 0 or k.numel() == 0:
        return False
    longest_q, longest_k = (torch.linalg.vector_norm(x.detach(), dim=3).max().item() for x in (q, k))
    return longest_q * longest_k * scale > (2**7 if q.dtype == torch.float32 else 2**13)


def is_plain_causal(inputs: Inputs, options: Options, diagonal: Tensor | int) -> bool:
    """Whether `is_causal=True` says all that torch needs to know."""
    starts_top_left = not isinstance(diagonal, Tensor) and diagonal == 0
    return options.is_causal and starts_top_left and features(inputs, options) == {"right"}


def _by_fused_op(inputs: Inputs, options: Options, diagonal: Tensor | int) -> Tensor:
    q, k, v = inputs.qkv
    dtype = q.dtype
    training = _is_training(inputs)
    if training:  # its backward pass is many times slower in 16 bits
        q, k, v = (cast(tensor, at_least_fp32(dtype)) for tensor in (q, k, v))
    is_causal = is_plain_causal(inputs, options, diagonal)
    mask, bias = (None, None) if is_causal else _mask_and_bias(inputs, options, diagonal)
    if bias is not None:
        bias = bias if bias.dtype == torch.float32 == at_least_fp32(dtype) else bias.to(q.dtype)
        mask = bias if mask is None else torch.where(mask, bias, -math.inf)
    with without_autocast(q):
        out = torch_sdpa(q, k, v, mask, is_causal=is_causal, scale=options.scale, enable_gqa=q.shape[1] != k.shape[1])
    if training and not torch.compiler.is_compiling():
        out = _TwiceDifferentiable.apply(out, q, k, v, inputs.mask, options, diagonal)
    return cast(out, dtype)


class _TwiceDifferentiable(torch.autograd.Function):
    """Passes on the fused op's result, whose backward pass has no derivative; for that the formula steps in."""

    @staticmethod
    def forward(
        ctx: Any,
        out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        options: Options,
        diagonal: Tensor | int,
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, mask)
        ctx.formula = functools.partial(_by_formula, options=options, diagonal=diagonal)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return grad_out, *[None] * 6
        q, k, v, mask = ctx.saved_tensors
        gradients = recomputed_gradients(ctx.formula, Inputs(q, k, v, mask=mask), (grad_out, None))
        return None, gradients.q, gradients.k, gradients.v, None, None, None


def recomputed_gradients(
    attend: Callable[[Inputs], Attended], inputs: Inputs, grad_outputs: Sequence[Tensor | None]
) -> Inputs:
    """Inside a backward pass: run `attend` again, and return an `Inputs` of gradients, differentiable if need be."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the gradients apart where one tensor is passed twice, or one input was computed from another.
        trainable = {name: x.view_as(x) for name, x in inputs._asdict().items() if x is not None and x.requires_grad}
        pairs = zip(attend(inputs._replace(**trainable)), grad_outputs, strict=True)
        terms = [
            (out * grad).sum() for out, grad in pairs if out is not None and grad is not None and out.requires_grad
        ]
    gradients = {}
    if terms:
        found = torch.autograd.grad(terms, list(trainable.values()), create_graph=create_graph, allow_unused=True)
        gradients = dict(zip(trainable, found, strict=True))
    return Inputs._make(map(gradients.get, Inputs._fields))


def attend_directly(
    inputs: Inputs, options: Options, diagonal: Tensor | int, return_lse: bool, generator: torch.Generator | None = None
) -> Attended:
    """Dropout draws from `generator`, if there is one."""
    _, k, _ = inputs.qkv
    has_few_keys = not torch.compiler.is_compiling() and k.shape[2] <= _MOST_KEYS_FOR_THE_FORMULA
    if not (has_few_keys and _is_training(inputs)) and can_fuse(inputs, options, return_lse):
        out = _by_fused_op(inputs, options, diagonal)
        # With less than a vector of keys, the fused op takes a row of NaN scores for a hidden one, and gives zeros.
        if k.shape[2] >= VECTOR_WIDTH or out.select(3, 0).all():
            return out, None
    return _by_formula(inputs, options, diagonal, return_lse, generator)
