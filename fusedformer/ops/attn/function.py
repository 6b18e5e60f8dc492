"""Attention's autograd Function, and the choice between it and the torch path."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fusedformer.kernels import runtime
from fusedformer.kernels.attn.call import Inputs, Options, parse
from fusedformer.ops.backends import use_kernels
from fusedformer.ops.dropout import seed_for
from fusedformer.ops.library import distinct, kernel_op, needs_gradient
from fusedformer.ops.torch_path.attention.packed import packed_attention
from fusedformer.ops.torch_path.attention.padded import padded_attention

_LARGEST_HEAD = 256
_INPUTS_SCHEMA = (
    "Tensor q, Tensor? k, Tensor? v, Tensor? bias, Tensor? key_mask, Tensor? mask, Tensor? query_offsets, "
    "Tensor? key_offsets, Tensor? seed, Tensor? position_bias, Tensor? sinks"
)
OPTIONS_SCHEMA = (
    "float scale, SymInt kv_heads, SymInt? left, SymInt? right, bool bottom_right, float? softcap, float dropout_p, "
    "SymInt max_seqlen_q, SymInt max_seqlen_k"
)


def empty_like_heads(tensor: Tensor, width: int) -> Tensor:
    """A buffer like `tensor` but for its width. If heads were split off by a view, merging them is one too."""
    *outer, _ = tensor.shape
    if len(outer) == 3 and (strides := tensor.stride())[1] < strides[2]:
        batch_size, heads, length = outer
        strides = (length * heads * width, width, heads * width, 1)
        return runtime.fresh(tensor.new_empty_strided((batch_size, heads, length, width), strides))
    return runtime.empty((*outer, width), tensor)


@kernel_op(
    f"attention_forward({_INPUTS_SCHEMA}, {OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    launcher="attn.launchers:forward",
)
def _forward_op(
    q: Tensor, k: Tensor | None, v: Tensor | None, bias: Tensor | None, *rest: Any
) -> tuple[Tensor | None, ...]:
    """(out, lse, lse_rest)"""
    if k is None:
        q = q[:, : -2 * parse((q, k, v, bias, *rest))[1].kv_heads]
    first, heads, *lengths, size = q.shape
    rows = (first, heads, *lengths) if lengths else (heads, first)
    return (
        empty_like_heads(q, size if v is None else v.shape[-1]),
        runtime.empty(rows, q, torch.float32),
        None if bias is None else runtime.empty(rows, q, torch.float32),
    )


@kernel_op(
    f"attention_backward({_INPUTS_SCHEMA}, {OPTIONS_SCHEMA}, Tensor out, Tensor lse, Tensor? lse_rest, "
    "Tensor grad_out, Tensor? grad_lse, bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor)",
    launcher="attn.launchers:backward",
)
def _backward_op(*arguments: Any) -> tuple[Tensor | None, ...]:
    """The gradients of q, k and v, stacked as those are, and of the bias."""
    *operands, bias = arguments[:4]
    *wanted, wants_bias = arguments[-1]
    return (
        *(empty_like_heads(x, x.shape[-1]) if wants else None for x, wants in zip(operands, wanted, strict=True)),
        runtime.empty(bias.shape, bias) if wants_bias else None,
    )


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        out, lse, lse_rest = _forward_op(*inputs, *options)
        ctx.save_for_backward(*inputs, out, lse, lse_rest)
        ctx.set_materialize_grads(False)
        ctx.options = options
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        *inputs, out, lse, lse_rest = ctx.saved_tensors
        if grad_out is None:
            grad_out = torch.zeros_like(out)
        wanted = list(ctx.needs_input_grad[1:5])
        gradients = _backward_op(*inputs, *ctx.options, out, lse, lse_rest, grad_out, grad_lse, wanted)
        return None, *gradients, *[None] * (len(inputs) - len(gradients))


def runs_kernels(op: str, q: Tensor, v: Tensor | None) -> bool:
    fits = q.shape[-1] <= _LARGEST_HEAD and (v is None or v.shape[-1] <= _LARGEST_HEAD)
    return use_kernels(op, q, None if fits else f"the kernels take head sizes of at most {_LARGEST_HEAD}")


def attend(op: str, inputs: Inputs, options: Options, return_lse: bool = False) -> tuple[Tensor, Any]:
    """Padded or packed attention on checked input: (out, lse). The latter is valid only if asked for."""
    if inputs.sinks is not None or inputs.position_bias is not None or not runs_kernels(op, inputs.q, inputs.v):
        torch_path = padded_attention if inputs.query_offsets is None else packed_attention
        return torch_path(inputs, options, return_lse)
    tensors = inputs._replace(seed=seed_for(options.dropout_p, inputs.q, inputs.seed))
    if needs_gradient(*tensors[:4]):
        return Attention.apply(options, *distinct(*tensors))
    return _forward_op(*tensors, *options)[:2]
