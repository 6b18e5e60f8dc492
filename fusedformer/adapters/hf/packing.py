"""Where the real tokens of a padded batch lie, and how to move them between [B, L, ...] and packed [T, ...]."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.ops.support.library import round_size

PACKING = "fusedformer_packing"
"""The keyword under which a stack's own `forward` carries a `Packing` to its layers."""


class Tokens:
    """The tokens that a [B, L] mask shows. The mask lies on the host, so nothing here waits for the device."""

    def __init__(self, mask: Tensor, device: torch.device) -> None:
        lengths, places = mask.sum(1), mask.flatten().nonzero()[:, 0]
        self.shape, self.count, self.max_seqlen = mask.shape, len(places), int(lengths.max())
        self.mask = mask.to(device, non_blocking=True)
        self.cu_seqlens = F.pad(lengths.cumsum(0), (1, 0)).int().to(device, non_blocking=True)
        # Matmul libraries plan anew for each shape, so up to 3% of filler rows make the same few shapes recur.
        # They copy a real token, belong to no sequence and get no gradient.
        filler = places[:1].expand(round_size(self.count, significant_bits=6) - self.count)
        self._places = torch.cat([places, filler]).to(device, non_blocking=True)

    def pack(self, x: Tensor) -> Tensor:
        """[B or 1, L, d] to [T, d]. What is packed already stays as it is."""
        if x.dim() == 2:
            return x
        places = self._places if x.shape[0] == self.shape[0] else self._places % self.shape[1]
        return x.flatten(0, 1).index_select(0, places)

    def unpack(self, x: Tensor) -> Tensor:
        """[T, ...] to [B, L, ...], with zeros for padding."""
        padded = x.new_zeros(self.shape[0] * self.shape[1], *x.shape[1:])
        return padded.index_copy(0, self._places[: self.count], x[: self.count]).unflatten(0, self.shape)


class Packing:
    """What the layers of an unpadded stack get in place of masks."""

    def __init__(self, tokens: Tokens, memory: Tokens | None, last_layer: nn.Module | None) -> None:
        self.tokens, self.memory = tokens, memory
        self._last_layer = last_layer  # None if someone looks at what passes between the layers

    def stays_packed_after(self, layer: nn.Module) -> bool:
        return self._last_layer is not None and layer is not self._last_layer
