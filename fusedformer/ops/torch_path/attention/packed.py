"""Attention on packed tokens: sequences of like lengths are padded and attended together."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer import _torch_compat
from fusedformer.kernels.attn.call import Options
from fusedformer.kernels.runtime import ceil_div
from fusedformer.ops.backends import can_read_values
from fusedformer.ops.torch_path.attention.direct import VECTOR_WIDTH
from fusedformer.ops.torch_path.attention.padded import masked_attention, padded_attention

_SCORES_WORTH_A_BUCKET = 2**15  # computing this many takes about as long as a bucket's Python does


class _Bucket(NamedTuple):
    sequences: Any
    query_length: int
    key_length: int


def _length_class(length: int) -> int:
    """One for lengths up to 16, 32, 48, 64, 96, 144, ..."""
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
    """Moves rows between a packed tensor and its padded buckets. A slot with no row reads a row of zeros."""

    def __init__(self, offsets: Tensor, row_count: int, buckets: list[tuple[Tensor, int]]) -> None:
        self._shapes = [(sequences.shape[0], length) for sequences, length in buckets]
        self.lengths, self.is_real, sources = [], [], []
        for sequences, length in buckets:
            starts, places = offsets[sequences][:, None], torch.arange(length, device=offsets.device)
            lengths = offsets[sequences + 1][:, None] - starts
            self.lengths.append(lengths.view(-1, 1, 1, 1))
            self.is_real.append(places < self.lengths[-1])
            sources.append(torch.where(places < lengths, starts + places, row_count).flatten())
        self._row_of_slot = torch.cat(sources)
        slots = torch.arange(self._row_of_slot.shape[0], device=offsets.device)
        self._slot_of_row = slots.new_full((row_count + 1,), slots.shape[0]).scatter_(0, self._row_of_slot, slots)[:-1]

    def pad(self, packed: Tensor) -> list[Tensor]:
        """[T, H, D] to one [B, H, L, D] for each bucket."""
        padded = _gather([packed], self._row_of_slot, 0)
        pieces = padded.split([count * length for count, length in self._shapes]) if len(self._shapes) > 1 else [padded]
        return [piece.unflatten(0, shape).transpose(1, 2) for piece, shape in zip(pieces, self._shapes, strict=True)]

    def unpad(self, padded: list[Tensor], unused: float) -> Tensor:
        return _gather([piece.transpose(1, 2).flatten(0, 1) for piece in padded], self._slot_of_row, unused)


def _gather(pieces: list[Tensor], rows: Tensor, beyond: float) -> Tensor:
    """These rows of the joined pieces, where one past the last row is filled with `beyond`."""
    return torch.cat([*pieces, pieces[0].new_full((1, *pieces[0].shape[1:]), beyond)]).index_select(0, rows)


def _paddings(offsets: Any, row_counts: tuple[int, int], buckets: list[_Bucket]) -> tuple[_Padding, _Padding]:
    return (
        _Padding(offsets[0], row_counts[0], [(bucket.sequences, bucket.query_length) for bucket in buckets]),
        _Padding(offsets[1], row_counts[1], [(b.sequences, _whole_vectors(b.key_length)) for b in buckets]),
    )


@functools.lru_cache(maxsize=8)  # every layer of a model sees the same offsets
def _bucketed_paddings(
    offsets: tuple[tuple[int, ...], tuple[int, ...]], row_counts: tuple[int, int], heads: int, device: torch.device
) -> tuple[_Padding, _Padding]:
    with torch.inference_mode(False):  # or a later call could not save these indices for backward
        as_tensor = functools.partial(torch.tensor, dtype=torch.int64, device=device)
        buckets = [bucket._replace(sequences=as_tensor(bucket.sequences)) for bucket in _buckets(*offsets, heads)]
        return _paddings([as_tensor(side) for side in offsets], row_counts, buckets)


def packed_attention(inputs: Any, options: Options, return_lse: bool) -> tuple[Tensor, Any]:
    offsets = inputs.query_offsets, inputs.key_offsets
    inputs = inputs.unstacked(options.kv_heads)._replace(query_offsets=None, key_offsets=None)
    q, k, v = inputs.q, inputs.k, inputs.v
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
        bucket = _Bucket(everything, options.max_seqlen_q, options.max_seqlen_k)
        queries, keys = _paddings([side.long() for side in offsets], row_counts, [bucket])

    outs, lses = [], []
    for index, (padded_q, padded_k, padded_v) in enumerate(zip(queries.pad(q), keys.pad(k), keys.pad(v), strict=True)):
        padded = inputs._replace(q=padded_q, k=padded_k, v=padded_v, mask=keys.is_real[index])
        gap = keys.lengths[index] - queries.lengths[index] if options.bottom_right else 0
        out, lse = masked_attention(padded, options, gap, return_lse)
        outs.append(out)
        lses.append(lse)
    return queries.unpad(outs, 0), queries.unpad(lses, -math.inf).T.contiguous() if return_lse else None


def _attend_to_one_sequence(inputs: Any, options: Options, return_lse: bool) -> tuple[Tensor, Any]:
    q, k, v = (rows.transpose(0, 1)[None] for rows in (inputs.q, inputs.k, inputs.v))
    out, lse = padded_attention(inputs._replace(q=q, k=k, v=v), options, return_lse)
    return out[0].transpose(0, 1).contiguous(), lse[0] if return_lse else None
