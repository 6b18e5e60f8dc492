"""The fused attention sublayer. Q, K and V stay side by side in one buffer, and so do their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.calls import RopeOptions, RopeTables
from fusedformer.ops import rotary
from fusedformer.ops.attn import Inputs, Options, Wanted, attention_backward, attention_forward, unstack
from fusedformer.ops.blocks.fused.function import Call, ColumnSums, Outputs, Passes, is_trainable
from fusedformer.ops.blocks.fused.projections import (
    GroupBackward,
    SavedGroup,
    cast_operands,
    needs_source,
    sum_bias_gradients,
)
from fusedformer.ops.blocks.fused.residual import (
    FusedResidual,
    SavedAdd,
    SavedNorm,
    add_backward,
    add_forward,
    input_backward,
    pre_norm_forward,
)
from fusedformer.ops.support.matmuls import as_rows, in_shape_of

if TYPE_CHECKING:
    from fusedformer.ops.blocks.projection import Projection


class FusedAttention(NamedTuple):
    of_x: tuple[Projection, ...]  # Q, K and V or, in cross-attention, Q
    of_memory: tuple[Projection, ...]  # K and V in cross-attention
    out: Projection
    head_size: int
    q_norm_weight: Tensor | None
    k_norm_weight: Tensor | None
    rope: RopeOptions
    residual: FusedResidual


class FusedBatch(NamedTuple):
    inputs: Inputs  # without q, k, v and the seed
    options: Options
    cos_and_sin: tuple[Tensor, Tensor] | None


class _Saved(NamedTuple):
    pre_norm: SavedNorm | None
    rows: Tensor | None
    of_x: SavedGroup
    memory_rows: Tensor | None
    of_memory: SavedGroup | None
    unnormed: Tensor | None  # Q, K and V before their norms, if they have any
    rope_tables: RopeTables | None
    inputs: Inputs
    attended: Tensor
    statistics: Tensor
    out: SavedGroup
    add: SavedAdd


def split_heads(projected: Tensor, tokens: Sequence[int], head_size: int) -> Tensor:
    """Return a view as [T, heads, D] or [B, heads, L, D], where `tokens` is (T,) or (B, L)."""
    heads = projected.view(*tokens, projected.shape[-1] // head_size, head_size)
    return heads if len(tokens) == 1 else heads.transpose(1, 2)


def _merge_heads(heads: Tensor) -> Tensor:
    """Return a view as [tokens, heads * D]."""
    width = heads.shape[1] * heads.shape[-1]
    return (heads if heads.dim() == 3 else heads.transpose(1, 2)).reshape(-1, width)


def _forward(call: Call, block: FusedAttention, batch: FusedBatch, dtype: torch.dtype, is_training: bool) -> Outputs:
    pre_norm = block.residual.pre_norm
    groups = [block.of_x, [block.out]]
    activations = [call.x] if pre_norm is None else []
    if call.memory is not None:
        groups.insert(1, block.of_memory)
        activations.append(call.memory)
    cast_groups, activations = cast_operands(groups, activations, dtype, call.lora_seeds, join=True)
    x, saved_norm = (activations[0], None) if pre_norm is None else pre_norm_forward(call.x, pre_norm, dtype)

    rows = as_rows(x)
    projected, saved_of_x = cast_groups[0].project(rows)
    qkv = split_heads(projected, x.shape[:-1], block.head_size)

    memory_rows = None
    saved_of_memory = None
    memory_kv = None
    if call.memory is not None:
        memory_rows = as_rows(activations[-1])
        projected, saved_of_memory = cast_groups[1].project(memory_rows)
        memory_kv = split_heads(projected, call.memory.shape[:-1], block.head_size)

    unnormed = None
    tables = None
    if batch.cos_and_sin is not None:
        if block.rope.q_eps is not None or block.rope.k_eps is not None:
            unnormed = qkv
        tables = RopeTables(*batch.cos_and_sin, block.q_norm_weight, block.k_norm_weight)
        qkv = rotary.rope_forward_stacked(qkv, batch.options.kv_heads, tables, block.rope)

    inputs = batch.inputs._replace(q=qkv, k=memory_kv, seed=call.seed if batch.options.dropout_p else None)
    attended, statistics, _ = attention_forward(inputs, batch.options, False)
    branch, saved_out = cast_groups[-1].project(_merge_heads(attended))
    out, summed, saved_add = add_forward(call, block.residual, branch, is_training)

    saved = _Saved(
        pre_norm=saved_norm,
        rows=rows if needs_source(block.of_x) else None,
        of_x=saved_of_x,
        memory_rows=memory_rows if needs_source(block.of_memory) else None,
        of_memory=saved_of_memory,
        unnormed=unnormed,
        rope_tables=tables,
        inputs=inputs,
        attended=attended,
        statistics=statistics,
        out=saved_out,
        add=saved_add,
    )
    return Outputs(out, summed, saved)


def _backward(
    call: Call,
    block: FusedAttention,
    batch: FusedBatch,
    saved: _Saved,
    grad_out: Tensor | None,
    grad_summed: Tensor | None,
    sums: ColumnSums,
) -> None:
    dtype = saved.attended.dtype
    grad_branch, skipped = add_backward(
        call, block.residual, block.out.bias, saved.add, grad_out, grad_summed, dtype, sums
    )

    out = GroupBackward([block.out], saved.out, grad_branch)
    out.to_weights(_merge_heads(saved.attended))
    grad_attended = split_heads(out.to_source(dtype), call.x.shape[:-1], block.head_size)

    terms = batch.inputs
    wanted = Wanted(
        q=True,
        k=is_trainable(call.memory) or any(each.is_trainable for each in block.of_memory),
        bias=is_trainable(terms.bias),
        position_bias=is_trainable(terms.position_bias),
        sinks=is_trainable(terms.sinks),
    )
    found = attention_backward(
        saved.inputs, batch.options, saved.attended, saved.statistics, grad_attended, None, wanted
    )
    assert found.q is not None
    if terms.bias is not None:
        terms.bias.grad = found.bias
    if terms.position_bias is not None:
        terms.position_bias.grad = found.position_bias
    if terms.sinks is not None:
        terms.sinks.grad = found.sinks

    if saved.rope_tables is not None:
        _rope_backward(block, saved.unnormed, saved.rope_tables, found.q, batch.options.kv_heads)

    if call.memory is not None and saved.of_memory is not None and found.k is not None:
        grad_kv = _merge_heads(found.k)
        of_memory = GroupBackward(block.of_memory, saved.of_memory, grad_kv)
        of_memory.to_weights(saved.memory_rows)
        sum_bias_gradients(block.of_memory, grad_kv, sums)
        if call.memory.requires_grad:
            call.memory.grad = in_shape_of(call.memory, of_memory.to_source(call.memory.dtype))

    grad_qkv = _merge_heads(found.q)
    of_x = GroupBackward(block.of_x, saved.of_x, grad_qkv)
    of_x.to_weights(saved.rows)
    sum_bias_gradients(block.of_x, grad_qkv, sums)
    input_backward(call.x, block.residual.pre_norm, saved.pre_norm, of_x, skipped, dtype, sums)


def _rope_backward(
    block: FusedAttention, unnormed: Tensor | None, tables: RopeTables, grad_qkv: Tensor, kv_heads: int
) -> None:
    """Rotate the gradients of q and k back in place, and set those of their norms' weights."""
    grad_q, grad_k, _ = unstack(grad_qkv, None, None, kv_heads)
    q, k, _ = (None, None, None) if unnormed is None else unstack(unnormed, None, None, kv_heads)
    wanted = rotary.RopeWanted(is_trainable(block.q_norm_weight), is_trainable(block.k_norm_weight))
    grad_q_weight, grad_k_weight = rotary.rope_backward_in_place(grad_q, grad_k, q, k, tables, block.rope, wanted)
    if block.q_norm_weight is not None:
        block.q_norm_weight.grad = grad_q_weight
    if block.k_norm_weight is not None:
        block.k_norm_weight.grad = grad_k_weight


ATTENTION = Passes(_forward, _backward)
