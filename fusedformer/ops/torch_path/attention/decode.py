"""Attention of a few new queries to a KV cache.

Torch's fused CPU attention is built for many queries a head, and is slow for one. So on the CPU the cache is read where
it lies, as a table of [D] vectors: a sampled matmul (SDDMM) gives the scores, and an embedding bag weighs the values.
That is several times as fast, and following `ancestors` copies nothing.
"""

import functools
import math
import warnings
from typing import Protocol

import torch
from torch import Tensor

from fusedformer.kernels.attn.interface import Inputs, Options
from fusedformer.ops.support.backends import can_read_values
from fusedformer.ops.support.checks import check_values
from fusedformer.ops.support.precision import without_autocast
from fusedformer.ops.torch_path.attention.direct import VECTOR_WIDTH
from fusedformer.ops.torch_path.attention.padded import masked_attention

_OP = "decode_attention"
_BAD_LENGTH = "lengths must lie between 0 and the capacity"
_BAD_ANCESTOR = "ancestors names a row not in the cache"
_MOST_QUERIES_IN_PLACE = 8  # for one key head; above that, the fused op's matmuls win


def check_indices(k: Tensor, lengths: Tensor, ancestors: Tensor | None, new_tokens: int) -> None:
    check_values(_OP, (lengths >= 0) & (lengths <= k.shape[2]), _BAD_LENGTH)
    if ancestors is not None:
        unread = torch.arange(k.shape[2], device=k.device) >= lengths[:, None] - new_tokens
        check_values(_OP, unread | ((ancestors >= 0) & (ancestors < len(k))), _BAD_ANCESTOR)


class UsedSlots:
    """Works out, and checks, which slots each sequence reads. That holds for every cache that is laid out like `k`."""

    def __init__(self, k: Tensor, lengths: Tensor, ancestors: Tensor | None, new_tokens: int) -> None:
        self.lengths = lengths
        self.is_on_host = k.is_cpu and can_read_values(k) and lengths.shape[0] > 0
        if self.is_on_host:
            self.shortest, self.longest = _range_within(lengths, k.shape[2], _BAD_LENGTH)
        else:
            check_indices(k, lengths, ancestors, new_tokens)
            self.shortest = 0
            self.longest = k.shape[2]
        self.indices = torch.arange(self.longest, device=k.device)
        self.mask = None if self.shortest == self.longest else self.indices < lengths.unsqueeze(1)  # [B, slots]
        self.rows = None if ancestors is None else self._rows_to_read(ancestors, new_tokens)
        if self.rows is not None and self.is_on_host and self.longest:
            _range_within(self.rows, len(k) - 1, _BAD_ANCESTOR)

    def _rows_to_read(self, ancestors: Tensor, new_tokens: int) -> Tensor:
        """Return each slot's cache row, [B, slots]. New tokens lie in a sequence's own row; unused slots read row 0."""
        own = torch.arange(len(ancestors), device=ancestors.device).unsqueeze(1)
        is_old = self.indices < self.lengths.unsqueeze(1) - new_tokens
        rows = torch.where(is_old, ancestors.narrow(1, 0, self.longest), own)
        return rows if self.mask is None else rows * self.mask

    def append(self, cache: Tensor, new: Tensor) -> None:
        """Write [B, Hkv, Lq, D] to each sequence's last used slots. What would come before slot 0 is left out."""
        batch_size, _, count, _ = new.shape
        if self.mask is None and count <= self.longest and cache.shape[0] == batch_size:
            cache.narrow(2, self.longest - count, count).copy_(new)
            return
        rows = torch.arange(batch_size, device=cache.device)
        for age in reversed(range(count if self.longest else 0)):
            slots = (self.lengths - 1 - age).clamp(min=0)
            fits = (self.lengths > age).view(-1, 1, 1)
            cache[rows, :, slots] = torch.where(fits, new[:, :, -1 - age], cache[rows, :, slots])


class CacheReader(Protocol):
    slots: UsedSlots

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor: ...


def reader_for(
    heads: int,
    query_count: int,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    ancestors: Tensor | None,
    options: Options,
    appends: bool,
) -> CacheReader:
    """Return the quickest reader for these queries, which serves all layers whose caches are laid out like `k`, `v`.

    `appends` says that the queries' own keys and values will be written first.
    """
    slots = UsedSlots(k, lengths, ancestors, query_count if appends else 0)
    if not (slots.shortest and _are_tables(k, v)):
        return _DenseReader(slots, options)
    group = heads // k.shape[1]
    is_worth_it = slots.rows is not None or group * query_count <= _MOST_QUERIES_IN_PLACE
    has_no_options = _sees_all(options, query_count) and options.softcap is None
    if is_worth_it and has_no_options and query_count and k.dtype in (torch.float32, torch.float64):
        return _SparseReader(slots, _Table(k, slots, group, query_count), options.scale)
    if slots.rows is None:
        return _DenseReader(slots, options)
    return _GatheringReader(slots, options, _Table(k, slots, group=1, query_count=1))


def _sees_all(options: Options, query_count: int) -> bool:
    """Whether every query sees every used slot."""
    is_last = options.bottom_right and query_count == 1
    return options.left is None and (options.right is None or is_last)


class _DenseReader:
    """Hands the used part of the cache to ordinary attention. It works on any device, and with every option."""

    def __init__(self, slots: UsedSlots, options: Options) -> None:
        self.slots = slots
        self._options = options

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k = self._used_part(k)
        v = self._used_part(v)
        batch_size, heads, query_count, size = q.shape
        if not _sees_all(self._options, query_count):
            return self._attend(q, k, v, self.slots.lengths.view(-1, 1, 1, 1) - query_count, self._options)
        # A group of heads can be the queries of one, and so read its keys once.
        grouped = q.reshape(batch_size, k.shape[1], heads // k.shape[1] * query_count, size)
        out = self._attend(grouped, k, v, 0, self._options._replace(right=None, bottom_right=False))
        return out.reshape(batch_size, heads, query_count, v.shape[3])

    def _used_part(self, cache: Tensor) -> Tensor:
        """Return [B, Hkv, slots, D]."""
        if self.slots.rows is None:
            return cache.narrow(2, 0, self.slots.longest)
        return cache.transpose(1, 2)[self.slots.rows, self.slots.indices].transpose(1, 2)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, length_gap: Tensor | int, options: Options) -> Tensor:
        if self.slots.mask is None:
            return masked_attention(Inputs(q, k, v), options, k.shape[2] - q.shape[2])[0]
        visible = self.slots.mask[:, None, None]
        if self.slots.is_on_host:  # unused slots can only turn the result into NaN, so copy the cache only if they did
            out = masked_attention(Inputs(q, k, v, mask=visible), options, length_gap)[0]
            if not out.sum().isnan():
                return out
        k = torch.where(visible.mT, k, 0)
        v = torch.where(visible.mT, v, 0)
        return masked_attention(Inputs(q, k, v, mask=visible), options, length_gap)[0]


class _GatheringReader(_DenseReader):
    """Follows `ancestors` a whole vector at a time, where indexing would copy one element at a time."""

    def __init__(self, slots: UsedSlots, options: Options, table: "_Table") -> None:
        super().__init__(slots, options)
        self._table = table

    def _used_part(self, cache: Tensor) -> Tensor:
        return torch.embedding(self._table.vectors(cache), self._table.index)


class _SparseReader:
    """Reads the cache where it lies: a sampled matmul gives the scores, and an embedding bag weighs the values."""

    def __init__(self, slots: UsedSlots, table: "_Table", scale: float) -> None:
        self.slots = slots
        self._table = table
        self._scale = scale
        self._flat_index = table.index.view(-1)
        self._bags = torch.arange(0, len(self._flat_index) + 1, slots.longest, device="cpu")
        scores = torch.zeros(len(self._flat_index), dtype=table.dtype, device="cpu")
        self._sampled = _sparse_rows(self._bags, self._flat_index, scores, table.shape[0])
        self._bias = (
            None if slots.mask is None else torch.where(slots.mask, scores.new_zeros(()), -math.inf).unsqueeze(1)
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch_size, heads, query_count, size = q.shape
        queries = q.transpose(1, 2).reshape(-1, size)
        keys = self._table.vectors(k)
        values = self._table.vectors(v)
        with without_autocast(q):
            torch.sparse.sampled_addmm(self._sampled, queries, keys.T, beta=0, alpha=self._scale, out=self._sampled)
            scores = self._sampled.values().view_as(self._table.index)
            weights = _softmax(scores if self._bias is None else scores + self._bias)
            out = torch.embedding_bag(values, self._flat_index, self._bags, False, 0, False, weights, True)[0]
        return out.view(batch_size, query_count, heads, size).transpose(1, 2)


def _range_within(integers: Tensor, most: int, problem: str) -> tuple[int, int]:
    lowest, highest = map(int, integers.aminmax())
    if lowest < 0 or highest > most:
        raise ValueError(f"{_OP}: {problem}")
    return lowest, highest


def _are_tables(k: Tensor, v: Tensor) -> bool:
    """Whether every vector starts a whole number of vectors into its cache, and at the same place in both."""
    is_alike = (k.shape, k.stride(), k.stride(3)) == (v.shape, v.stride(), 1)
    return is_alike and k.numel() > 0 and math.gcd(*k.stride()[:3]) % k.shape[3] == 0


class _Table:
    """A cache as a table of [D] vectors, and the index of each that is read: [B, queries * heads, slots].

    `group` query heads share a key head.
    """

    def __init__(self, cache: Tensor, slots: UsedSlots, group: int, query_count: int) -> None:
        *counts, size = cache.shape
        steps = [stride // size for stride in cache.stride()[:3]]
        row_step, head_step, slot_step = steps
        self.shape = 1 + sum((count - 1) * step for count, step in zip(counts, steps, strict=True)), size
        self.dtype = cache.dtype
        rows = torch.arange(len(slots.lengths), device="cpu").unsqueeze(1) if slots.rows is None else slots.rows
        starts = torch.add(slots.indices * slot_step, rows, alpha=row_step)
        if slots.mask is not None:  # an unused slot may hold NaN, which a weight of 0 would not hide
            starts = starts.where(slots.mask, starts[:, :1])
        head_offsets = [head * head_step for head in range(counts[1]) for _ in range(group)] * query_count
        self.index = starts.unsqueeze(1) + torch.tensor(head_offsets, device="cpu").unsqueeze(1)

    def vectors(self, cache: Tensor) -> Tensor:
        return cache.as_strided(self.shape, (self.shape[1], 1))


def _softmax(scores: Tensor) -> Tensor:
    """Along the last axis, flattened. Torch's is slow for less than one vector, so short rows are transposed."""
    slots = scores.shape[2]
    if slots >= VECTOR_WIDTH or scores.numel() < 64 * slots:
        return scores.softmax(2).view(-1)
    return scores.view(-1, slots).T.softmax(0).T.reshape(-1)


def _sparse_rows(offsets: Tensor, columns: Tensor, values: Tensor, width: int) -> Tensor:
    """A CSR matrix whose columns may repeat, and come in any order: the sampled matmul takes one at a time."""
    _silence_beta_notice()
    return torch.sparse_csr_tensor(offsets, columns, values, (len(offsets) - 1, width), check_invariants=False)


@functools.cache
def _silence_beta_notice() -> None:
    """Torch says once that CSR tensors are in beta, and unchecked. Our users have not asked for one."""
    with warnings.catch_warnings(action="ignore"):
        offsets = torch.zeros(1, dtype=torch.int64, device="cpu")
        torch.sparse_csr_tensor(offsets, offsets[:0], offsets[:0].float(), (0, 0), check_invariants=False)
