"""The decoder's state during generation. It lives on the device and changes in place, so a step can be a CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusedformer.kernels.attn.call import Inputs, Options
from fusedformer.ops.attn.cached import attend_cache
from fusedformer.transformer.layers import Layer, Stack
from fusedformer.transformer.packing import longest
from fusedformer.transformer.projection import product_weights
from fusedformer.transformer.rows import Rows
from fusedformer.transformer.scopes import AttentionCall

Keep = Callable[[Tensor], Tensor]
"""Reduces a [sentences, ...] tensor to the sentences that go on."""


class Cache:
    """The scope of one new token for each beam of each sentence. Rows are (sentence, beam) pairs.

    Keys and values never move when beams are reordered: `ancestors` says which row holds each position.
    """

    def __init__(self, decoder: Stack, lengths: Tensor, beams: int) -> None:
        """Room for sentences of up to these lengths, each about to read the start token."""
        self.decoder, self.beams, self.weights = decoder, beams, product_weights(decoder)
        config, sentences = decoder.config, len(lengths)
        self._options = Options(config.head_size**-0.5, config.kv_heads)
        like = next(iter(self.weights.values()))[0]
        shape = sentences, beams, len(decoder.layers), longest(lengths), 2 * config.kv_heads, config.head_size
        self._past = like.new_empty(shape)
        self._source: Tensor | None = None
        self._source_lengths = torch.zeros_like(lengths)
        self.tokens = lengths.new_full((sentences, beams), config.bos_id)
        self._positions = lengths.new_zeros(sentences, beams)
        self._ancestors = lengths.new_zeros(sentences, beams, shape[3] if beams > 1 else 0)
        self._make_views()

    def add_source(self, source: Rows, memories: Sequence[Tensor]) -> None:
        """Project the encoder's output, once for all steps and beams."""
        projected = []
        for layer, memory in zip(self.decoder.layers, memories, strict=True):
            assert isinstance(layer, Layer)
            projected.append(source.unpack(layer.cross_attention.keys_and_values(memory, self.weights)))
        self._source, self._source_lengths = torch.stack(projected, 1), source.lengths
        self._make_views()

    def add_prompt(self, prompt: Rows, calls: Sequence[AttentionCall]) -> None:
        """Store the prompts' keys and values in the first beam, and go on from each one's last token."""
        used = prompt.used
        for layer, call in enumerate(calls):
            self._past[prompt.owners[used], 0, layer, prompt.positions[used]] = torch.cat([call.k, call.v], 1)[used]
        self.tokens.copy_(prompt.values[prompt.offsets[1:] - 1, None])
        self._positions.copy_(prompt.lengths[:, None] - 1)

    def shrink(self, keep: Keep) -> None:
        state = self._past, self._source_lengths, self.tokens, self._positions, self._ancestors
        self._past, self._source_lengths, self.tokens, self._positions, self._ancestors = map(keep, state)
        self._source = None if self._source is None else keep(self._source)
        self._make_views()

    def _make_views(self) -> None:
        self.positions = self._positions.flatten()
        self._rows = torch.arange(len(self.positions), device=self.positions.device)
        self._ancestors.remainder_(self.beams).add_(self._rows[:: self.beams, None, None])
        self._slots = self._past.flatten(0, 1).unbind(1)
        self._past_heads = [slots.transpose(1, 2).chunk(2, 1) for slots in self._slots]
        if self._source is not None:
            self._source_heads = [layer.transpose(1, 2).chunk(2, 1) for layer in self._source.unbind(1)]

    def step(self, embedded: Tensor, active: Tensor) -> Tensor:
        """The decoder's output for the embeddings of `tokens`. Sentences that are not `active` attend to nothing."""
        self._visible = ((self._positions + 1) * active[:, None]).flatten()
        self._visible_source = self._source_lengths * active
        if self.beams > 1:
            self._ancestors.flatten(0, 1).scatter_(1, self.positions[:, None], self._rows[:, None])
        return self.decoder(embedded, self, None, self.weights)[-1]

    def advance(self, tokens: Tensor, parents: Tensor | None, active: Tensor) -> None:
        """Beam b goes on from beam `parents[:, b]`, with `tokens[:, b]`."""
        self.tokens.copy_(tokens)
        self._positions += active[:, None]
        if parents is not None:
            self._ancestors.copy_(self._ancestors.take_along_dim(parents[:, :, None], 1))

    def attend_self(self, layer: int, heads: Inputs, dropout_p: float) -> Tensor:
        q, k, v = heads[:3]
        if k is None or v is None:
            q, kv = q.tensor_split([-2 * self._options.kv_heads], 1)
        else:
            kv = torch.cat([k, v], 1)
        self._slots[layer].index_put_((self._rows, self.positions), kv)
        ancestors = self._ancestors.flatten(0, 1) if self.beams > 1 else None
        k, v = self._past_heads[layer]
        return attend_cache(q.unsqueeze(2), k, v, self._visible, ancestors, self._options)

    def attend_source(self, layer: int, heads: Inputs, dropout_p: float) -> Tensor:
        """A sentence's beams are the queries of one call, so its keys are read once."""
        q = heads.q.view(-1, self.beams, *heads.q.shape[1:]).transpose(1, 2)
        k, v = self._source_heads[layer]
        out = attend_cache(q, k, v, self._visible_source, None, self._options, unused_are_finite=True)
        return out.transpose(1, 2).flatten(0, 1)
