"""The fused feed-forward sublayer, or with no residual a bare MLP."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.calls import FeedForwardOptions, HiddenWanted, Linear
from fusedformer.ops import ffn
from fusedformer.ops.blocks.fused.function import Call, ColumnSums, Outputs, Passes
from fusedformer.ops.blocks.fused.projections import (
    Group,
    GroupBackward,
    SavedGroup,
    cast_operands,
    has_trainable_bias,
    needs_source,
    sum_bias_gradients,
)
from fusedformer.ops.blocks.fused.residual import (
    FusedResidual,
    SavedAdd,
    SavedNorm,
    Skipped,
    add_backward,
    add_forward,
    input_backward,
    pre_norm_forward,
)
from fusedformer.ops.support.matmuls import as_rows, linear

if TYPE_CHECKING:
    from fusedformer.ops.blocks.projection import Projection


class FusedFeedForward(NamedTuple):
    first: tuple[Projection, ...]  # up, or the gate and up, or one projection that holds both
    down: Projection
    is_gated: bool
    options: FeedForwardOptions
    residual: FusedResidual | None


class _Saved(NamedTuple):
    pre_norm: SavedNorm | None
    rows: Tensor | None
    first: SavedGroup
    up: Tensor | None  # what entered the activation
    gate: Tensor | None
    seed: Tensor | None
    down: SavedGroup
    add: SavedAdd | None


def _forward(
    call: Call, block: FusedFeedForward, prefers_cublas: bool, dtype: torch.dtype, is_training: bool
) -> Outputs:
    options = block.options
    pre_norm = None if block.residual is None else block.residual.pre_norm
    activations = [call.x] if pre_norm is None else []
    (first, down), cast_x = cast_operands([block.first, [block.down]], activations, dtype, call.lora_seeds, join=False)
    x, saved_norm = (cast_x[0], None) if pre_norm is None else pre_norm_forward(call.x, pre_norm, dtype)
    rows = as_rows(x)

    seed = call.seed if options.dropout_p else None
    if first.has_lora or prefers_cublas or not ffn.fuses_matmul("ffn_forward", rows, block.is_gated):
        ups, gates, saved_first = _project_up_and_gate(first, rows, block)
        hidden = ffn.activation_forward(ups, gates, seed, options)
    else:
        saved_first = first.saved()
        hidden = ffn.matmul_and_activation_forward(rows, *_up_and_gate(first, block), seed, options, is_training)
    out, saved_down = down.project(hidden.hidden)

    summed = None
    saved_add = None
    if block.residual is not None:
        out, summed, saved_add = add_forward(call, block.residual, out, is_training)
    saved_rows = rows if needs_source(block.first) else None
    saved = _Saved(saved_norm, saved_rows, saved_first, hidden.up, hidden.gate, seed, saved_down, saved_add)
    return Outputs(out, summed, saved)


def _up_and_gate(first: Group, block: FusedFeedForward) -> tuple[Linear, Linear | None]:
    weight = first.weights[-1]
    bias = first.biases[-1]
    if not block.is_gated:
        return Linear(weight, bias), None
    if len(first.weights) == 2:
        return Linear(weight, bias), Linear(first.weights[0], first.biases[0])
    up_weight, gate_weight = ffn.halves(weight, 0, block.options.gate_first)
    up_bias, gate_bias = (None, None) if bias is None else ffn.halves(bias, 0, block.options.gate_first)
    return Linear(up_weight, up_bias), Linear(gate_weight, gate_bias)


def _project_up_and_gate(
    first: Group, rows: Tensor, block: FusedFeedForward
) -> tuple[Tensor, Tensor | None, SavedGroup]:
    if len(first.weights) == 2 and not first.has_lora:  # cuBLAS adds a bias only to a matrix of its own
        gates = linear(rows, first.weights[0], first.biases[0])
        return linear(rows, first.weights[1], first.biases[1]), gates, first.saved()
    projected, saved = first.project(rows)
    if not block.is_gated:
        return projected, None, saved
    return *ffn.halves(projected, 1, block.options.gate_first), saved


def _backward(
    call: Call,
    block: FusedFeedForward,
    prefers_cublas: bool,
    saved: _Saved,
    grad_out: Tensor | None,
    grad_summed: Tensor | None,
    sums: ColumnSums,
) -> None:
    assert saved.up is not None
    dtype = saved.up.dtype
    if block.residual is None or saved.add is None:
        assert grad_out is not None
        grad_branch = grad_out.contiguous()
        skipped = Skipped()
        sums.add(grad_branch, [block.down.bias])
    else:
        grad_branch, skipped = add_backward(
            call, block.residual, block.down.bias, saved.add, grad_out, grad_summed, dtype, sums
        )

    down = GroupBackward([block.down], saved.down, grad_branch)
    # A bare MLP may be compiled, and there the number of partial sums would tie the graph to the number of rows.
    sum_dtype = block.first[0].weight.dtype if block.residual is None else None
    wanted = HiddenWanted(needs_source([block.down]), has_trainable_bias(block.first), sum_dtype)
    if (
        block.down.lora is not None
        or prefers_cublas
        or not ffn.fuses_matmul("ffn_backward", grad_branch, block.is_gated)
    ):
        grad = down.to_source(dtype)
        down_weight = None
    else:
        grad = grad_branch
        down_weight = saved.down.weights[0]
    found = ffn.activation_backward(grad, down_weight, saved.up, saved.gate, saved.seed, block.options, wanted)
    down.to_weights(found.hidden)

    first = GroupBackward(block.first, saved.first, found.projected)
    first.to_weights(saved.rows)
    sum_bias_gradients(block.first, found.bias, sums)
    pre_norm = None if block.residual is None else block.residual.pre_norm
    input_backward(call.x, pre_norm, saved.pre_norm, first, skipped, dtype, sums)


FEED_FORWARD = Passes(_forward, _backward)
