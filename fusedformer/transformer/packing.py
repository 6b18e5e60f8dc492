"""Sequences laid end to end, with no padding."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer import _torch_compat
from fusedformer.ops.packing import longest, offsets_of
from fusedformer.ops.support.checks import INDEX_DTYPES, check_tensor


class Capacity(NamedTuple):
    """Sizes that many batches fit, so that all can have one shape."""

    tokens: int
    sequences: int
    max_length: int


class Packed(NamedTuple):
    """Sequence i is `values[offsets[i]:offsets[i + 1]]`. Rows past the last offset are unused, whatever they hold."""

    values: Tensor  # [T] ids, or [T, features] frames
    offsets: Tensor  # [B + 1] int32, from 0
    max_length: int  # at least the longest length

    @classmethod
    def from_lengths(cls, values: Tensor, lengths: Tensor | Sequence[int]) -> "Packed":
        """Pack values that already lie end to end."""
        lengths = torch.as_tensor(lengths)
        if lengths.dim() != 1 or (lengths != lengths.long().abs()).any() or lengths.sum() > len(values):
            raise ValueError(f"Packed: lengths must be a list of counts that add up to at most the {len(values)} rows")
        return _of_any_size(values, offsets_of(lengths).to(values.device), longest(lengths))

    @classmethod
    def from_sequences(cls, sequences: Sequence[Any]) -> "Packed":
        """Pack lists of ids, [L] id tensors, or [L, features] frame tensors."""
        if len(sequences) and all(isinstance(sequence, Tensor) for sequence in sequences):
            values = torch.cat(list(sequences))
        else:
            ids = [token for sequence in sequences for token in sequence]
            values = torch.tensor(ids, dtype=None if ids else torch.int64)
        return cls.from_lengths(values, [len(sequence) for sequence in sequences])

    @classmethod
    def from_padded(cls, ids: Tensor, pad_id: int) -> "Packed":
        """Pack [B, L] ids, without `pad_id` wherever it stands."""
        check_tensor("Packed.from_padded", "ids", ids, dtypes=INDEX_DTYPES, shape=("B", "L"))
        real = ids != pad_id
        return cls.from_lengths(ids[real], real.sum(1))

    def __reduce__(self) -> tuple[Any, ...]:
        """So that a batch from a data loader's worker still tells the compiler that its sizes vary."""
        return _of_any_size, (self.values, self.offsets, int(self.max_length))

    @property
    def batch_size(self) -> int:
        return self.offsets.shape[0] - 1

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Packed":
        values, offsets = (tensor.to(device, non_blocking=non_blocking) for tensor in self[:2])
        return _of_any_size(values, offsets, self.max_length)

    def fill(self, capacity: Capacity) -> "Packed":
        """Return the same batch at exactly these sizes, with unused rows and empty sequences after it."""
        self.check_fits(capacity)
        values = _extended(self.values, capacity.tokens, "constant")
        return Packed(values, repeat_last(self.offsets, capacity.sequences + 1), capacity.max_length)

    def check_fits(self, capacity: Capacity) -> None:
        sizes = len(self.values), self.batch_size, self.max_length
        for name, size, room in zip(Capacity._fields, sizes, capacity, strict=True):
            if size > room:
                raise ValueError(f"Packed: the batch needs {name}={size}, but the capacity has {name}={room}")

    def unpack(self, rows: Tensor | None = None, fill: float = 0) -> Tensor:
        """Return `values`, or other [T, ...] rows, as [B, max_length, ...] with `fill` on the right."""
        rows = self.values if rows is None else rows
        index = self.offsets[:-1, None] + torch.arange(self.max_length, device=rows.device)
        index = torch.where(index < self.offsets[1:, None], index, rows.shape[0])
        rows = torch.cat([rows, rows.new_full((1, *rows.shape[1:]), fill)])
        return rows.index_select(0, index.flatten()).unflatten(0, index.shape)


def repeat_last(rows: Tensor, count: int) -> Tensor:
    """Return `count` rows, the last repeated, in one launch. Repeating the last offset adds empty sequences."""
    return _extended(rows, count, "replicate")


def _extended(rows: Tensor, count: int, mode: str) -> Tensor:
    if count == rows.shape[0]:
        return rows
    return F.pad(rows[None], (0, 0) * (rows.dim() - 1) + (0, count - rows.shape[0]), mode)[0]


def _of_any_size(values: Tensor, offsets: Tensor, max_length: int) -> Packed:
    """Tell `torch.compile` that the sizes vary, or it would compile for the first batch's alone."""
    if "torch._dynamo" not in sys.modules:  # nothing is being compiled, and that import takes seconds
        return Packed(values, offsets, max_length)
    for tensor in (values, offsets):
        _torch_compat.mark_length_as_varying(tensor)
    return Packed(values, offsets, _torch_compat.varying_int(max_length))
