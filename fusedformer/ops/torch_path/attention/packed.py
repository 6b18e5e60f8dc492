"""Attention on packed tokens: sequences of like lengths are padded and attended together."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer import _torch_compat
from fusedformer.kernels.attn.interface import Inputs, Options
from fusedformer.kernels.launching.runtime import ceil_div
from fusedformer.ops.support.backends import can_read_values
from fusedformer.ops.torch_path.attention.direct import VECTOR_WIDTH, Attended, is_transformed
from fusedformer.ops.torch_path.attention.padded import masked_attention, padded_attention

_SCORES_WORTH_A_BUCKET = 2**15  # computing this many takes about as long as a bucket's Python does


class _Bucket(NamedTuple):
    sequences: list[int]
    query_length: int
    key_length: int


def _length_class(length: int) -> int:
    """Return one class for each of the lengths up to 16, 32, 48, 64, 96, 144, ..."""
    return round(2 * math.log2(max(ceil_div(length, VECTOR_WIDTH), 1)))


def _buckets(query_offsets: tuple[int, ...], key_offsets: tuple[int, ...], heads: int) -> list[_Bucket]:
    """Group the sequences by class. A group joins the next if their padding would cost less than a bucket."""
    query_lengths, key_lengths = ([b - a for a, b in itertools.pairwise(x)] for x in (query_offsets, key_offsets))
    groups: dict[tuple[int, int], list[int]] = {}
    for index, (queries, keys) in enumerate(zip(query_lengths, key_lengths, strict=True)):
        groups.setdefault((_length_class(keys), _length_class(queries)), []).append(index)

    def bucket_of(members: list[int]) -> _Bucket:
        return _Bucket(members, max(query_lengths[i] for i in members), max(key_lengths[i] for i in members))

    def scores_in(bucket: _Bucket) -> int:
        return len(bucket.sequences) * heads * bucket.query_length * _whole_vectors(bucket.key_length)

    buckets: list[_Bucket] = []
    for label in sorted(groups):
        bucket = bucket_of(groups[label])
        if buckets:
            joined = bucket_of(buckets[-1].sequences + bucket.sequences)
            if scores_in(joined) < scores_in(buckets[-1]) + scores_in(bucket) + _SCORES_WORTH_A_BUCKET:
                buckets[-1] = joined
                continue
        buckets.append(bucket)
    return buckets or [_Bucket([], 0, 0)]


def _whole_vectors(length: int) -> int:
    """A softmax over whole vectors is several times quicker."""
    return ceil_div(length, VECTOR_WIDTH) * VECTOR_WIDTH


class _Padding:
    """Moves rows between a packed tensor and its padded buckets. A slot with no row holds zeros."""

    def __init__(self, offsets: Tensor, row_count: int, buckets: list[tuple[Tensor, int]]) -> None:
        self._shapes = [(sequences.shape[0], length) for sequences, length in buckets]
        self._sizes = [count * length for count, length in self._shapes]
        self.lengths = []
        self.is_real = []
        sources = []
        for sequences, length in buckets:
            starts = offsets[sequences][:, None]
            places = torch.arange(length, device=offsets.device)
            lengths = offsets[sequences + 1][:, None] - starts
            self.lengths.append(lengths.view(-1, 1, 1, 1))
            self.is_real.append(places < self.lengths[-1])
            sources.append(torch.where(places < lengths, starts + places, row_count).flatten())
        self._row_of_slot = torch.cat(sources)
        slots = torch.arange(self._row_of_slot.shape[0], device=offsets.device)
        self._slot_of_row = slots.new_full((row_count + 1,), slots.shape[0]).scatter_(0, self._row_of_slot, slots)[:-1]
        self._empty_slots = None
        if can_read_values(offsets) and row_count:
            self._empty_slots = slots[self._row_of_slot == row_count]
            self._row_of_slot.clamp_(max=row_count - 1)

    def pad(self, packed: Tensor) -> tuple[Tensor, ...]:
        """Return [T, H, D] as one [B, H, L, D] for each bucket."""
        if self._empty_slots is None:  # they read one more row, which costs a copy
            padded = torch.cat([packed, packed.new_zeros(1, *packed.shape[1:])]).index_select(0, self._row_of_slot)
        else:
            padded = packed.index_select(0, self._row_of_slot).index_fill_(0, self._empty_slots, 0)
        pieces = zip(padded.split(self._sizes), self._shapes, strict=True)
        return tuple(piece.unflatten(0, shape).transpose(1, 2) for piece, shape in pieces)

    def unpad(self, padded: Sequence[Tensor], unused: float = 0) -> Tensor:
        """The inverse, which fills the rows of no sequence with `unused`."""
        joined = padded[0].new_empty(sum(self._sizes) + 1, padded[0].shape[1], *padded[0].shape[3:])
        start = 0
        for piece, shape, size in zip(padded, self._shapes, self._sizes, strict=True):
            joined[start : start + size].unflatten(0, shape).copy_(piece.transpose(1, 2))
            start += size
        joined[start] = unused
        return joined.index_select(0, self._slot_of_row)


class _Pad(torch.autograd.Function):
    """Padding and unpadding are each other's backward pass. Autograd's own would make twice the copies."""

    @staticmethod
    def forward(ctx: Any, padding: _Padding, packed: Tensor) -> tuple[Tensor, ...]:
        ctx.padding = padding
        return padding.pad(packed)

    @staticmethod
    def backward(ctx: Any, *grad_padded: Tensor) -> tuple[None, Tensor]:
        return None, _Unpad.apply(ctx.padding, *grad_padded)


class _Unpad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, padding: _Padding, *padded: Tensor) -> Tensor:
        ctx.padding = padding
        return padding.unpad(padded)

    @staticmethod
    def backward(ctx: Any, grad_packed: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_Pad.apply(ctx.padding, grad_packed)


def _paddings(
    offsets: Sequence[Tensor], row_counts: tuple[int, int], buckets: Sequence[tuple[Tensor, int, int]]
) -> tuple[_Padding, _Padding]:
    """Return those of the queries and of the keys. `buckets` are `_Bucket`s whose sequences are a tensor."""
    queries = [(sequences, query_length) for sequences, query_length, _ in buckets]
    keys = [(sequences, _whole_vectors(key_length)) for sequences, _, key_length in buckets]
    return _Padding(offsets[0], row_counts[0], queries), _Padding(offsets[1], row_counts[1], keys)


@functools.lru_cache(maxsize=8)  # every layer of a model sees the same offsets
def _bucketed_paddings(
    offsets: tuple[tuple[int, ...], tuple[int, ...]], row_counts: tuple[int, int], heads: int, device: torch.device
) -> tuple[_Padding, _Padding]:
    with torch.inference_mode(False):  # or a later call could not save these indices for backward
        as_tensor = functools.partial(torch.tensor, dtype=torch.int64, device=device)
        buckets = [(as_tensor(sequences), queries, keys) for sequences, queries, keys in _buckets(*offsets, heads)]
        return _paddings([as_tensor(side) for side in offsets], row_counts, buckets)


def packed_attention(inputs: Inputs, options: Options, return_lse: bool) -> Attended:
    assert inputs.query_offsets is not None
    assert inputs.key_offsets is not None
    offsets = inputs.query_offsets, inputs.key_offsets
    inputs = inputs.unstacked(options.kv_heads)._replace(query_offsets=None, key_offsets=None)
    q, k, v = inputs.qkv
    row_counts = q.shape[0], k.shape[0]
    if can_read_values(q):
        on_host = tuple(offsets[0].tolist()), tuple(offsets[1].tolist())
        if on_host == ((0, row_counts[0]), (0, row_counts[1])):
            return _attend_to_one_sequence(inputs, options, return_lse)
        # Selective checkpointing and tracers must see the same ops each time, and may bring tensors of their own.
        make = _bucketed_paddings.__wrapped__ if _torch_compat.dispatcher_has_listeners() else _bucketed_paddings
        queries, keys = make(on_host, row_counts, q.shape[1], q.device)
    else:
        everything = torch.arange(offsets[0].shape[0] - 1, device=q.device)
        bucket = everything, options.max_seqlen_q, options.max_seqlen_k
        queries, keys = _paddings([side.long() for side in offsets], row_counts, [bucket])

    uses_functions = torch.is_grad_enabled() and not (torch.compiler.is_compiling() or is_transformed())
    pad = _Pad.apply if uses_functions else _Padding.pad
    outs = []
    lses = []
    operands = zip(pad(queries, q), pad(keys, k), pad(keys, v), strict=True)
    for index, (padded_q, padded_k, padded_v) in enumerate(operands):
        padded = inputs._replace(q=padded_q, k=padded_k, v=padded_v, mask=keys.is_real[index])
        gap = keys.lengths[index] - queries.lengths[index] if options.bottom_right else 0
        out, lse = masked_attention(padded, options, gap, return_lse)
        outs.append(out)
        if lse is not None:
            lses.append(lse)
    out = _Unpad.apply(queries, *outs) if uses_functions else queries.unpad(outs)
    return out, queries.unpad(lses, -math.inf).T.contiguous() if return_lse else None


def _attend_to_one_sequence(inputs: Inputs, options: Options, return_lse: bool) -> Attended:
    q, k, v = (rows.transpose(0, 1)[None] for rows in inputs.qkv)
    out, lse = padded_attention(inputs._replace(q=q, k=k, v=v), options, return_lse)
    return out[0].transpose(0, 1).contiguous(), None if lse is None else lse[0]
