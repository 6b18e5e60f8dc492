"""Attention on padded batches, which packed batches and the KV cache reduce to."""

import torch
from torch import Tensor

from fusedformer.kernels.attn.interface import Inputs, Options, features
from fusedformer.ops.support.precision import without_autocast
from fusedformer.ops.torch_path.attention.blockwise import attend_blockwise
from fusedformer.ops.torch_path.attention.direct import (
    Attended,
    attend_directly,
    can_fuse,
    intersect,
    is_plain_causal,
    softmax_weights,
)

_MOST_SCORES_AT_ONCE = 2048 * 2048  # for each head


def masked_attention(inputs: Inputs, options: Options, length_gap: Tensor | int, return_lse: bool = False) -> Attended:
    """For unstacked inputs with no key mask, whose hidden keys and values are finite.

    `length_gap` is Lk - Lq: a number, or [B, 1, 1, 1] where the sequences are shorter than the tensors.
    """
    diagonal = length_gap if options.bottom_right else 0
    q, k, _ = inputs.qkv
    is_long = q.is_cpu and q.shape[2] * k.shape[2] > _MOST_SCORES_AT_ONCE
    if is_long and not _fuses_in_linear_memory(inputs, options, diagonal, return_lse):
        return attend_blockwise(inputs, options, diagonal, return_lse)
    return attend_directly(inputs, options, diagonal, return_lse)


def _fuses_in_linear_memory(inputs: Inputs, options: Options, diagonal: Tensor | int, return_lse: bool) -> bool:
    """Whether torch's fused op can do the call with no [Lq, Lk] mask beyond one that the caller made."""
    needs_no_new_mask = features(inputs, options) in (set(), {"mask"}, {"bias"})
    return can_fuse(inputs, options, return_lse) and (needs_no_new_mask or is_plain_causal(inputs, options, diagonal))


def without_key_mask(inputs: Inputs, options: Options) -> Inputs:
    """Return unstacked inputs, with the key mask moved into the mask and zeros for what it hid, which may be NaN."""
    inputs = inputs.unstacked(options.kv_heads)
    if inputs.key_mask is None:
        return inputs
    shown = inputs.key_mask[:, None, :, None]
    k, v = (None if tensor is None else torch.where(shown, tensor, 0) for tensor in (inputs.k, inputs.v))
    return inputs._replace(k=k, v=v, key_mask=None, mask=intersect(inputs.mask, shown.mT))


def _length_gap(inputs: Inputs) -> int:
    q, k, _ = inputs.qkv
    return k.shape[2] - q.shape[2]


def padded_attention(inputs: Inputs, options: Options, return_lse: bool) -> Attended:
    inputs = without_key_mask(inputs, options)
    return masked_attention(inputs, options, _length_gap(inputs), return_lse)


def attention_weights(inputs: Inputs, options: Options) -> Tensor:
    """Return a padded call's [B, H, Lq, Lk] softmax weights before dropout, in fp32 at least. Values are not read."""
    inputs = without_key_mask(inputs, options)
    with without_autocast(inputs.q):
        return softmax_weights(inputs, options, _length_gap(inputs) if options.bottom_right else 0)[0]
