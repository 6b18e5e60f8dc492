"""Attention's kernel ops, their autograd Function, and the choice between it and the torch path."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.attn.interface import Gradients, Inputs, Options, Outputs, Wanted
from fusedformer.kernels.launching import runtime
from fusedformer.ops.attn.arguments import check_offset_values
from fusedformer.ops.dropout import seed_for
from fusedformer.ops.support.backends import use_kernels
from fusedformer.ops.support.library import apply, first_order_only, kernel_op, needs_gradient, recorded
from fusedformer.ops.torch_path.attention.direct import Attended
from fusedformer.ops.torch_path.attention.packed import packed_attention
from fusedformer.ops.torch_path.attention.padded import padded_attention

LARGEST_HEAD = 256
_VECTOR = 8  # 16-bit elements in the widest load


def empty_like_heads(tensor: Tensor, width: int | None = None) -> Tensor:
    """Return a buffer like `tensor`, of any `width`. If heads were split off by a view, merging them is one too."""
    *outer, own_width = tensor.shape
    width = own_width if width is None else width
    if len(outer) == 3 and (strides := tensor.stride())[1] < strides[2]:
        batch_size, heads, length = outer
        strides = (length * heads * width, width, heads * width, 1)
        return runtime.fresh(tensor.new_empty_strided((batch_size, heads, length, width), strides))
    return runtime.empty((*outer, width), tensor)


@kernel_op("attention_forward", launcher="attn.launchers:forward")
def attention_forward(inputs: Inputs, options: Options, return_lse: bool) -> Outputs:
    """`inputs` have passed through `for_kernels`, and hold a seed if and only if there is dropout."""
    q = inputs.q[:, : -2 * options.kv_heads] if inputs.k is None else inputs.q
    first, heads, *lengths, _ = q.shape
    rows = (first, heads, *lengths) if lengths else (heads, first)
    return Outputs(
        empty_like_heads(q, None if inputs.v is None else inputs.v.shape[-1]),
        runtime.empty(rows, q, torch.int64),
        runtime.empty(rows, q, torch.float32) if return_lse else None,
    )


@kernel_op("attention_backward", launcher="attn.launchers:backward")
def attention_backward(
    inputs: Inputs,
    options: Options,
    out: Tensor,
    statistics: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    wanted: Wanted,
) -> Gradients:
    """The gradients of q, k and v are stacked as those are. `grad_lse` is contiguous."""
    gradients = dict.fromkeys(Gradients._fields)
    for name, is_wanted in wanted._asdict().items():
        if is_wanted:
            x = getattr(inputs, name)
            gradients[name] = empty_like_heads(x) if name in ("q", "k", "v") else runtime.empty(x.shape, x)
    return Gradients(**gradients)


@recorded
def _backward(
    options: Options, needs_grad: tuple[bool, ...], grad_out: Tensor, grad_lse: Tensor | None, *saved: Any
) -> tuple[Tensor | None, ...]:
    """Return the gradient of each field of `Inputs` that was given."""
    out, statistics, *inputs = saved
    needs = dict(zip(Inputs._fields, needs_grad, strict=False))
    wanted = Wanted(*[needs.get(name, False) for name in Wanted._fields])
    gradients = attention_backward(Inputs(*inputs), options, out, statistics, grad_out, grad_lse, wanted)
    return Inputs(**gradients._asdict())[: len(inputs)]


class Attention(torch.autograd.Function):
    """Takes the fields of `Inputs`, which may stop after `v`: autograd spends time on every argument, even a None."""

    @staticmethod
    def forward(ctx: Any, options: Options, return_lse: bool, *inputs: Any) -> Tensor | Attended:
        out, statistics, lse = attention_forward(Inputs(*inputs), options, return_lse)
        ctx.save_for_backward(out, statistics, *inputs)
        ctx.set_materialize_grads(False)
        ctx.options = options
        return (out, lse) if return_lse else out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        out, *others = ctx.saved_tensors
        if grad_out is None:
            grad_out = torch.zeros_like(out)
        elif not torch.compiler.is_compiling() and grad_out.stride(-1) != 1:
            grad_out = grad_out.contiguous()
        needs_grad = ctx.needs_input_grad[2:]  # after `options` and `return_lse`
        return None, None, *_backward(ctx.options, needs_grad, grad_out, runtime.contiguous(grad_lse), out, *others)


def _in_whole_vectors(per_score: Tensor, key_count: int) -> Tensor:
    """Return a mask or bias whose rows load a vector at a time. One copy spares every head and sequence a gather."""
    if per_score.shape[3] != key_count or per_score.stride(3) == 0:  # one value serves the whole row
        return per_score
    missing = -per_score.shape[3] % _VECTOR
    if per_score.stride(3) == 1 and missing == 0:
        return per_score
    if not per_score.requires_grad:  # copy what an expanded tensor repeats only once
        per_score = per_score[tuple(slice(None if stride else 1) for stride in per_score.stride())]
    return F.pad(per_score, (0, missing)).contiguous()


def for_kernels(inputs: Inputs, options: Options, key_count: int) -> tuple[Inputs, Options]:
    """Return a call as the kernels take it. Any copy is differentiable, so call this outside a Function."""
    if inputs.query_offsets is not None and not torch.compiler.is_compiling():
        # Routes change only at powers of two, so batches of other lengths can share one recorded launch.
        longest_q, longest_k = map(runtime.next_power_of_2, (options.max_seqlen_q, options.max_seqlen_k))
        options = options._replace(max_seqlen_q=longest_q, max_seqlen_k=longest_k)
    query_offsets = runtime.contiguous(inputs.query_offsets)
    key_offsets = runtime.contiguous(inputs.key_offsets)
    if query_offsets is not None and key_offsets is not None and query_offsets.shape[0] == 1:
        # No sequence would mean no program to clear the unused rows, so add an empty one.
        query_offsets = query_offsets.repeat(2)
        key_offsets = key_offsets.repeat(2)
    inputs = inputs._replace(
        bias=None if inputs.bias is None else _in_whole_vectors(inputs.bias, key_count),
        mask=None if inputs.mask is None else _in_whole_vectors(inputs.mask, key_count),
        key_mask=runtime.contiguous(inputs.key_mask),
        query_offsets=query_offsets,
        key_offsets=key_offsets,
        sinks=runtime.contiguous(inputs.sinks),
    )
    return inputs, options


def runs_kernels(op: str, q: Tensor, v: Tensor | None) -> bool:
    fits = q.shape[-1] <= LARGEST_HEAD and (v is None or v.shape[-1] <= LARGEST_HEAD)
    return use_kernels(op, q, None if fits else f"the kernels take head sizes of at most {LARGEST_HEAD}")


def _key_count(inputs: Inputs) -> int:
    keys = inputs.q if inputs.k is None else inputs.k
    return keys.shape[2 if inputs.query_offsets is None else 0]


def _attend_with_torch(op: str, inputs: Inputs, options: Options, return_lse: bool) -> Attended:
    if inputs.query_offsets is None:
        return padded_attention(inputs, options, return_lse)
    if not inputs.q.is_cpu:  # where `checked_options` left the offsets' values to the kernels
        row_counts = inputs.q.shape[0], _key_count(inputs)
        longest = options.max_seqlen_q, options.max_seqlen_k
        check_offset_values(op, inputs.query_offsets, inputs.key_offsets, row_counts, longest)
    return packed_attention(inputs, options, return_lse)


def attend(op: str, inputs: Inputs, options: Options, return_lse: bool = False) -> Attended:
    """Return padded or packed attention of checked input: (out, the logsumexp if it is asked for)."""
    if not runs_kernels(op, inputs.q, inputs.v):
        return _attend_with_torch(op, inputs, options, return_lse)
    if options.dropout_p or inputs.seed is not None:
        inputs = inputs._replace(seed=seed_for(options.dropout_p, inputs.q, inputs.seed))
    q, k, v, *optional = inputs
    tensors: Sequence[Tensor | None] = q, k, v
    if any(tensor is not None for tensor in optional):
        inputs, options = for_kernels(inputs, options, _key_count(inputs))
        tensors = inputs
    if not needs_gradient(*tensors):
        out, _, lse = attention_forward(inputs, options, return_lse)
        return out, lse
    result = apply(Attention, options, return_lse, *tensors)
    return result if return_lse else (result, None)
