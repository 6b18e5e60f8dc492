"""Attention of a few new queries to a KV cache.

Torch's fused CPU attention is built for many queries a head, and is slow for one. So on the CPU the cache is read where
it lies, as a table of [D] vectors: a sampled matmul (SDDMM) gives the scores, and an embedding bag weighs the values.
That is several times as fast, and following `ancestors` copies nothing.
"""

import functools
import math
import warnings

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


class CacheReader:
    """Works out, and checks, which slots each query reads. That holds for all layers whose caches are laid out alike.

    Args:
        heads, query_count: of the queries, which also append their keys and values if `appends`.
        k, v: one layer's cache.
    """

    def __init__(
        self,
        heads: int,
        query_count: int,
        k: Tensor,
        v: Tensor,
        lengths: Tensor,
        ancestors: Tensor | None,
        options: Options,
        appends: bool,
    ) -> None:
        self._lengths, self._options = lengths, options
        self._can_look = k.is_cpu and can_read_values(k) and lengths.shape[0] > 0
        new_tokens, shortest, longest = query_count * appends, 0, k.shape[2]
        if self._can_look:
            shortest, longest = _range_within(lengths, longest, _BAD_LENGTH)
        else:
            check_indices(k, lengths, ancestors, new_tokens)
        self._longest, self._slots = longest, torch.arange(longest, device=k.device)
        self._used = None if shortest == longest else self._slots < lengths.unsqueeze(1)
        self._rows = None if ancestors is None else self._rows_to_read(ancestors, new_tokens)
        if self._rows is not None and self._can_look and longest:
            _range_within(self._rows, len(k) - 1, _BAD_ANCESTOR)

        last_sees_all = options.bottom_right and query_count == 1
        self._sees_all = options.left is None and (options.right is None or last_sees_all)
        group, self._table = heads // k.shape[1], None
        if shortest and _are_tables(k, v):
            is_worth_it = self._rows is not None or group * query_count <= _MOST_QUERIES_IN_PLACE
            is_plain = self._sees_all and options.softcap is None and k.dtype in (torch.float32, torch.float64)
            if is_worth_it and is_plain and query_count:
                self._table = _Table(k, self._rows, self._used, len(lengths), self._slots, group, query_count)
            elif self._rows is not None:
                self._table = _Table(k, self._rows, self._used, len(lengths), self._slots, None, 1)

    def _rows_to_read(self, ancestors: Tensor, new_tokens: int) -> Tensor:
        """[B, slots]: the cache row of each. New tokens lie in a sequence's own row; unused slots read row 0."""
        own = torch.arange(len(ancestors), device=ancestors.device).unsqueeze(1)
        is_old = self._slots < self._lengths.unsqueeze(1) - new_tokens
        rows = torch.where(is_old, ancestors.narrow(1, 0, self._longest), own)
        return rows if self._used is None else rows * self._used

    def append(self, cache: Tensor, new: Tensor) -> None:
        """Write [B, Hkv, Lq, D] to each sequence's last used slots. What would come before slot 0 is left out."""
        batch_size, _, count, _ = new.shape
        if self._used is None and count <= self._longest and cache.shape[0] == batch_size:
            cache.narrow(2, self._longest - count, count).copy_(new)
            return
        rows = torch.arange(batch_size, device=cache.device)
        for age in reversed(range(count if self._longest else 0)):
            slots, fits = (self._lengths - 1 - age).clamp(min=0), (self._lengths > age).view(-1, 1, 1)
            cache[rows, :, slots] = torch.where(fits, new[:, :, -1 - age], cache[rows, :, slots])

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self._table is not None and self._table.attends:
            return self._table.attend(q, k, v, self._options.scale)
        k, v = self._gather(k), self._gather(v)
        batch_size, heads, query_count, size = q.shape
        if not self._sees_all:
            return self._attend_to_used(q, k, v, self._lengths.view(-1, 1, 1, 1) - query_count, self._options)
        # A group of heads can be the queries of one, and so read its keys once.
        grouped = q.reshape(batch_size, k.shape[1], heads // k.shape[1] * query_count, size)
        out = self._attend_to_used(grouped, k, v, 0, self._options._replace(right=None, bottom_right=False))
        return out.reshape(batch_size, heads, query_count, v.shape[3])

    def _gather(self, cache: Tensor) -> Tensor:
        """[B, Hkv, slots, D]"""
        if self._table is not None:
            return self._table.gather(cache)
        if self._rows is None:
            return cache.narrow(2, 0, self._longest)
        return cache.transpose(1, 2)[self._rows, self._slots].transpose(1, 2)

    def _attend_to_used(self, q: Tensor, k: Tensor, v: Tensor, length_gap: Tensor | int, options: Options) -> Tensor:
        if self._used is None:
            return masked_attention(Inputs(q, k, v), options, k.shape[2] - q.shape[2])[0]
        visible = self._used[:, None, None]
        if self._can_look:  # unused slots can only turn the result into NaN, so copy the cache only if they did
            out = masked_attention(Inputs(q, k, v, mask=visible), options, length_gap)[0]
            if not out.sum().isnan():
                return out
        k, v = (torch.where(visible.mT, cache, 0) for cache in (k, v))
        return masked_attention(Inputs(q, k, v, mask=visible), options, length_gap)[0]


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
    """The index of each vector that is read. With the `group` of query heads that share a key head, it `attends`."""

    def __init__(
        self,
        cache: Tensor,
        rows: Tensor | None,
        used: Tensor | None,
        batch_size: int,
        slots: Tensor,
        group: int | None,
        query_count: int,
    ) -> None:
        *counts, size = cache.shape
        row_step, head_step, slot_step = steps = [stride // size for stride in cache.stride()[:3]]
        self._shape = 1 + sum((count - 1) * step for count, step in zip(counts, steps, strict=True)), size
        rows = torch.arange(batch_size, device="cpu").unsqueeze(1) if rows is None else rows
        starts = torch.add(slots * slot_step, rows, alpha=row_step)
        if used is not None:  # an unused slot may hold NaN, which a weight of 0 would not hide
            starts = starts.where(used, starts[:, :1])
        head_offsets = [head * head_step for head in range(counts[1]) for _ in range(group or 1)] * query_count
        self._index = starts.unsqueeze(1) + torch.tensor(head_offsets, device="cpu").unsqueeze(1)  # [B, Lq * H, slots]
        self.attends = group is not None
        if self.attends:
            self._flat_index = self._index.view(-1)
            self._bags = torch.arange(0, len(self._flat_index) + 1, len(slots), device="cpu")
            scores = cache.new_zeros(len(self._flat_index))
            self._sampled = _sparse_rows(self._bags, self._flat_index, scores, self._shape[0])
            self._hidden = None if used is None else torch.where(used, cache.new_zeros(()), -math.inf).unsqueeze(1)

    def _vectors(self, cache: Tensor) -> Tensor:
        return cache.as_strided(self._shape, (self._shape[1], 1))

    def gather(self, cache: Tensor) -> Tensor:
        return torch.embedding(self._vectors(cache), self._index)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        batch_size, heads, query_count, size = q.shape
        queries = q.transpose(1, 2).reshape(-1, size)
        with without_autocast(q):
            torch.sparse.sampled_addmm(
                self._sampled, queries, self._vectors(k).T, beta=0, alpha=scale, out=self._sampled
            )
            scores = self._sampled.values().view_as(self._index)
            weights = _softmax(scores if self._hidden is None else scores + self._hidden)
            out = torch.embedding_bag(self._vectors(v), self._flat_index, self._bags, False, 0, False, weights, True)[0]
        return out.view(batch_size, query_count, heads, size).transpose(1, 2)


def _softmax(scores: Tensor) -> Tensor:
    """Along the last axis, flattened. There torch's is slow for less than one vector, so many short rows are turned."""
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
