"""The encoder-decoder Transformer, and each half as a model of its own."""

from typing import Any, NamedTuple

from torch import Tensor

from fusedformer.transformer.base import Model, ModelWithEncoder
from fusedformer.transformer.cache import Cache
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.generation import generate
from fusedformer.transformer.rows import Input, Rows, check_same_batch
from fusedformer.transformer.scopes import PackedScope, Recording
from fusedformer.transformer.search_options import SearchOptions


class AttentionWeights(NamedTuple):
    """For each layer, the [B, heads, queries, keys] softmax weights."""

    encoder: list[Tensor]
    decoder: list[Tensor]
    cross: list[Tensor]

    @classmethod
    def of(cls, encoder: Recording, decoder: Recording) -> "AttentionWeights":
        return cls(*([call.weights() for call in calls] for calls in (encoder.self_attention, *decoder)))


class Transformer(ModelWithEncoder):
    """The encoder-decoder model. Padding is dropped before the embedding, so no layer spends work on it."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.decoder = self._stack("num_decoder_layers", attends_source=True)

    def forward(
        self,
        source: Input,
        decoder_input: Input,
        labels: Input | None = None,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        *,
        source_lengths: Tensor | None = None,
    ) -> Tensor:
        """The logits or, given `labels`, the cross-entropy over those that are not `pad_id`.

        Inputs are padded [B, L] ids or `Packed`. Logits are [B, Lt, vocab] with zeros for padding, or [T, vocab].
        """
        source_rows, target_rows = self._read_pair(source, source_lengths, decoder_input)
        hidden = self._decode(target_rows, source_rows, self._encode(source_rows))
        return self._logits_or_loss(hidden, target_rows, labels, label_smoothing, reduction)

    def generate(self, source: Input, *, source_lengths: Tensor | None = None, **options: Any) -> Tensor:
        """[B, L] new tokens: no start token, and `pad_id` after the end token. `options` are `SearchOptions`."""
        search = SearchOptions(**options)

        def make_cache(rows: Rows, limits: Tensor) -> Cache:
            cache = Cache(self.decoder, limits, search.num_beams)
            cache.add_source(rows, self._memories(self._encode(rows)))
            return cache

        with self._inferring(untracked=True):
            rows = self._read_source(source, source_lengths)
            limits = search.limits(rows.lengths, self.config)
            return generate(self.embedding, make_cache, rows, limits, search, self.config.pad_id)

    def attention_weights(
        self, source: Input, decoder_input: Input, *, source_lengths: Tensor | None = None
    ) -> AttentionWeights:
        """For plotting. The kernels never form them, so they are computed apart, without dropout."""
        encoder, decoder = Recording([], []), Recording([], [])
        with self._inferring():
            source_rows, target_rows = self._read_pair(source, source_lengths, decoder_input)
            self._decode(target_rows, source_rows, self._encode(source_rows, encoder), decoder)
            return AttentionWeights.of(encoder, decoder)

    def _read_pair(self, source: Input, source_lengths: Tensor | None, decoder_input: Input) -> tuple[Rows, Rows]:
        source_rows = self._read_source(source, source_lengths)
        target_rows = self._read_ids("decoder_input", decoder_input)
        check_same_batch(self._name, "decoder_input", target_rows, source_rows)
        return source_rows, target_rows

    def _decode(self, target: Rows, source: Rows, encoded: list[Tensor], recording: Recording | None = None) -> Tensor:
        scope = PackedScope(self.config, target, source, causal=True, recording=recording)
        return self.decoder(self.embedding(target.values), scope, self._memories(encoded))[-1]


class EncoderOnlyTransformer(ModelWithEncoder):
    """Labels each token from both sides, as a masked language model does. `encode` gives the hidden states."""

    def forward(
        self,
        source: Input,
        labels: Input | None = None,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        *,
        source_lengths: Tensor | None = None,
    ) -> Tensor:
        rows = self._read_source(source, source_lengths)
        return self._logits_or_loss(self._encode(rows)[-1], rows, labels, label_smoothing, reduction)

    def attention_weights(self, source: Input, *, source_lengths: Tensor | None = None) -> AttentionWeights:
        recording = Recording([], [])
        with self._inferring():
            self._encode(self._read_source(source, source_lengths), recording)
            return AttentionWeights.of(recording, Recording([], []))


class DecoderOnlyTransformer(Model):
    """A causal language model. The label at a position is the token that follows it."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.decoder = self._stack("num_decoder_layers")

    def forward(
        self, ids: Input, labels: Input | None = None, label_smoothing: float = 0.0, reduction: str = "mean"
    ) -> Tensor:
        rows = self._read_ids("ids", ids)
        return self._logits_or_loss(self._decode(rows), rows, labels, label_smoothing, reduction)

    def generate(self, prompt: Input, **options: Any) -> Tensor:
        """[B, L] tokens that follow each prompt, as `Transformer.generate` gives them."""
        search = SearchOptions(**options)

        def make_cache(rows: Rows, limits: Tensor) -> Cache:
            cache, recording = (
                Cache(self.decoder, rows.lengths + (limits - 1).clamp(min=0), search.num_beams),
                Recording([], []),
            )
            self._decode(rows, recording)
            cache.add_prompt(rows, recording.self_attention)
            return cache

        with self._inferring(untracked=True):
            rows = self._read_ids("prompt", prompt)
            if (rows.lengths == 0).any():
                raise ValueError(f"{self._name}: a prompt is empty; start it with bos_id")
            limits = search.limits(rows.lengths, self.config, start=rows.lengths - 1)
            return generate(self.embedding, make_cache, rows, limits, search, self.config.pad_id)

    def attention_weights(self, ids: Input) -> AttentionWeights:
        recording = Recording([], [])
        with self._inferring():
            self._decode(self._read_ids("ids", ids), recording)
            return AttentionWeights.of(Recording([], []), recording)

    def _decode(self, rows: Rows, recording: Recording | None = None) -> Tensor:
        scope = PackedScope(self.config, rows, causal=True, recording=recording)
        return self.decoder(self.embedding(rows.values), scope)[-1]
