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
from fusedformer.transformer.scopes import AttentionCall, EncodePositions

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
        capacity = longest(lengths)
        shape = len(decoder.layers), 2, sentences, beams, config.kv_heads, capacity, config.head_size
        # Like all state it is indexed by sentence first, though each layer's keys lie together in memory.
        self._past = like.new_empty(shape).movedim(2, 0)
        self._source: Tensor | None = None
        self._codes: Tensor | None = None
        self._source_lengths = torch.zeros_like(lengths)
        self.tokens = lengths.new_full((sentences, beams), config.bos_id)
        self._positions = lengths.new_zeros(sentences, beams)
        self._ancestors = lengths.new_zeros(sentences, beams, capacity if beams > 1 else 0)
        self._make_views()

    def add_source(self, source: Rows, memories: Sequence[Tensor]) -> None:
        """Project the encoder's output, once for all steps and beams. `source` was given with no unused rows."""
        sentences, depth, _, _, kv_heads, _, head_size = self._past.shape
        layers = self._past.new_zeros(depth, 2, sentences, kv_heads, source.max_length, head_size)
        places = source.owners[: source.given], source.positions[: source.given]
        for slots, layer, memory in zip(layers.permute(0, 2, 4, 1, 3, 5), self.decoder.layers, memories, strict=True):
            assert isinstance(layer, Layer)
            kv = layer.cross_attention.keys_and_values(memory, self.weights)
            slots[places] = kv[: source.given].unflatten(1, (2, kv_heads))
        self._source, self._source_lengths = layers.movedim(2, 0), source.lengths
        self._make_views()

    def add_prompt(self, prompt: Rows, calls: Sequence[AttentionCall]) -> None:
        """Store the prompts' keys and values in the first beam, and go on from each one's last token."""
        places = prompt.owners[: prompt.given] * self.beams, prompt.positions[: prompt.given]
        for slots, call in zip(self._slots, calls, strict=True):
            slots[places] = torch.stack([call.k, call.v], 1)[: prompt.given]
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
        self._paths = self._ancestors.flatten(0, 1) if self.beams > 1 else None
        layers = self._past.movedim(0, 2).flatten(2, 3).unbind()
        self._slots = [layer.permute(1, 3, 0, 2, 4) for layer in layers]  # [row, position, k or v, head, D]
        self._past_heads = [layer.unbind() for layer in layers]
        if self._source is not None:
            self._source_heads = [layer.unbind(1) for layer in self._source.unbind(1)]

    def step(self, embedded: Tensor, active: Tensor) -> Tensor:
        """The decoder's output for the embeddings of `tokens`. Sentences that are not `active` attend to nothing."""
        self._visible = ((self._positions + 1) * active[:, None]).flatten()
        self._visible_source = self._source_lengths * active
        if self._paths is not None:
            self._paths.scatter_(1, self.positions[:, None], self._rows[:, None])
        return self.decoder(embedded, self, None, self.weights)[-1]

    def advance(self, tokens: Tensor, parents: Tensor | None, active: Tensor) -> None:
        """Beam b goes on from beam `parents[:, b]`, with `tokens[:, b]`."""
        self.tokens.copy_(tokens)
        self._positions += active[:, None]
        if parents is not None:
            self._ancestors.copy_(self._ancestors.take_along_dim(parents[:, :, None], 1))

    def position_codes(self, encode: EncodePositions, dtype: torch.dtype) -> Tensor:
        if self._codes is None:  # the first step is never a graph's
            self._codes = encode(torch.arange(self._past.shape[5], device=self.positions.device), dtype)
        return self._codes.index_select(0, self.positions)

    def attend_self(self, layer: int, heads: Inputs, dropout_p: float) -> Tensor:
        q, kv_heads = heads.q, self._options.kv_heads
        if heads.k is None or heads.v is None:
            q, stacked = q.split_with_sizes([q.shape[1] - 2 * kv_heads, 2 * kv_heads], 1)
            kv = stacked.view(-1, 2, kv_heads, q.shape[2])
        else:
            kv = torch.stack([heads.k, heads.v], 1)
        self._slots[layer].index_put_((self._rows, self.positions), kv)
        k, v = self._past_heads[layer]
        return attend_cache(q.unsqueeze(2), k, v, self._visible, self._paths, self._options)

    def attend_source(self, layer: int, heads: Inputs, dropout_p: float) -> Tensor:
        """A sentence's beams are the queries of one call, so its keys are read once."""
        q = heads.q.view(-1, self.beams, *heads.q.shape[1:]).transpose(1, 2)
        k, v = self._source_heads[layer]
        out = attend_cache(q, k, v, self._visible_source, None, self._options)
        return out.transpose(1, 2).flatten(0, 1)
