"""A call's masks, read on the host, and whether anything that we know of would read its padding."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.adapters.refusal import Refusal
from fusedformer.adapters.unpadding.heads import Reads


class Masks(NamedTuple):
    """On the host, True for a real token."""

    tokens: Tensor
    memory: Tensor | None
    read: Tensor | None  # the positions that the head reads
    ids: Tensor | None

    @property
    def is_full(self) -> bool:
        return bool(self.tokens.all() and (self.memory is None or self.memory.all()))

    @property
    def has_holes(self) -> bool:
        starts = self.tokens[:, 1:] & ~self.tokens[:, :-1]
        return bool((starts.sum(1) + self.tokens[:, 0] > 1).any())

    @property
    def longest(self) -> int:
        return int(self.tokens.sum(1).max())

    @property
    def extent(self) -> int:
        """One more than the last position at which any sequence has a token."""
        return int(self.tokens.any(0).nonzero()[-1]) + 1


def check_shapes(shape: torch.Size, arguments: dict[str, Any], reads: Reads) -> None:
    memory = arguments.get("encoder_hidden_states")
    memory_shape = shape if memory is None else memory.shape[:-1]
    for mask, expected in (
        (arguments.get("attention_mask"), shape),
        (arguments.get("encoder_attention_mask"), memory_shape),
    ):
        if len(expected) != 2 or not (mask is None or (type(mask) is Tensor and mask.shape == expected)):
            raise Refusal("its mask is not [batch, length]")
    if memory_shape[0] != shape[0]:
        raise Refusal("one source serves several targets")
    if any(
        marks is not None and marks.shape not in (shape, shape[1:], (1,)) for marks in (reads.positions, reads.tokens)
    ):
        raise Refusal("its labels do not have the shape of its input")


def read_masks(shape: torch.Size, ids: Tensor | None, arguments: dict[str, Any], reads: Reads) -> Masks:
    """This is the call's one wait for the GPU. With no mask, `reads.tokens` says what a decoder has to keep."""
    mask = arguments.get("attention_mask")
    marks = reads.tokens if mask is None else None
    *flags, ids = _on_host(mask, arguments.get("encoder_attention_mask"), reads.positions, marks, ids)
    mask, memory_mask, read, marks = (None if each is None else each != 0 for each in flags)
    if reads.has_labels and read is not None:
        reads.count = int(read.sum())
    if mask is None:
        mask = _all_real(shape) if marks is None else _through_last(marks | read)
    memory = arguments.get("encoder_hidden_states")
    if memory is not None and memory_mask is None:
        memory_mask = _all_real(memory.shape[:2])
    return Masks(mask, None if memory is None else memory_mask, read, ids)


def check_readers(masks: Masks, pad_id: Any, reads_first_token: bool, feeds_decoder: bool) -> None:
    """Refuse a batch whose padding is read. `pad_id` is that of an encoder, if its config sets one."""
    mask = masks.tokens
    if masks.read is not None and (masks.read & ~mask).any():
        raise Refusal("the head reads a padded position: a label lies on one, or the text is padded on the left")
    if reads_first_token and not mask[:, 0].all():
        raise Refusal("the pooler reads a first token that is padding")
    source = mask if feeds_decoder else masks.memory
    if source is not None and not source.any(1).all():
        raise Refusal("a source is empty, so stock cross-attention would read its padding")
    if isinstance(pad_id, int) and masks.ids is not None:
        hidden = masks.ids[~mask]
        others = hidden[hidden != pad_id]
        if len(others) and (others == others[0]).all():
            raise Refusal("its masked positions hold a token other than padding, as ColBERT's do, and so will be read")


def _all_real(shape: torch.Size) -> Tensor:
    return torch.ones(shape, dtype=torch.bool, device="cpu")


def _on_host(*tensors: Tensor | None) -> list[Any]:
    """In one transfer."""
    remote = [tensor for tensor in tensors if tensor is not None and not tensor.is_cpu]
    if not remote:
        return list(tensors)
    joined = torch.cat([tensor.flatten().to(remote[0].device) for tensor in remote])
    pieces = iter(joined.cpu().split([tensor.numel() for tensor in remote]))
    return [tensor if tensor is None or tensor.is_cpu else next(pieces).view(tensor.shape) for tensor in tensors]


def _through_last(marks: Tensor) -> Tensor:
    """True from the start of each row to its last True."""
    return marks.flip(1).cumsum(1).flip(1) > 0
