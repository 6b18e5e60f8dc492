"""A call's masks, read on the host, and whether anything that we know of would read its padding.

They are small, so NumPy's ops take a fraction of the time of torch's.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusedformer.adapters.refusal import Refusal
from fusedformer.adapters.unpadding.heads import Reads

Flags = NDArray[np.bool_]


class Masks:
    """[B, L], and True for a real token."""

    def __init__(self, tokens: Flags, memory: Flags | None, read: Flags | None, ids: NDArray[Any] | None) -> None:
        self.tokens = tokens
        self.memory = memory
        self.read = read  # the positions that the head reads
        self.ids = ids
        self.count = int(np.count_nonzero(tokens))
        self.has_padding = self.count < tokens.size
        self.is_full = not self.has_padding and (memory is None or bool(memory.all()))

    @property
    def has_holes(self) -> bool:
        """Whether padding lies between two tokens of one sequence."""
        runs = np.count_nonzero(self.tokens[:, 1:] > self.tokens[:, :-1]) + np.count_nonzero(self.tokens[:, 0])
        return bool(runs > np.count_nonzero(self.tokens.any(1)))

    @property
    def longest(self) -> int:
        return int(self.tokens.sum(1).max())

    @property
    def extent(self) -> int:
        """One more than the last position at which any sequence has a token."""
        return int(np.flatnonzero(self.tokens.any(0))[-1]) + 1


def check_shapes(shape: torch.Size, arguments: dict[str, Any], reads: Reads) -> None:
    memory = arguments.get("encoder_hidden_states")
    memory_shape = shape if memory is None else memory.shape[:-1]
    for name, expected in ("attention_mask", shape), ("encoder_attention_mask", memory_shape):
        mask = arguments.get(name)
        if len(expected) != 2 or not (mask is None or (type(mask) is Tensor and mask.shape == expected)):
            raise Refusal("its mask is not [batch, length]")
    if memory_shape[0] != shape[0]:
        raise Refusal("one source serves several targets")
    for marks in reads.positions, reads.needed:
        if marks is not None and marks.shape not in (shape, shape[1:], (1,)):
            raise Refusal("its labels do not have the shape of its input")


def read_masks(shape: torch.Size, ids: Tensor | None, arguments: dict[str, Any], reads: Reads) -> Masks:
    """This is the call's one wait for the GPU. With no mask, `reads.needed` says what a decoder has to keep."""
    given = arguments.get("attention_mask")
    kept = reads.needed if given is None else None
    *arrays, host_ids = _on_host(given, arguments.get("encoder_attention_mask"), reads.positions, kept, ids)
    mask, memory_mask, read, marks = (None if each is None else each != 0 for each in arrays)
    if reads.bounds_labels and read is not None and read.shape == tuple(shape):
        reads.most_labels = int(np.count_nonzero(read))
    if mask is None:
        mask = np.ones(shape, bool) if marks is None else _through_last(marks | read)
    memory = arguments.get("encoder_hidden_states")
    if memory is None:
        memory_mask = None
    elif memory_mask is None:
        memory_mask = np.ones(memory.shape[:2], bool)
    return Masks(mask, memory_mask, read, host_ids)


def check_readers(masks: Masks, pad_id: object, reads_first_token: bool, feeds_decoder: bool) -> None:
    """Refuse a batch whose padding is read. `pad_id` is that of an encoder, if its config sets one."""
    mask = masks.tokens
    padding = ~mask
    if masks.read is not None and (masks.read & padding).any():
        raise Refusal("the head reads a padded position: a label lies on one, or the text is padded on the left")
    if reads_first_token and padding[:, 0].any():
        raise Refusal("the pooler reads a first token that is padding")
    source = mask if feeds_decoder else masks.memory
    if source is not None and not source.any(1).all():
        raise Refusal("a source is empty, so stock cross-attention would read its padding")
    if isinstance(pad_id, int) and masks.ids is not None:
        others = masks.ids[padding & (masks.ids != pad_id)]
        if others.size and (others == others[0]).all():
            raise Refusal("its masked positions hold a token other than padding, as ColBERT's do, and so will be read")


def _on_host(*tensors: Tensor | None) -> list[Any]:
    """Return an array for each tensor. All those on a GPU come in one transfer."""
    arrays: list[Any] = []
    remote: dict[int, Tensor] = {}
    for place, tensor in enumerate(tensors):
        if tensor is not None and tensor.is_floating_point():
            tensor = tensor != 0  # NumPy has no bf16, and ids would not survive being joined with it
        if tensor is not None and not tensor.is_cpu:
            remote[place] = tensor
        arrays.append(tensor.numpy() if tensor is not None and tensor.is_cpu else None)
    if remote:
        device = next(iter(remote.values())).device
        joined = torch.cat([tensor.flatten().to(device) for tensor in remote.values()]).cpu().numpy()
        for place, tensor in remote.items():
            arrays[place] = joined[: tensor.numel()].reshape(tensor.shape)
            joined = joined[tensor.numel() :]
    return arrays


def _through_last(marks: Flags) -> Flags:
    """Return True from the start of each row to its last True."""
    return marks[:, ::-1].cumsum(1)[:, ::-1] > 0
