"""All that changes from one decoding step to the next. It changes in place, so a step can be a CUDA graph."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.ops.search import Beams, Search
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.generation.cache import KVCache

DRAWS_AT_ONCE = 64


class Sizes(NamedTuple):
    sentences: int
    beams: int
    slots: int  # for the prompt and the new tokens
    source_slots: int


class Sampling(NamedTuple):
    draws: Tensor  # fp32 [S, DRAWS_AT_ONCE]


class State(NamedTuple):
    """Every tensor is indexed by sentence first. What a kind of search does not use has no elements."""

    cache: KVCache
    search: Search
    beams: Beams
    sampling: Sampling

    @classmethod
    def empty(cls, sizes: Sizes, config: TransformerConfig, layers: int, like: Tensor, samples: bool) -> "State":
        """`like` gives the device, and the dtype of keys and values."""
        sentences, beams, slots, source_slots = sizes
        head, paths = (config.kv_heads, config.head_size), (beams, slots if beams > 1 else 0)

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return like.new_zeros(sentences, *shape, dtype=dtype)

        past = KVCache.empty((sentences, beams), slots, layers, head, like)
        source = KVCache.empty((sentences, 1), source_slots, layers, head, like)
        return cls(
            KVCache(past, source, source_lengths=zeros()),
            Search(
                tokens=zeros(beams), positions=zeros(beams), lengths=zeros(beams), steps=zeros(), limits=zeros(),
                checksum=zeros(dtype=torch.float32), output=zeros(slots),
            ),
            Beams(
                scores=zeros(beams, dtype=torch.float32), prefixes=zeros(*paths), ancestors=zeros(*paths),
                best=zeros(dtype=torch.float32), finished=zeros(),
            ),
            Sampling(zeros(DRAWS_AT_ONCE if samples else 0, dtype=torch.float32)),
        )  # fmt: skip

    @property
    def sizes(self) -> Sizes:
        return Sizes(*self.cache.past.shape[:3], self.cache.source.shape[2])

    def tensors(self) -> list[Tensor]:
        return [tensor for part in self for tensor in part]

    def first(self, count: int) -> "State":
        """A view of the first `count` sentences."""
        return self._map(lambda tensor: tensor[:count])

    def _map(self, function: Callable[[Tensor], Tensor]) -> "State":
        parts: Any = self
        return State(*(part._make(map(function, part)) for part in parts))

    def clear(self, pad_id: int) -> None:
        """As if every sentence had ended with no tokens, and its first beam stood for all."""
        search, beams = self.search, self.beams
        for tensor in (self.cache.source_lengths, search.positions, search.lengths, search.steps, search.checksum):
            tensor.zero_()
        search.output.fill_(pad_id)
        if self.sizes.beams > 1:
            beams.scores.fill_(-math.inf)[:, 0].zero_()
            beams.prefixes.fill_(pad_id)
            beams.ancestors.copy_(self._first_rows())
            beams.best.fill_(-math.inf)
            beams.finished.zero_()

    def copy_from(self, smaller: "State") -> None:
        for own, other in zip(self.tensors(), smaller.tensors(), strict=True):
            own[tuple(map(slice, other.shape))].copy_(other)

    def move(self, origins: Tensor, places: Tensor, used_slots: int) -> None:
        """Overwrite the sentences at `places`. The checksums stay, since only their total counts."""
        for cache in (self.cache.past[:, :, :used_slots], self.cache.source):
            in_memory_order = cache.permute(3, 4, 2, 0, 1, 5, 6).flatten(4)
            in_memory_order[:, :, :, places] = in_memory_order[:, :, :, origins]
        for tensor in self.tensors():
            if tensor.dim() <= 3 and tensor.numel() and tensor is not self.search.checksum:
                tensor.index_copy_(0, places, tensor.index_select(0, origins))
        if self.sizes.beams > 1:
            self.beams.ancestors.index_add_(
                0,
                places,
                ((places - origins) * self.sizes.beams).view(-1, 1, 1).expand(-1, *self.beams.ancestors.shape[1:]),
            )

    def _first_rows(self) -> Tensor:
        sentences, beams, _, _ = self.sizes
        return torch.arange(0, sentences * beams, beams, device=self.search.steps.device).view(-1, 1, 1)
