"""Checking a model's inputs, padded or packed. On a GPU the kernels check ids and offsets, at no launch."""

from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from fusedformer.ops.support.checks import FLOAT_DTYPES, INDEX_DTYPES, check_offsets, check_tensor, check_values
from fusedformer.transformer.batch import Batch
from fusedformer.transformer.packing import Packed
from fusedformer.transformer.saving import Pretrained

if TYPE_CHECKING:
    from fusedformer.transformer.model import WithEncoder

Input = Tensor | Packed
IGNORED_LABEL = -100  # torch's and Hugging Face's


def read_ids(model: Pretrained, name: str, ids: Input, embedding: nn.Module | None = None) -> Batch:
    """Return the batch of ids that index `embedding`, by default the model's main one."""
    op = type(model).__name__
    table = cast(Tensor, (embedding or model.embedding).weight)
    if isinstance(ids, Packed):
        batch = _read_packed(op, name, ids, INDEX_DTYPES, ("T",), table.device)
    else:
        check_tensor(op, name, ids, dtypes=INDEX_DTYPES, shape=("B", "L"), device=table.device)
        batch = Batch.from_padded(ids, ids != model.config.pad_id)
    if batch.values.is_cpu:
        _check_ids(op, name, batch.blank_unused(batch.values), table.shape[0])
    check_length(model, name, batch.max_length)
    return batch


def read_source(model: "WithEncoder", source: Input, lengths: Tensor | None) -> Batch:
    """Return the batch of ids or frames. Padded frames without `lengths` have no padding."""
    op = type(model).__name__
    features = model.config.source_features
    if lengths is not None and (features is None or isinstance(source, Packed)):
        raise ValueError(f"{op}: source_lengths is for padded frames; ids and packed input show their own")
    if features is None:
        return read_ids(model, "source", source, model.source_embedding)
    device = model.embedding.weight.device
    if isinstance(source, Packed):
        batch = _read_packed(op, "source", source, FLOAT_DTYPES, ("T", features), device)
    else:
        check_tensor(op, "source", source, shape=("B", "L", features), device=device)
        size, length, _ = source.shape
        lengths = torch.full((size,), length, device=device) if lengths is None else lengths
        check_tensor(op, "source_lengths", lengths, dtypes=INDEX_DTYPES, shape=(size,))
        check_values(op, (lengths >= 0) & (lengths <= length), "source_lengths must lie between 0 and source's length")
        batch = Batch.from_padded(source, torch.arange(length, device=device) < lengths.to(device)[:, None])
    check_length(model, "source", batch.max_length)
    return batch


def read_labels(model: Pretrained, labels: Input, inputs: Batch) -> Tensor:
    """Return one label for each row of `inputs`; `pad_id` where it is to be ignored."""
    op = type(model).__name__
    pad_id = model.config.pad_id
    device = inputs.values.device
    if inputs.padding is not None:
        real = inputs.padding.mask
        check_tensor(op, "labels", labels, dtypes=INDEX_DTYPES, shape=real.shape, device=device)
        assert isinstance(labels, Tensor)
        # Shifting a left-padded batch puts each first token under a pad. Anywhere else, the labels are misaligned.
        may_hold_anything = real | (real.cumsum(1) == 0)
        is_aligned = may_hold_anything | (labels == pad_id) | (labels == IGNORED_LABEL)
        check_values(op, is_aligned, "labels has a token at a position where the input is padding")
        labels = inputs.padding.pack(labels)
    elif isinstance(labels, Packed):
        offsets = inputs.offsets
        check_tensor(op, "labels.offsets", labels.offsets, dtypes=INDEX_DTYPES, shape=offsets.shape, device=device)
        if labels.offsets is not offsets:
            check_values(op, labels.offsets == offsets, "labels must have the same lengths as the input")
        labels = labels.values
    check_tensor(op, "labels", labels, dtypes=INDEX_DTYPES, shape=(inputs.given_rows,), device=device)
    by_row = labels.new_empty(inputs.values.shape[0])
    by_row[: inputs.given_rows] = labels
    by_row.masked_fill_(inputs.unused() | (by_row == IGNORED_LABEL), pad_id)
    if by_row.is_cpu:
        _check_ids(op, "labels", by_row, model.config.vocab_size)
    return by_row


def check_same_size(model: Pretrained, name: str, batch: Batch, source: Batch) -> None:
    if batch.size != source.size:
        raise ValueError(f"{type(model).__name__}: {name} has {batch.size} sequences, but source has {source.size}")


def check_length(model: Pretrained, name: str, length: int) -> None:
    most = model.config.max_positions
    if model.config.positions == "learned" and length > most:
        raise ValueError(f"{type(model).__name__}: {name} reaches length {length}, but max_positions is {most}")


def check_packed(op: str, name: str, packed: Packed) -> None:
    names = f"{name}.offsets", f"{name}.values", f"{name}.max_length"
    check_offsets(op, names, packed.offsets, packed.values.shape[0], packed.max_length)


def _read_packed(
    op: str, name: str, packed: Packed, dtypes: tuple[torch.dtype, ...], shape: tuple, device: torch.device
) -> Batch:
    check_tensor(op, f"{name}.values", packed.values, dtypes=dtypes, shape=shape, device=device)
    check_tensor(op, f"{name}.offsets", packed.offsets, dtypes=(torch.int32,), shape=("B + 1",), device=device)
    if packed.batch_size < 0:
        raise ValueError(f"{op}: {name}.offsets is empty, but must start with 0")
    if packed.offsets.is_cpu:
        check_packed(op, name, packed)
    return Batch(packed)


def _check_ids(op: str, name: str, ids: Tensor, vocab_size: int) -> None:
    check_values(op, (ids >= 0) & (ids < vocab_size), f"{name} has an id out of range: ids are 0 to vocab_size - 1")
