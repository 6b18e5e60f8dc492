"""Long attention on the CPU, a block of queries at a time, so that memory grows linearly with the length.

A block reads only the keys that its window shows, and the backward pass recomputes its scores.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fusedformer.kernels.attn.interface import Inputs, Options
from fusedformer.ops.support.backends import can_read_values
from fusedformer.ops.support.library import needs_gradient
from fusedformer.ops.torch_path.attention.direct import Attended, attend_directly, is_transformed, recomputed_gradients

_BLOCK_ROWS = 128
_16_BIT = torch.float16, torch.bfloat16


class _Block(NamedTuple):
    rows: slice
    keys: slice
    diagonal: Tensor | int  # counted from the block's own corner

    def of(self, inputs: Inputs) -> Inputs:
        """Return views of this block's part of the inputs, or of their gradients."""
        q, k, v, *_ = inputs
        return inputs._replace(
            q=q if q is None else q[:, :, self.rows],  # a gradient that is not wanted is None
            k=k if k is None else k[:, :, self.keys],
            v=v if v is None else v[:, :, self.keys],
            bias=self._of_scores(inputs.bias),
            mask=self._of_scores(inputs.mask),
        )

    def _of_scores(self, per_score: Tensor | None) -> Tensor | None:
        """An axis that broadcasts stays whole."""
        if per_score is None:
            return None
        if per_score.shape[2] != 1:
            per_score = per_score[:, :, self.rows]
        if per_score.shape[3] != 1:
            per_score = per_score[..., self.keys]
        return per_score


def _blocks(query_count: int, key_count: int, options: Options, diagonal: Tensor | int) -> list[_Block]:
    if not isinstance(diagonal, Tensor):
        lowest = diagonal
        highest = diagonal
    elif can_read_values(diagonal):
        lowest = int(diagonal.min())
        highest = int(diagonal.max())
    else:
        lowest = -query_count
        highest = key_count
    blocks = []
    for first_row in range(0, query_count, _BLOCK_ROWS):
        end_row = first_row + _BLOCK_ROWS
        first_key = 0 if options.left is None else max(first_row + lowest - options.left, 0)
        end_key = key_count if options.right is None else max(end_row + highest + options.right, 0)
        blocks.append(_Block(slice(first_row, end_row), slice(first_key, end_key), diagonal + first_row - first_key))
    return blocks


def _attend_block(part: Inputs, block: _Block, options: Options, return_lse: bool, seed: int | None = None) -> Attended:
    """With a seed, the block draws the same dropout mask each time, and leaves torch's generator alone."""
    generator = None if seed is None else torch.Generator().manual_seed(seed + block.rows.start)
    return attend_directly(part, options, block.diagonal, return_lse, generator)


def _attend_each(attend: Callable[..., Attended], inputs: Inputs, blocks: list[_Block]) -> Attended:
    outs, lses = zip(*[attend(block.of(inputs), block) for block in blocks], strict=True)
    return torch.cat(outs, 2), None if lses[0] is None else torch.cat(lses, 2)


class _Blockwise(torch.autograd.Function):
    """Autograd would give each block's slice of the keys a gradient as long as all keys. This adds in place."""

    @staticmethod
    def forward(ctx: Any, attend: Callable[..., Attended], blocks: list[_Block], *inputs: Any) -> Attended:
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        ctx.attend = attend
        ctx.blocks = blocks
        return _attend_each(attend, Inputs(*inputs), blocks)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = Inputs(*ctx.saved_tensors)
        totals = Inputs._make(_zero_gradient(tensor) for tensor in inputs)
        for block in ctx.blocks:
            with torch.enable_grad():
                part = block.of(inputs)
            grad_parts = [None if grad is None else grad[:, :, block.rows] for grad in grad_outputs]
            gradients = recomputed_gradients(functools.partial(ctx.attend, block=block), part, grad_parts)
            for total, gradient in zip(block.of(totals), gradients, strict=True):
                if total is not None and gradient is not None:
                    total.add_(gradient)
        return None, None, *totals


def _zero_gradient(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or not tensor.requires_grad:
        return None
    return torch.zeros_like(tensor)


def attend_blockwise(inputs: Inputs, options: Options, diagonal: Tensor | int, return_lse: bool) -> Attended:
    """`attend_directly`, in linear memory."""
    q, k, _ = inputs.qkv
    blocks = _blocks(q.shape[2], k.shape[2], options, diagonal)
    attend = functools.partial(_attend_block, options=options, return_lse=return_lse)
    if torch.compiler.is_compiling():
        return _attend_each(functools.partial(checkpoint, attend, use_reentrant=False), inputs, blocks)
    if is_transformed():
        return _attend_each(attend, inputs, blocks)
    seed = int(torch.randint(2**31, (), device="cpu")) if options.dropout_p else None
    dtype = inputs.q.dtype
    if needs_gradient(*inputs):  # so that the blocks' gradients are summed in fp32
        inputs = Inputs._make(x.float() if x is not None and x.dtype in _16_BIT else x for x in inputs)
    out, lse = _Blockwise.apply(functools.partial(attend, seed=seed), blocks, *inputs)
    return out.to(dtype), lse
