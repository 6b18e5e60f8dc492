"""The KV cache. It is only state: the layers reach it through the functions that stand in for their attention."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from fusedformer.ops.attn.cached import decode_attention
from fusedformer.ops.attn.packed import varlen_attention
from fusedformer.ops.torch_path.decoding import Decoder, DecodingStep
from fusedformer.transformer.batch import Batch
from fusedformer.transformer.context import Attend


class KVCache(NamedTuple):
    """For S sentences of K beams. Beams share the source's keys and values, and never copy their own.

    Like all of generation's state it is indexed by sentence first. In memory the slot comes first, so a step writes
    one dense piece, and pages that no token has reached are never touched.
    """

    past: Tensor  # [S, K, slots, layers, 2, Hkv, D]: keys and values of the decoder's own tokens
    source: Tensor  # [S, 1, source slots, layers, 2, Hkv, D]
    source_lengths: Tensor  # [S]

    @staticmethod
    def empty(rows: tuple[int, int], slots: int, layers: int, head: tuple[int, int], like: Tensor) -> Tensor:
        return like.new_empty(layers, 2, slots, *rows, *head).permute(3, 4, 2, 0, 1, 5, 6)

    def for_prompts(self, prompts: Batch, sources: Batch | None) -> list[Attend]:
        """For each layer: attend as usual, and store the keys and values, in each sentence's first beam."""
        prompt_places, source_places = _places(prompts), None if sources is None else _places(sources)
        return [
            Attend(
                partial(_store_and_attend_prompts, *past, prompts, prompt_places),
                partial(_store_and_attend_source, *source, self.source_lengths, source_places),
            )
            for past, source in zip(_by_layer(self.past[:, :1]), _by_layer(self.source), strict=True)
        ]

    def for_steps(self, lengths: Tensor, ancestors: Tensor | None) -> list[Attend]:
        """For each layer: attend from one new token of each beam, whose `lengths` count it."""
        return [
            Attend(
                partial(_append_and_attend, *past, lengths, ancestors),
                partial(_attend_source, *source, self.source_lengths, self.past.shape[1]),
            )
            for past, source in zip(_by_layer(self.past), _by_layer(self.source), strict=True)
        ]

    def cpu_step(self, decoder: Decoder, lengths: Tensor, ancestors: Tensor | None) -> DecodingStep:
        """As `for_steps`, but with the layers too."""
        return DecodingStep(
            decoder, _by_layer(self.past), lengths, ancestors, _by_layer(self.source), self.source_lengths
        )


def _by_layer(cache: Tensor) -> list[tuple[Tensor, ...]]:
    """Each layer's keys and values, [S * K, Hkv, slots, D]."""
    return [layer.unbind() for layer in cache.flatten(0, 1).permute(2, 3, 0, 4, 1, 5).unbind()]


def _places(batch: Batch) -> tuple[Tensor, Tensor]:
    """Each token's sentence and slot. Generation's batches have unused rows only past those that were given."""
    return batch.owners()[: batch.given_rows], batch.positions()[: batch.given_rows]


def _store(keys: Tensor, values: Tensor, places: tuple[Tensor, Tensor], k: Tensor, v: Tensor) -> None:
    for cache, new in ((keys, k), (values, v)):
        cache.transpose(1, 2).index_put_(places, new[: len(places[0])])


def _store_and_attend_prompts(
    keys: Tensor, values: Tensor, prompts: Batch, places: tuple[Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    _store(keys, values, places, k, v)
    offsets, longest = prompts.offsets, prompts.max_length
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
    q, k, v = q.unsqueeze(2), k.unsqueeze(2), v.unsqueeze(2)
    return decode_attention(q, keys, values, lengths, new_k=k, new_v=v, ancestors=ancestors).squeeze(2)


def _attend_source(keys: Tensor, values: Tensor, lengths: Tensor, beams: int, q: Tensor, _k: None, _v: None) -> Tensor:
    """A sentence's beams are the queries of one call, so its keys are read once."""
    queries = q.unflatten(0, (len(lengths), beams)).transpose(1, 2)
    return decode_attention(queries, keys, values, lengths, causal=False).transpose(1, 2).flatten(0, 1)
