"""Dropping a batch's padding: where its real tokens lie, and moving them between [B, L, ...] and packed [T, ...]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.ops.support.backends import can_read_values
from fusedformer.ops.support.library import round_size


def offsets_of(lengths: Tensor) -> Tensor:
    """Return `cu_seqlens`: int32, from 0."""
    return F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def longest(lengths: Tensor) -> int:
    return int(lengths.max()) if len(lengths) else 0


class Tokens:
    """The tokens that a boolean [B, L] mask shows. With the mask on the host, nothing here waits for the device.

    While `torch.compile` or a CUDA graph records, shapes cannot follow the mask. Then the padding stays, as unused rows
    after the last sequence, and `count` includes it.

    Args:
        device: of the activations; by default the mask's.
        significant_bits: round the number of rows up to so many bits. Matmul libraries plan anew for each shape, so 6
            bits, or at most 3% more rows, make a few shapes recur. Filler rows copy a real token, belong to no
            sequence, and get no gradient.
    """

    def __init__(self, mask: Tensor, device: torch.device | None = None, significant_bits: int | None = None) -> None:
        device = device or mask.device
        lengths = mask.sum(1)
        if can_read_values(mask):
            places = mask.flatten().nonzero()[:, 0]
            self.max_seqlen = longest(lengths)
        else:
            places = mask.flatten().byte().argsort(descending=True, stable=True)
            self.max_seqlen = mask.shape[1]
        self.shape = mask.shape
        self.count = places.shape[0]
        if significant_bits is not None and self.count:
            filler = places[:1].expand(round_size(self.count, significant_bits) - self.count)
            places = torch.cat([places, filler])
        self.mask = mask.to(device, non_blocking=True)
        self.cu_seqlens = offsets_of(lengths).to(device, non_blocking=True)
        self.places = places.to(device, non_blocking=True)  # [T]: where in the flattened batch each row comes from

    def pack(self, padded: Tensor) -> Tensor:
        """Return [B, L, ...] as [T, ...]. A batch of one stands for all, as a table of positions does."""
        places = self.places if padded.shape[0] == self.shape[0] else self.places % self.shape[1]
        return padded.flatten(0, 1).index_select(0, places)

    def unpack(self, rows: Tensor) -> Tensor:
        """Return [T, ...] as [B, L, ...], with zeros for padding."""
        padded = rows.new_zeros(self.shape[0] * self.shape[1], *rows.shape[1:])
        return padded.index_copy(0, self.places[: self.count], rows[: self.count]).unflatten(0, self.shape)
