"""The KV cache. It is only state: the layers reach it through the functions that stand in for their attention."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.ops.attn.cached import decode_attention
from fusedformer.ops.attn.packed import varlen_attention
from fusedformer.transformer.batch import Batch
from fusedformer.transformer.context import Attend
from fusedformer.transformer.generation.cpu_decoder import CpuDecoder, CpuStep, KeysAndValues


class Sizes(NamedTuple):
    sentences: int
    beams: int
    slots: int  # for the prompt and the new tokens
    source_slots: int


class KVCache(NamedTuple):
    """For S sentences of K beams. Beams share the source's keys and values, and never copy their own.

    Like all of generation's state it is indexed by sentence first. In memory the slot comes first, so a step writes
    one dense piece, and pages that no token has reached are never touched.
    """

    past: Tensor  # [S, K, slots, layers, 2, Hkv, D]: keys and values of the decoder's own tokens
    source: Tensor  # [S, 1, source slots, layers, 2, Hkv, D]
    source_lengths: Tensor  # [S]

    @classmethod
    def empty(cls, sizes: Sizes, layers: int, head: tuple[int, int], like: Tensor) -> "KVCache":
        sentences, beams, slots, source_slots = sizes
        past = like.new_empty(layers, 2, slots, sentences, beams, *head).permute(3, 4, 2, 0, 1, 5, 6)
        source = like.new_empty(layers, 2, source_slots, sentences, 1, *head).permute(3, 4, 2, 0, 1, 5, 6)
        if like.is_cpu and like.element_size() == 2:  # there attention takes twice as long if an unused slot is NaN
            source.zero_()
        return cls(past, source, like.new_zeros(sentences, dtype=torch.int64))

    @property
    def sizes(self) -> Sizes:
        sentences, beams, slots = self.past.shape[:3]
        return Sizes(sentences, beams, slots, self.source.shape[2])

    def move(self, origins: Tensor, places: Tensor, used_slots: int) -> None:
        """Overwrite the sentences at `places`."""
        for cache in (self.past[:, :, :used_slots], self.source):
            if cache.is_cpu:  # where indexing copies one element at a time
                for origin, place in zip(origins.tolist(), places.tolist(), strict=True):
                    cache[place] = cache[origin]
            else:
                cache[places] = cache[origins]
        self.source_lengths[places] = self.source_lengths[origins]

    def for_prompts(self, prompts: Batch, sources: Batch | None) -> list[Attend]:
        """Return, for each layer, functions that attend as usual and store keys and values in the first beams."""
        prompt_places = _places(prompts)
        source_places = prompt_places if sources is None else _places(sources)  # if None, no layer will ask
        return [
            Attend(
                partial(_store_and_attend_prompts, *past, prompts, prompt_places),
                partial(_store_and_attend_source, *source, self.source_lengths, source_places),
            )
            for past, source in zip(_by_layer(self.past[:, :1]), _by_layer(self.source), strict=True)
        ]

    def for_steps(self, lengths: Tensor, ancestors: Tensor | None) -> list[Attend]:
        """Return, for each layer, functions that attend from one new token of each beam. `lengths` count it."""
        return [
            Attend(
                partial(_append_and_attend, *past, lengths, ancestors),
                partial(_attend_source, *source, self.source_lengths, self.past.shape[1]),
            )
            for past, source in zip(_by_layer(self.past), _by_layer(self.source), strict=True)
        ]

    def cpu_step(self, decoder: CpuDecoder, lengths: Tensor, ancestors: Tensor | None) -> CpuStep:
        """As `for_steps`, but with the layers too."""
        return CpuStep(decoder, _by_layer(self.past), lengths, ancestors, _by_layer(self.source), self.source_lengths)

    def first_cpu_step(self, decoder: CpuDecoder, sources: Batch, memories: list[Tensor]) -> CpuStep:
        """Store the sources' keys and values, and return the step that reads the start token, for the first beam."""
        places = _places(sources)
        for index, (keys, values) in enumerate(_by_layer(self.source)):
            _store(keys, values, places, *decoder.project_source(index, memories[index], keys.shape[3]))
        return self._replace(past=self.past[:, :1]).cpu_step(decoder, torch.ones_like(self.source_lengths), None)


def _by_layer(cache: Tensor) -> list[KeysAndValues]:
    """Return each layer's keys and values, [S * K, Hkv, slots, D]."""
    keys, values = cache.flatten(0, 1).permute(3, 2, 0, 4, 1, 5).unbind()
    return list(zip(keys.unbind(), values.unbind(), strict=True))


def _places(batch: Batch) -> tuple[Tensor, Tensor]:
    """Return each token's sentence and slot. Generation's batches have unused rows only past those that were given."""
    return batch.owners()[: batch.given_rows], batch.positions()[: batch.given_rows]


def _store(keys: Tensor, values: Tensor, places: tuple[Tensor, Tensor], k: Tensor, v: Tensor) -> None:
    for cache, new in ((keys, k), (values, v)):
        cache.transpose(1, 2).index_put_(places, new[: len(places[0])])


def _store_and_attend_prompts(
    keys: Tensor, values: Tensor, prompts: Batch, places: tuple[Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    _store(keys, values, places, k, v)
    offsets = prompts.offsets
    longest = prompts.max_length
    if longest == 1:  # a lone token attends to itself
        return v.repeat_interleave(q.shape[1] // v.shape[1], 1)
    return varlen_attention(q, k, v, offsets, offsets, longest, longest, causal=True)


def _store_and_attend_source(
    keys: Tensor, values: Tensor, lengths: Tensor, places: tuple[Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    _store(keys, values, places, k, v)
    return _attend_source(keys, values, lengths, 1, q, None, None)


def _append_and_attend(
    keys: Tensor, values: Tensor, lengths: Tensor, ancestors: Tensor | None, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    q, k, v = (heads.unsqueeze(2) for heads in (q, k, v))
    return decode_attention(q, keys, values, lengths, new_k=k, new_v=v, ancestors=ancestors).squeeze(2)


def _attend_source(keys: Tensor, values: Tensor, lengths: Tensor, beams: int, q: Tensor, _k: None, _v: None) -> Tensor:
    """A sentence's beams are the queries of one call, so its keys are read once."""
    queries = q.unflatten(0, (len(lengths), beams)).transpose(1, 2)
    return decode_attention(queries, keys, values, lengths, causal=False).transpose(1, 2).flatten(0, 1)
