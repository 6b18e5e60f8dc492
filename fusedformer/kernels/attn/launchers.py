"""Launching the kernels on an attention call's route."""

import torch
import triton
from torch import Tensor

from fusedformer.kernels.addressing import Strided, constant, strided
from fusedformer.kernels.attn import tiling
from fusedformer.kernels.attn.backward import attention_backward_keys, attention_backward_queries
from fusedformer.kernels.attn.bias_gradient import bias_gradient, per_head_gradients
from fusedformer.kernels.attn.forward import attention_forward
from fusedformer.kernels.attn.interface import Gradients, Inputs, Options, Outputs, Wanted, features, unstack
from fusedformer.kernels.attn.schedule import tile_slots
from fusedformer.kernels.attn.scores import Scoring
from fusedformer.kernels.attn.sequences import Tensors
from fusedformer.kernels.attn.short import attention_short_backward, attention_short_forward
from fusedformer.kernels.dropout import dropout_for
from fusedformer.kernels.launching import runtime
from fusedformer.kernels.launching.launch import dot_precision, launch


def scoring_for(options: Options, dtype: torch.dtype) -> Scoring:
    return Scoring(
        options.scale,
        options.left,
        options.right,
        options.softcap,
        bottom_right=constant(options.bottom_right),
        precision=constant(dot_precision(dtype)),
    )


class _Plan:
    """One call's sizes, route and kernel arguments."""

    def __init__(self, inputs: Inputs, options: Options, outputs: Outputs) -> None:
        q, k, v = unstack(inputs.q, inputs.k, inputs.v, options.kv_heads)
        self.q, self.gpu, self.heads, self.kv_heads = q, runtime.gpu_of(q), q.shape[1], k.shape[1]
        self.packed, self._features = inputs.query_offsets is not None, features(inputs, options)
        self._head_size = max(q.shape[-1], v.shape[-1])
        tiers = tiling.tiers_for(q.element_size(), self._head_size)
        if inputs.query_offsets is None:
            self.sizes = q.shape[0], q.shape[2], k.shape[2]
            self.route = tiling.padded_route(tiers, max(q.shape[2], k.shape[2]))
        else:
            self.sizes = len(inputs.query_offsets) - 1, len(q), len(k)
            longest = max(min(options.max_seqlen_q, len(q)), min(options.max_seqlen_k, len(k)))
            self.route = tiling.packed_route(self.gpu, tiers, self.heads, self.sizes[0], max(len(q), len(k)), longest)

        self.tensors = Tensors(
            inputs.query_offsets,
            inputs.key_offsets,
            strided(q),
            strided(k),
            strided(v),
            strided(outputs.out),
            outputs.statistics,
            outputs.lse,
            heads=constant(self.heads),
            group=constant(self.heads // self.kv_heads),
        )
        self.scoring = scoring_for(options, q.dtype)._replace(
            key_mask=inputs.key_mask,
            mask=self._per_score(inputs.mask),
            bias=self._per_score(inputs.bias),
            position_bias=strided(inputs.position_bias, vectorise=False),
            sinks=inputs.sinks,
            dropout=dropout_for(options.dropout_p, inputs.seed),
        )

    def _per_score(self, tensor: Tensor | None) -> Strided | None:
        """A mask or bias, broadcast by strides of 0. Its rows may be padded beyond the last key."""
        if tensor is None:
            return None
        batch_size, query_count, key_count = self.sizes
        tensor = tensor.expand(batch_size, self.heads, query_count, key_count if tensor.shape[3] == 1 else -1)
        return strided(tensor, fixed_width=False, vectorise=tensor.shape[3] % 8 == 0)

    def tile(self, name: str) -> runtime.Tile:
        group = self.heads // self.kv_heads
        return tiling.tile_for(name, self.gpu, self.q.element_size(), self._head_size, self._features, group)

    def launch_short(self, kernel: triton.JITFunction, heads: int, *, checks_fit: bool = False) -> None:
        done_up_to = -1
        for tier in self.route.tiers:
            is_last = tier == self.route.tiers[-1]
            has_helpers = is_last and self.route.longer == "helpers"
            helpers = tiling.helper_count(self.gpu, self.heads, max(self.sizes[1:]), tier) if has_helpers else None
            tile = self.tile(f"{kernel.__name__}_{'helped' if helpers and tier > 32 else tier}")
            must_fit = [is_last and self.packed and self.route.longer is None] if checks_fit else []
            launch(
                kernel,
                self.sizes[0] * heads + (helpers or 0),
                tile,
                self.q,
                self.tensors,
                self.scoring,
                *self.sizes,
                done_up_to,
                helpers,
                tier,
                tile.cols,
                *must_fit,
            )
            done_up_to = tier

    def launch_long(self, kernel: triton.JITFunction, *, over_keys: bool = False) -> None:
        tile = self.tile(kernel.__name__)
        batch_size, query_count, key_count = self.sizes
        if over_keys:
            programs = tile_slots(batch_size, key_count, tile.cols, self.packed) * self.kv_heads
        else:
            programs = tile_slots(batch_size, query_count, tile.rows, self.packed) * self.heads
        launch(
            kernel,
            programs,
            tile,
            self.q,
            self.tensors,
            self.scoring,
            *self.sizes,
            max(self.route.tiers, default=-1),
            tile.rows,
            tile.cols,
        )


def forward(outputs: Outputs, inputs: Inputs, options: Options, _return_lse: bool) -> None:
    plan = _Plan(inputs, options, outputs)
    plan.launch_short(attention_short_forward, plan.heads, checks_fit=True)
    if plan.route.longer == "long kernels":
        plan.launch_long(attention_forward)


def backward(
    gradients: Gradients,
    inputs: Inputs,
    options: Options,
    out: Tensor,
    statistics: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    wanted: Wanted,
) -> None:
    plan = _Plan(inputs, options, Outputs(out, statistics, None))
    grad_q, grad_k, grad_v = gradients.q, gradients.k, gradients.v
    if inputs.k is None and grad_q is not None:
        grad_q, grad_k, grad_v = unstack(grad_q, None, None, plan.kv_heads)
    elif inputs.v is None and grad_k is not None:
        grad_k, grad_v = grad_k.chunk(2, 1)
    plan.tensors = plan.tensors._replace(
        grad_lse=grad_lse,
        grad_out=strided(grad_out),
        grad_q=strided(grad_q),
        grad_k=strided(grad_k),
        grad_v=strided(grad_v),
    )
    delta = runtime.empty(statistics.shape, statistics, torch.float32)
    if wanted.bias or wanted.position_bias or wanted.sinks:  # their kernels read every row's delta
        plan.tensors = plan.tensors._replace(delta=delta)
        if plan.route.longer == "helpers":  # one of which would read it before another has written it
            plan.route = plan.route._replace(longer="long kernels")

    plan.launch_short(attention_short_backward, plan.kv_heads)
    if plan.route.longer == "long kernels":
        plan.tensors = plan.tensors._replace(delta=delta)
        plan.launch_long(attention_backward_queries)
        if grad_k is not None or grad_v is not None:
            plan.launch_long(attention_backward_keys, over_keys=True)
    if gradients.bias is not None:
        bias_gradient(gradients.bias, plan.tensors, plan.scoring, plan.sizes, plan.tile("attention_backward_bias"))
    if wanted.position_bias or wanted.sinks:
        tile = plan.tile("attention_backward_per_head")
        per_head_gradients(gradients, plan.tensors, plan.scoring, plan.sizes, tile)
