"""A decoder that emits all its tokens in one pass (Gu et al., 2018)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.ops.loss import cross_entropy
from fusedformer.ops.packing import longest, offsets_of
from fusedformer.ops.support.checks import INDEX_DTYPES, check_choice, check_tensor, check_values
from fusedformer.transformer.batch import Batch
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.context import Context, Outputs, Seeds, draw_seeds_for, inferring
from fusedformer.transformer.embedding import Embedder
from fusedformer.transformer.generation import MOST_TOKENS, check_finite
from fusedformer.transformer.head import logits_of, reduced, token_loss
from fusedformer.transformer.inputs import IGNORED_LABEL, Input, check_length, check_same_size, read_ids, read_source
from fusedformer.transformer.model import Stack, WithEncoder
from fusedformer.transformer.packing import Packed
from fusedformer.transformer.positions import sinusoids
from fusedformer.transformer.sharding import like_forward

_NAME = "NonAutoregressiveTransformer"


class NonAutoregressiveTransformer(WithEncoder):
    """The decoder reads the encoder's output, stretched evenly to the output's length, and sees all positions.

    `config.output_length` settles that length: "predicted" by a classifier that is trained along with the tokens,
    or "fixed" at `config.max_output_length` and cut after the first end token.
    """

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        check_length(self, "max_output_length", config.max_output_length)
        self.decoder = Stack(config, config.num_decoder_layers, attends_source=True)
        predicts = config.output_length == "predicted"
        self.length_predictor = nn.Linear(config.d_model, config.max_output_length + 1) if predicts else None

    def forward(
        self,
        source: Input,
        labels: Input | None = None,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        *,
        source_lengths: Tensor | None = None,
        output_lengths: Tensor | None = None,
    ) -> Tensor:
        """The loss or, without `labels`, [B, L, vocab] logits at `output_lengths`: by default, the model's own.

        The loss is the tokens' cross-entropy plus the lengths', summed, or divided by the number of tokens.
        """
        sources = read_source(self, source, source_lengths)
        embed = Embedder(self)
        seeds = draw_seeds_for(self)
        encoded = self.encoder(embed.source(sources, seeds.source), Context(sources), seeds=seeds.encoder)
        if labels is None:
            lengths = self._own_lengths(sources, encoded) if output_lengths is None else output_lengths
            targets = self._blanks(lengths, sources)
            return logits_of(targets.unpack(self._decode(targets, sources, encoded, seeds.decoder)), embed.weight)

        check_choice(_NAME, "reduction", reduction, ("mean", "sum"))
        if output_lengths is not None:
            raise ValueError(f"{_NAME}: give labels or output_lengths, not both")
        targets = self._read_targets(labels, sources)
        pad_id = self.config.pad_id
        tokens = targets.blank_unused(targets.values, pad_id)
        hidden = self._decode(targets, sources, encoded, seeds.decoder)
        total = token_loss(hidden, embed.weight, tokens, pad_id, label_smoothing, "sum")
        if self.length_predictor is not None:
            lengths = torch.where(_is_filler(targets, sources), IGNORED_LABEL, targets.lengths())
            logits = self._length_logits(sources, encoded)
            total = total + cross_entropy(logits, lengths, reduction="sum", out_dtype=total.dtype)
        return reduced(total, tokens, pad_id, reduction)

    @like_forward
    def generate(self, source: Input, *, source_lengths: Tensor | None = None, length_factor: float = 1.0) -> Tensor:
        """[B, L] tokens, with `pad_id` after each output. `length_factor` stretches or shortens predicted lengths."""
        config = self.config
        most = MOST_TOKENS / self.config.max_output_length
        if not 0 < length_factor <= max(most, 1):
            raise ValueError(f"{_NAME}: length_factor must be positive and at most {most:g}, not {length_factor}")
        if length_factor != 1 and self.length_predictor is None:
            raise ValueError(f"{_NAME}: length_factor needs output_length='predicted'")
        with inferring(self):
            sources = read_source(self, source, source_lengths)
            embed = Embedder(self, dropout=False)
            encoded = self.encoder(embed.source(sources), Context(sources, dropout=False))
            check_finite(encoded[-1])
            lengths = self._own_lengths(sources, encoded).float() * length_factor + 0.5
            targets = self._blanks(lengths.long(), sources)
            logits = logits_of(self._decode(targets, sources, encoded, None, dropout=False), embed.weight)
            check_finite(logits)
            logits[:, config.pad_id] = -math.inf
            tokens = targets.unpack(logits.argmax(1), config.pad_id)
        if self.length_predictor is not None:
            return tokens
        ends = (tokens == config.eos_id).long()
        after_end = ends.cumsum(1) > ends
        return tokens.masked_fill(after_end, config.pad_id)[:, : longest((~after_end).sum(1))]

    def _read_targets(self, labels: Input, sources: Batch) -> Batch:
        """The labels; at a fixed length, with end tokens up to that length."""
        pad_id = self.config.pad_id
        most = self.config.max_output_length
        if isinstance(labels, Packed):
            labels = labels._replace(values=labels.values.masked_fill(labels.values == IGNORED_LABEL, pad_id))
        elif isinstance(labels, Tensor):
            labels = labels.masked_fill(labels == IGNORED_LABEL, pad_id)
        targets = read_ids(self, "labels", labels)
        check_same_size(self, "labels", targets, sources)
        check_values(_NAME, targets.lengths() <= most, "a sequence in labels is longer than max_output_length")
        if self.length_predictor is not None:
            return targets
        tokens = Packed(targets.values, targets.offsets, most).unpack(fill=self.config.eos_id)
        tokens = tokens.masked_fill(_is_filler(targets, sources)[:, None], pad_id)
        return Batch(Packed(tokens.flatten(), offsets_of(torch.full_like(targets.lengths(), most)), most))

    def _blanks(self, lengths: Tensor, sources: Batch) -> Batch:
        """A batch for outputs of these lengths."""
        device = sources.offsets.device
        check_tensor(_NAME, "output_lengths", lengths, dtypes=INDEX_DTYPES, shape=(sources.size,), device=device)
        check_values(_NAME, lengths >= 0, "output_lengths must not be negative")
        check_length(self, "the output", longest(lengths))
        return Batch(Packed(lengths.new_zeros(int(lengths.sum())), offsets_of(lengths), longest(lengths)))

    def _own_lengths(self, sources: Batch, encoded: Outputs) -> Tensor:
        if self.length_predictor is None:
            return torch.full_like(sources.lengths(), self.config.max_output_length)
        return self._length_logits(sources, encoded).argmax(1)

    def _length_logits(self, sources: Batch, encoded: Outputs) -> Tensor:
        """From the mean of the encoder's output, and the source's length, which a mean forgets."""
        assert self.length_predictor is not None
        lengths = sources.lengths()
        mean = sources.unpack(encoded[-1]).sum(1) / lengths.clamp(min=1)[:, None]
        return self.length_predictor(mean + sinusoids(lengths, self.config.d_model, mean.dtype))

    def _decode(
        self, targets: Batch, sources: Batch, encoded: Outputs, seeds: list[Seeds] | None, dropout: bool = True
    ) -> Tensor:
        # One more entry serves the unused rows, and one more row of zeros the empty sources.
        owners = targets.owners()
        source_length, target_length = (F.pad(side.lengths(), (0, 1))[owners].long() for side in (sources, targets))
        nearest = (2 * targets.positions() + 1) * source_length // (2 * target_length).clamp(min=1)
        copied = torch.where(source_length > 0, sources.offsets[owners] + nearest, encoded[-1].shape[0])
        stretched = F.embedding(copied, F.pad(encoded[-1], (0, 0, 0, 1)))
        x = Embedder(self, dropout).vectors(stretched, self.decoder, targets)
        return self.decoder(x, Context(targets, sources, dropout), encoded, seeds=seeds)[-1]


def _is_filler(targets: Batch, sources: Batch) -> Tensor:
    """Pairs with nothing on either side, such as those that fill a batch to its capacity, cost no loss."""
    return (targets.lengths() == 0) & (sources.lengths() == 0)
