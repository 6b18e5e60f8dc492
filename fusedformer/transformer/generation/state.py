"""All that changes from one decoding step to the next. It changes in place, so a step can be a CUDA graph."""

import math
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fusedformer.ops.next_token import Beams, Search
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.generation.cache import KVCache, Sizes

DRAWS_AT_ONCE = 64


class Sampling(NamedTuple):
    draws: Tensor  # fp32 [S, DRAWS_AT_ONCE]


Part = TypeVar("Part", KVCache, Search, Beams, Sampling)


def _first_rows(tensors: Part, count: int) -> Part:
    """Return a named tuple of tensors, each cut to `count` rows."""
    return type(tensors)(*[tensor[:count] for tensor in tensors])


class State(NamedTuple):
    """Every tensor is indexed by sentence first. What a kind of search does not use has no elements."""

    cache: KVCache
    search: Search
    beams: Beams
    sampling: Sampling

    @classmethod
    def empty(cls, sizes: Sizes, config: TransformerConfig, layers: int, like: Tensor, samples: bool) -> "State":
        """`like` gives the device, and the dtype of keys and values."""
        sentences, beams, slots, _ = sizes
        head = (config.kv_heads, config.head_size)
        paths = (beams, slots if beams > 1 else 0)

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return like.new_zeros(sentences, *shape, dtype=dtype)

        return cls(
            KVCache.empty(sizes, layers, head, like),
            Search(
                tokens=zeros(beams),
                positions=zeros(beams),
                lengths=zeros(beams),
                steps=zeros(),
                limits=zeros(),
                checksum=zeros(dtype=torch.float32),
                output=zeros(slots),
            ),
            Beams(
                scores=zeros(beams, dtype=torch.float32),
                prefixes=zeros(*paths),
                ancestors=zeros(*paths),
                best=zeros(dtype=torch.float32),
                finished=zeros(),
            ),
            Sampling(zeros(DRAWS_AT_ONCE if samples else 0, dtype=torch.float32)),
        )

    @property
    def sizes(self) -> Sizes:
        return self.cache.sizes

    def tensors(self) -> list[Tensor]:
        return [tensor for part in self for tensor in part]

    def first(self, count: int) -> "State":
        """Return a view of the first `count` sentences."""
        if count == self.sizes.sentences:
            return self
        return State(
            _first_rows(self.cache, count),
            _first_rows(self.search, count),
            _first_rows(self.beams, count),
            _first_rows(self.sampling, count),
        )

    def clear(self, pad_id: int) -> None:
        """As if every sentence had ended with no tokens, and its first beam stood for all."""
        search = self.search
        beams = self.beams
        for tensor in (self.cache.source_lengths, search.positions, search.lengths, search.steps, search.checksum):
            tensor.zero_()
        search.output.fill_(pad_id)
        if self.sizes.beams > 1:
            beams.scores.fill_(-math.inf)[:, 0].zero_()
            beams.prefixes.fill_(pad_id)
            first_rows = torch.arange(self.sizes.sentences, device=search.steps.device) * self.sizes.beams
            beams.ancestors.copy_(first_rows.view(-1, 1, 1))
            beams.best.fill_(-math.inf)
            beams.finished.zero_()

    def copy_from(self, smaller: "State") -> None:
        for own, other in zip(self.tensors(), smaller.tensors(), strict=True):
            own[tuple(map(slice, other.shape))].copy_(other)

    def move(self, origins: Tensor, places: Tensor, used_slots: int) -> None:
        """Overwrite the sentences at `places`. The checksums stay, since only their total counts."""
        self.cache.move(origins, places, used_slots)
        for tensor in (*self.search, *self.beams, *self.sampling):
            if tensor.numel() and tensor is not self.search.checksum:
                tensor.index_copy_(0, places, tensor.index_select(0, origins))
        if self.sizes.beams > 1:
            self.beams.ancestors[places] += ((places - origins) * self.sizes.beams).view(-1, 1, 1)
