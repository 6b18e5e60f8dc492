"""Attention on packed tokens: sequences of like lengths are padded and attended together."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.attn.call import Inputs, Options, unstack
from fusedformer.kernels.runtime import ceil_div
from fusedformer.ops.backends import can_read_values
from fusedformer.ops.torch_path.attention.direct import VECTOR_WIDTH
from fusedformer.ops.torch_path.attention.padded import masked_attention

_ONE_BUCKET = 32  # a batch with no longer sequence is not worth parting


class _Bucket(NamedTuple):
    sequences: Tensor
    query_length: int
    key_length: int


def _buckets(query_lengths: Tensor, key_lengths: Tensor, options: Options) -> list[_Bucket]:
    everything = torch.arange(len(query_lengths), device=query_lengths.device)
    if not can_read_values(query_lengths) or max(options.max_seqlen_q, options.max_seqlen_k) <= _ONE_BUCKET:
        return [_Bucket(everything, options.max_seqlen_q, options.max_seqlen_k)]
    lengths = torch.stack([query_lengths, key_lengths], 1)
    classes = (2 * (lengths / VECTOR_WIDTH).ceil().clamp(min=1).log2()).round()  # up to 16, 32, 48, 64, 96, 144, ...
    labels = classes[:, 0] * 64 + classes[:, 1]
    members = [everything[labels == label] for label in labels.unique()] or [everything]
    return [_Bucket(chosen, *(lengths[chosen].amax(0).tolist() if len(chosen) else (0, 0))) for chosen in members]


class _Padding:
    """Where each packed row lies in one buffer that holds the padded buckets, then a slot for unused rows."""

    def __init__(self, offsets: Tensor, row_count: int, buckets: list[tuple[Tensor, int]]) -> None:
        self._shapes = [(len(sequences), length) for sequences, length in buckets]
        self._sizes = [count * length for count, length in self._shapes]
        starts, taken = torch.zeros_like(offsets, dtype=torch.int64), 0
        for (sequences, length), size in zip(buckets, self._sizes, strict=True):
            starts[sequences] = taken + torch.arange(len(sequences), device=offsets.device) * length
            taken += size
        rows = torch.arange(row_count, device=offsets.device)
        owners = torch.bucketize(rows, offsets[1:].contiguous(), right=True)
        self._places = torch.where(rows < offsets[-1], (starts - offsets)[owners] + rows, taken)

    def pad(self, packed: Tensor | None) -> list[Any]:
        """[T, H, D] to one [B, H, L, D] per bucket."""
        if packed is None:
            return [None] * len(self._shapes)
        padded = packed.new_zeros(sum(self._sizes) + 1, *packed.shape[1:]).index_copy_(0, self._places, packed)
        pieces = padded.split([*self._sizes, 1])
        return [piece.unflatten(0, shape).transpose(1, 2) for piece, shape in zip(pieces, self._shapes, strict=False)]

    def unpad(self, padded: list[Tensor], unused: float) -> Tensor:
        pieces = [piece.transpose(1, 2).flatten(0, 1) for piece in padded]
        return torch.cat([*pieces, pieces[0].new_full((1, *pieces[0].shape[1:]), unused)]).index_select(0, self._places)


def packed_attention(inputs: Inputs, options: Options, return_lse: bool) -> tuple[Tensor, Any]:
    assert inputs.query_offsets is not None
    assert inputs.key_offsets is not None
    query_lengths, key_lengths = inputs.query_offsets.diff(), inputs.key_offsets.diff()
    buckets = _buckets(query_lengths, key_lengths, options)
    stacked_keys = inputs.q if inputs.k is None else inputs.k
    # A softmax over whole vectors is several times quicker.
    key_shapes = [(b.sequences, ceil_div(b.key_length, VECTOR_WIDTH) * VECTOR_WIDTH) for b in buckets]
    keys = _Padding(inputs.key_offsets, stacked_keys.shape[0], key_shapes)
    queries = keys
    if inputs.k is not None:
        queries = _Padding(inputs.query_offsets, inputs.q.shape[0], [(b.sequences, b.query_length) for b in buckets])

    outs, lses = [], []
    for bucket, *stacked in zip(buckets, queries.pad(inputs.q), keys.pad(inputs.k), keys.pad(inputs.v), strict=True):
        q, k, v = unstack(stacked[0], stacked[1], stacked[2], options.kv_heads)
        lengths = key_lengths[bucket.sequences].view(-1, 1, 1, 1)
        gap = lengths - query_lengths[bucket.sequences].view(-1, 1, 1, 1)
        visible = torch.arange(k.shape[2], device=k.device) < lengths
        padded = inputs._replace(q=q, k=k, v=v, mask=visible, query_offsets=None, key_offsets=None)
        out, lse = masked_attention(padded, options, gap, return_lse)
        outs.append(out)
        lses.append(lse)
    return queries.unpad(outs, 0), queries.unpad(lses, -math.inf).T.contiguous() if return_lse else None
