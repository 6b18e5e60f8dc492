"""Dropping a batch's padding: where its real tokens lie, and moving them between [B, L, ...] and packed [T, ...]."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fusedformer.ops.support.backends import can_read_values
from fusedformer.ops.support.library import round_size


def offsets_of(lengths: Tensor) -> Tensor:
    """Return `cu_seqlens`: int32, from 0."""
    return F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def longest(lengths: Tensor) -> int:
    return int(lengths.max()) if len(lengths) else 0


class Tokens:
    """The tokens that a boolean [B, L] mask shows.

    While `torch.compile` or a CUDA graph records, shapes cannot follow the mask. Then the padding stays, as unused rows
    after the last sequence, and `count` includes it.
    """

    def __init__(self, mask: Tensor) -> None:
        lengths = mask.sum(1)
        if can_read_values(mask):
            places = mask.flatten().nonzero()[:, 0]
            self.max_seqlen = longest(lengths)
        else:
            places = mask.flatten().byte().argsort(descending=True, stable=True)
            self.max_seqlen = mask.shape[1]
        self.shape = mask.shape
        self.count = places.shape[0]
        self.mask = mask
        self.cu_seqlens = offsets_of(lengths)
        self.places = places  # [T]: where in the flattened batch each row comes from

    def pack(self, padded: Tensor) -> Tensor:
        """Return [B, L, ...] as [T, ...]. A batch of one stands for all, as a table of positions does."""
        places = self.places if padded.shape[0] == self.shape[0] else self.places % self.shape[1]
        return padded.flatten(0, 1).index_select(0, places)

    def unpack(self, rows: Tensor) -> Tensor:
        """Return [T, ...] as [B, L, ...], with zeros for padding."""
        padded = rows.new_zeros(self.shape[0] * self.shape[1], *rows.shape[1:])
        return padded.index_copy_(0, self.places[: self.count], rows[: self.count]).unflatten(0, self.shape)


class HostTokens(Tokens):
    """Those of a mask on the host, for activations on `device`. Nothing here waits for that.

    `significant_bits` rounds the number of rows up to so many bits. Matmul libraries plan anew for each shape, so 6
    bits, or at most 3% more rows, make a few shapes recur. Filler rows copy a real token, belong to no sequence, and
    get no gradient.
    """

    def __init__(self, mask: NDArray[np.bool_], device: torch.device, significant_bits: int = 64) -> None:
        lengths = mask.sum(1)
        places = np.flatnonzero(mask)
        offsets = np.zeros(len(lengths) + 1, np.int32)
        offsets[1:] = lengths.cumsum()
        filler = places[:1].repeat(round_size(len(places), significant_bits) - len(places))
        self.host_mask = mask
        self.shape = torch.Size(mask.shape)
        self.count = len(places)
        self.max_seqlen = int(lengths.max())
        self.cu_seqlens = torch.from_numpy(offsets).to(device, non_blocking=True)
        self.places = torch.from_numpy(np.concatenate([places, filler])).to(device, non_blocking=True)

    @functools.cached_property
    def mask(self) -> Tensor:  # type: ignore[override]
        """On the device."""
        return torch.from_numpy(self.host_mask).to(self.places.device, non_blocking=True)
