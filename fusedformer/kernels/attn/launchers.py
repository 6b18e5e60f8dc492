"""Deciding which attention kernels a call needs, and launching them."""

import functools
import math
from typing import Any

import torch
import triton
from torch import Tensor

from fusedformer.kernels import runtime
from fusedformer.kernels.addressing import Strided, constant, contiguous, strided
from fusedformer.kernels.attn import backward as backward_kernels
from fusedformer.kernels.attn import forward as forward_kernels
from fusedformer.kernels.attn.bias_gradient import bias_gradient
from fusedformer.kernels.attn.call import Inputs, Options, parse, unstack
from fusedformer.kernels.attn.scores import Scoring
from fusedformer.kernels.attn.sequences import Tensors, tile_slots
from fusedformer.kernels.attn.tiling import tile_for
from fusedformer.kernels.dropout import dropout_for
from fusedformer.kernels.launch import dot_precision, launch

_SHORT = 64
# Among mostly short sequences, a few of up to this length cost less than three more launches would.
_LONGEST_AMONG_SHORT = 256
# Then the short kernels take any length, so an understated `max_seqlen` is slow but never wrong.
_NO_LIMIT = 2**31 - 1
_SCORING_OPTIONS = Options._fields.index("softcap") + 1
_WITH_ASSERTIONS = {"debug": True, "sanitize_overflow": False}


def scoring_for(options: Options, dtype: torch.dtype) -> Scoring:
    return _scoring(options[:_SCORING_OPTIONS], dot_precision(dtype))


@functools.lru_cache(maxsize=256)
def _scoring(leading_options: tuple[Any, ...], precision: str) -> Scoring:
    scale, _, left, right, bottom_right, softcap = leading_options
    return Scoring(scale, left, right, softcap, bottom_right=constant(bottom_right), precision=constant(precision))


class _Plan:
    """One call's sizes and kernel arguments, and the division of its sequences into short and long."""

    def __init__(self, inputs: Inputs, options: Options, out: Tensor, lse: Tensor, lse_rest: Tensor | None) -> None:
        q, k, v = unstack(inputs.q, inputs.k, inputs.v, options.kv_heads)
        q_shape, k_shape = q.shape, k.shape
        self._q, self.heads, self.kv_heads = q, q_shape[1], k_shape[1]
        self._head_size = max(q_shape[-1], v.shape[-1])
        self.packed = inputs.query_offsets is not None
        if inputs.query_offsets is None:
            self.sizes = q_shape[0], q_shape[2], k_shape[2]
            self.has_long = max(self.sizes[1:]) > _SHORT
            self._short_limit = 0 if self.has_long else _NO_LIMIT
        else:
            self.sizes = inputs.query_offsets.numel() - 1, q_shape[0], k_shape[0]
            limit = _LONGEST_AMONG_SHORT if max(self.sizes[1:]) <= _SHORT * self.sizes[0] else _SHORT
            self.has_long = max(options.max_seqlen_q, options.max_seqlen_k) > limit
            self._short_limit = limit if self.has_long else _NO_LIMIT
        self.has_short = self.packed or not self.has_long
        self.is_empty = 0 in self.sizes

        self.tensors = Tensors(
            contiguous(inputs.query_offsets), contiguous(inputs.key_offsets),
            strided(q), strided(k), strided(v), strided(out), lse, lse_rest,
            heads=constant(self.heads), group=constant(self.heads // self.kv_heads),
        )  # fmt: skip
        self.scoring = scoring_for(options, q.dtype)
        self._plain = options.softcap is inputs.seed is inputs.bias is inputs.mask is inputs.key_mask is None
        if not self._plain:
            self.scoring = self.scoring._replace(
                key_mask=contiguous(inputs.key_mask),
                mask=self._per_pair(inputs.mask),
                bias=self._per_pair(inputs.bias),
                dropout=dropout_for(options.dropout_p, inputs.seed),
            )

    def _per_pair(self, tensor: Tensor | None) -> Strided | None:
        """A mask or bias, broadcast by strides of 0."""
        if tensor is None:
            return None
        if tensor.stride(3) > 1:
            # Every head and sequence would gather these keys one by one: copy the distinct values, once.
            distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
            tensor = tensor[distinct].clone(memory_format=torch.contiguous_format)
        batch_size, query_count, key_count = self.sizes
        tensor = tensor.expand(batch_size, self.heads, query_count, key_count)
        return strided(tensor, fixed_width=False, vectorise=self.has_long and key_count % 8 == 0)

    def tile(self, kernel: str) -> runtime.Tile:
        return tile_for(kernel, runtime.gpu_of(self._q), self._q.element_size(), self._head_size, self._plain)

    def launch_short(self, kernel: triton.JITFunction, heads: int, **options: bool) -> None:
        self._launch(kernel, self.tile(kernel.__name__), self.sizes[0] * heads, **options)

    def launch_long(self, kernel: triton.JITFunction, *, over_keys: bool = False) -> None:
        tile = self.tile(kernel.__name__)
        batch_size, rows, other_rows = self.sizes
        step, heads = tile.rows, self.heads
        if over_keys:
            rows, other_rows, step, heads = other_rows, rows, tile.cols, self.kv_heads
        if self.packed:
            slots = tile_slots(rows, other_rows, batch_size, self._short_limit, step)
        else:
            slots = batch_size * runtime.ceil_div(rows, step)
        self._launch(kernel, tile, slots * heads)

    def _launch(self, kernel: triton.JITFunction, tile: runtime.Tile, programs: int, **options: bool) -> None:
        launch(
            kernel, programs, tile, self._q,
            self.tensors, self.scoring, *self.sizes, self._short_limit, tile.rows, tile.cols, **options,
        )  # fmt: skip


def forward(outputs: tuple[Tensor, Tensor, Tensor | None], *arguments: object) -> None:
    inputs, options, _ = parse(arguments)
    plan = _Plan(inputs, options, *outputs)
    if plan.is_empty:
        outputs[0].zero_()
        outputs[1].fill_(-math.inf)
        return
    if plan.has_short:
        checks = _WITH_ASSERTIONS if plan.packed else {}
        plan.launch_short(forward_kernels.attention_short_forward, plan.heads, **checks)
    if plan.has_long:
        plan.launch_long(forward_kernels.attention_forward)


def backward(outputs: tuple[Tensor | None, ...], *arguments: object) -> None:
    inputs, options, (out, lse, lse_rest, grad_out, grad_lse, _) = parse(arguments)
    plan = _Plan(inputs, options, out, lse, lse_rest)
    if plan.is_empty:
        for gradient in outputs:
            if gradient is not None:
                gradient.zero_()
        return

    grad_q, grad_k, grad_v, grad_bias = outputs
    if inputs.k is None and grad_q is not None:
        grad_q, grad_k, grad_v = unstack(grad_q, None, None, plan.kv_heads)
    elif inputs.v is None and grad_k is not None:
        grad_k, grad_v = grad_k.chunk(2, 1)
    plan.tensors = plan.tensors._replace(
        delta=runtime.empty(lse.shape, lse),
        grad_lse=contiguous(grad_lse),
        grad_out=strided(grad_out if grad_out.stride(-1) == 1 else grad_out.contiguous()),
        grad_q=strided(grad_q),
        grad_k=strided(grad_k),
        grad_v=strided(grad_v),
    )
    if plan.has_short:
        plan.launch_short(backward_kernels.attention_short_backward, plan.kv_heads)
    if plan.has_long:
        plan.launch_long(backward_kernels.attention_backward_queries)
        if grad_k is not None or grad_v is not None:
            plan.launch_long(backward_kernels.attention_backward_keys, over_keys=True)
    if grad_bias is not None:
        tile = plan.tile("attention_backward_bias" if plan.has_long else "attention_short_backward")
        bias_gradient(grad_bias, plan.tensors, plan.scoring, plan.sizes, tile)
