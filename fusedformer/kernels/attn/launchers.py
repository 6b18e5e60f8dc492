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


def scoring_for(options: Options, precision: str) -> Scoring:
    return Scoring(
        options.scale,
        options.left,
        options.right,
        options.softcap,
        bottom_right=constant(options.bottom_right),
        precision=constant(precision),
    )


class _Launcher:
    """Holds one call's sizes, route and kernel arguments, and launches the kernels on that route."""

    def __init__(self, inputs: Inputs, options: Options, outputs: Outputs) -> None:
        q, k, v = unstack(inputs.q, inputs.k, inputs.v, options.kv_heads)
        self.q = q
        self.gpu = runtime.gpu_of(q)
        self.heads = q.shape[1]
        self.kv_heads = k.shape[1]
        self.packed = inputs.query_offsets is not None
        self._features = features(inputs, options)
        self._head_size = max(q.shape[-1], v.shape[-1])

        buckets = tiling.length_buckets(self.gpu, q.element_size(), self._head_size)
        if inputs.query_offsets is None:
            self.sizes = q.shape[0], q.shape[2], k.shape[2]
            self.route = tiling.padded_route(buckets, max(q.shape[2], k.shape[2]))
        else:
            batch_size = len(inputs.query_offsets) - 1
            longest = max(min(options.max_seqlen_q, len(q)), min(options.max_seqlen_k, len(k)))
            self.sizes = batch_size, len(q), len(k)
            self.route = tiling.packed_route(self.gpu, buckets, self.heads, batch_size, max(len(q), len(k)), longest)

        precision = dot_precision(q.dtype)
        if tiling.is_short_of_shared_memory(self.gpu, q.element_size(), self._head_size):
            precision = "ieee"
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
        self.scoring = scoring_for(options, precision)._replace(
            key_mask=inputs.key_mask,
            mask=self._per_score(inputs.mask),
            bias=self._per_score(inputs.bias),
            position_bias=strided(inputs.position_bias, vectorise=False),
            sinks=inputs.sinks,
            dropout=dropout_for(options.dropout_p, inputs.seed),
        )

    def _per_score(self, tensor: Tensor | None) -> Strided | None:
        """Returns a mask or bias, broadcast by strides of 0. Its rows may be padded beyond the last key."""
        if tensor is None:
            return None
        batch_size, query_count, key_count = self.sizes
        tensor = tensor.expand(batch_size, self.heads, query_count, key_count if tensor.shape[3] == 1 else -1)
        return strided(tensor, fixed_width=False, vectorise=tensor.shape[3] % 8 == 0)

    def tile(self, name: str) -> runtime.Tile:
        group = self.heads // self.kv_heads
        return tiling.tile_for(name, self.gpu, self.q.element_size(), self._head_size, self._features, group)

    def launch_short(self, kernel: triton.JITFunction, heads: int, *, checks_fit: bool = False) -> None:
        """A launch for each length bucket. With `checks_fit`, the kernel is told if nothing longer may be left."""
        done_up_to = -1
        for bucket in self.route.buckets:
            is_last = bucket == self.route.buckets[-1]
            long_programs = None
            if is_last and self.route.longer == "long programs":
                long_programs = tiling.long_program_count(self.gpu, self.heads, max(self.sizes[1:]), bucket)
            variant = "with_long" if long_programs and bucket > 32 else bucket
            tile = self.tile(f"{kernel.__name__}_{variant}")
            must_fit = [is_last and self.packed and self.route.longer is None] if checks_fit else []
            launch(
                kernel,
                self.sizes[0] * heads + (long_programs or 0),
                tile,
                self.q,
                self.tensors,
                self.scoring,
                *self.sizes,
                done_up_to,
                long_programs,
                bucket,
                tile.cols,
                *must_fit,
            )
            done_up_to = bucket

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
            max(self.route.buckets, default=-1),
            tile.rows,
            tile.cols,
        )


def forward(outputs: Outputs, inputs: Inputs, options: Options, _return_lse: bool) -> None:
    launcher = _Launcher(inputs, options, outputs)
    launcher.launch_short(attention_short_forward, launcher.heads, checks_fit=True)
    if launcher.route.longer == "long kernels":
        launcher.launch_long(attention_forward)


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
    launcher = _Launcher(inputs, options, Outputs(out, statistics, None))
    grad_q = gradients.q
    grad_k = gradients.k
    grad_v = gradients.v
    if inputs.k is None and grad_q is not None:
        grad_q, grad_k, grad_v = unstack(grad_q, None, None, launcher.kv_heads)
    elif inputs.v is None and grad_k is not None:
        grad_k, grad_v = grad_k.chunk(2, 1)
    launcher.tensors = launcher.tensors._replace(
        grad_lse=grad_lse,
        grad_out=strided(grad_out),
        grad_q=strided(grad_q),
        grad_k=strided(grad_k),
        grad_v=strided(grad_v),
    )
    delta = runtime.empty(statistics.shape, statistics, torch.float32)
    if wanted.bias or wanted.position_bias or wanted.sinks:  # their kernels read every row's delta
        launcher.tensors = launcher.tensors._replace(delta=delta)
        if launcher.route.longer == "long programs":  # one of which would read it before another has written it
            launcher.route = launcher.route._replace(longer="long kernels")

    launcher.launch_short(attention_short_backward, launcher.kv_heads)
    if launcher.route.longer == "long kernels":
        launcher.tensors = launcher.tensors._replace(delta=delta)
        launcher.launch_long(attention_backward_queries)
        if grad_k is not None or grad_v is not None:
            launcher.launch_long(attention_backward_keys, over_keys=True)
    if gradients.bias is not None:
        tile = launcher.tile("attention_backward_bias")
        bias_gradient(gradients.bias, launcher.tensors, launcher.scoring, launcher.sizes, tile)
    if wanted.position_bias or wanted.sinks:
        tile = launcher.tile("attention_backward_per_head")
        per_head_gradients(gradients, launcher.tensors, launcher.scoring, launcher.sizes, tile)
