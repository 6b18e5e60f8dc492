"""A model's inputs, padded or packed, as checked rows that know their place."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.ops.backends import can_read_values
from fusedformer.ops.checks import FLOAT_DTYPES, INDEX_DTYPES, check_offsets, check_tensor, check_values
from fusedformer.transformer.packing import Packed, longest, offsets_of, pad_rows

Input = Tensor | Packed
# On the CPU every new shape compiles a kernel for each matrix product, at more cost than a few unused rows.
_CPU_ROW_MULTIPLE = 64


class Padding(NamedTuple):
    real: Tensor  # [B, L]
    places: Tensor  # [T]: where in the flattened batch each row came from

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1)[self.places]


class Rows:
    """Packed values with, for each row, its sequence (`owners`), its position there, and whether it is `used`."""

    def __init__(self, packed: Packed, padding: Padding | None = None) -> None:
        values, self.offsets, self.max_length = packed
        self.padding, self.given = padding, values.shape[0]
        if values.is_cpu and can_read_values(values) and self.given >= 8 * _CPU_ROW_MULTIPLE:
            values = pad_rows(values, self.given + -self.given % _CPU_ROW_MULTIPLE)
        index = torch.arange(values.shape[0], device=values.device, dtype=torch.int32)
        self.owners = torch.bucketize(index, self.offsets[1:].contiguous(), right=True)
        self.used = self.owners < packed.batch_size
        self.positions = (index - self.offsets[self.owners]) * self.used
        self.values = self.blank_unused(values)

    @property
    def lengths(self) -> Tensor:
        return self.offsets.diff()

    def select(self, chosen: Tensor) -> "Rows":
        """The sequences where the [B] mask is True."""
        lengths = self.lengths[chosen]
        return Rows(Packed(self.values[F.pad(chosen, (0, 1))[self.owners]], offsets_of(lengths), longest(lengths)))

    def blank_unused(self, rows: Tensor, fill: int = 0) -> Tensor:
        return torch.where(self.used.view(-1, *[1] * (rows.dim() - 1)), rows, fill)

    def unpack(self, rows: Tensor, fill: int = 0) -> Tensor:
        """[T, ...] to [B, max_length, ...], padded on the right."""
        return Packed(rows, self.offsets, self.max_length).unpack(fill=fill)

    def as_given(self, rows: Tensor) -> Tensor:
        """Per-row results, laid out as the input was, with zeros for padding."""
        rows = self.blank_unused(rows)[: self.given]
        if self.padding is None:
            return rows
        real, places = self.padding
        return rows.new_zeros(real.numel(), *rows.shape[1:]).index_copy(0, places, rows).unflatten(0, real.shape)


def pack_rows(padded: Tensor, real: Tensor) -> Rows:
    lengths = real.sum(1)
    if can_read_values(real):
        padding, max_length = Padding(real, real.flatten().nonzero()[:, 0]), longest(lengths)
    else:  # shapes cannot follow the data, so padding becomes unused rows
        padding, max_length = Padding(real, real.flatten().byte().argsort(descending=True, stable=True)), real.shape[1]
    return Rows(Packed(padding.pack(padded), offsets_of(lengths), max_length), padding)


def read_ids(op: str, name: str, ids: Input, table: Tensor, pad_id: int) -> Rows:
    """Ids that index the embedding `table`. On a GPU, the lookup itself asserts their range."""
    if isinstance(ids, Packed):
        rows = _checked_rows(op, name, ids, INDEX_DTYPES, ("T",), table.device)
    else:
        check_tensor(op, name, ids, dtypes=INDEX_DTYPES, shape=("B", "L"), device=table.device)
        rows = pack_rows(ids, ids != pad_id)
    _check_ids(op, name, rows.values, table.shape[0])
    return rows


def read_frames(op: str, frames: Input, lengths: Tensor | None, projection: Tensor) -> Rows:
    """Source frames that `projection` applies to. Without `lengths`, none is padding."""
    features, device = projection.shape[1], projection.device
    if isinstance(frames, Packed):
        return _checked_rows(op, "source", frames, FLOAT_DTYPES, ("T", features), device)
    check_tensor(op, "source", frames, shape=("B", "L", features), device=device)
    batch_size, length, _ = frames.shape
    if lengths is None:
        lengths = torch.full((batch_size,), length, device=device)
    check_tensor(op, "source_lengths", lengths, dtypes=INDEX_DTYPES, shape=(batch_size,))
    check_values(op, (lengths >= 0) & (lengths <= length), "source_lengths must lie between 0 and source's length")
    return pack_rows(frames, torch.arange(length, device=device) < lengths.to(device)[:, None])


def read_labels(op: str, labels: Input, inputs: Rows, vocab_size: int, pad_id: int) -> Tensor:
    """One label for each row of `inputs`; `pad_id` where there is none."""
    device = inputs.values.device
    if inputs.padding is not None:
        real = inputs.padding.real
        check_tensor(op, "labels", labels, dtypes=INDEX_DTYPES, shape=real.shape, device=device)
        assert isinstance(labels, Tensor)
        check_values(op, real | (labels == pad_id), "labels has a token at a position where the input is padding")
        labels = inputs.padding.pack(labels)
    elif isinstance(labels, Packed):
        check_tensor(
            op, "labels.offsets", labels.offsets, dtypes=INDEX_DTYPES, shape=inputs.offsets.shape, device=device
        )
        if labels.offsets is not inputs.offsets:
            check_values(op, labels.offsets == inputs.offsets, "labels must have the same lengths as the input")
        labels = labels.values
    check_tensor(op, "labels", labels, dtypes=INDEX_DTYPES, shape=(inputs.given,), device=device)
    labels = inputs.blank_unused(pad_rows(labels, inputs.values.shape[0]), pad_id)
    _check_ids(op, "labels", labels, vocab_size)
    return labels


def check_same_batch(op: str, name: str, rows: Rows, source: Rows) -> None:
    if rows.offsets.shape != source.offsets.shape:
        raise ValueError(f"{op}: {name} has {len(rows.lengths)} sequences, but source has {len(source.lengths)}")


def _checked_rows(
    op: str, name: str, packed: Packed, dtypes: tuple[torch.dtype, ...], shape: tuple, device: torch.device
) -> Rows:
    check_tensor(op, f"{name}.values", packed.values, dtypes=dtypes, shape=shape, device=device)
    check_tensor(op, f"{name}.offsets", packed.offsets, dtypes=(torch.int32,), shape=("B + 1",), device=device)
    if packed.batch_size < 0:
        raise ValueError(f"{op}: {name}.offsets is empty, but must start with 0")
    names = f"{name}.offsets", f"{name}.values", f"{name}.max_length"
    check_offsets(op, names, packed.offsets, packed.values.shape[0], packed.max_length)
    return Rows(packed)


def _check_ids(op: str, name: str, ids: Tensor, vocab_size: int) -> None:
    if ids.is_cpu:
        check_values(op, (ids >= 0) & (ids < vocab_size), f"{name} has an id out of range: ids are 0 to vocab_size - 1")
