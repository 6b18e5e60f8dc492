"""A decoder that emits all its tokens in one pass."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.ops.checks import INDEX_DTYPES, check_choice, check_tensor, check_values
from fusedformer.ops.loss import cross_entropy
from fusedformer.transformer.base import ModelWithEncoder
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.generation import check_finite
from fusedformer.transformer.packing import Packed, longest, offsets_of
from fusedformer.transformer.positions import sinusoids
from fusedformer.transformer.rows import Input, Rows, check_same_batch
from fusedformer.transformer.scopes import PackedScope


class NonAutoregressiveTransformer(ModelWithEncoder):
    """The decoder reads the encoder's output, stretched evenly to the output's length, and sees all positions.

    `config.output_length` settles that length: "predicted" by a classifier that is trained along with the tokens,
    or "fixed" at `config.max_output_length` and cut after the first end token.
    """

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self._check_length("max_output_length", config.max_output_length)
        self.decoder = self._stack("num_decoder_layers", attends_source=True)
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
        rows = self._read_source(source, source_lengths)
        encoded = self._encode(rows)
        if labels is None:
            target = self._blanks(self._own_lengths(rows, encoded) if output_lengths is None else output_lengths, rows)
            return self._logits(target.unpack(self._decode(target, rows, encoded)))

        check_choice(self._name, "reduction", reduction, ("mean", "sum"))
        if output_lengths is not None:
            raise ValueError(f"{self._name}: give labels or output_lengths, not both")
        target = self._read_target(labels, rows)
        tokens = target.blank_unused(target.values, self.config.pad_id)
        total = self._loss(self._decode(target, rows, encoded), tokens, label_smoothing, "sum")
        if self.length_predictor is not None:
            lengths = torch.where(_is_filler(target, rows), -1, target.lengths)
            length_logits = self._length_logits(rows, encoded)
            total = total + cross_entropy(
                length_logits, lengths, reduction="sum", ignore_index=-1, out_dtype=total.dtype
            )
        return self._reduced(total, tokens, reduction)

    def generate(self, source: Input, *, source_lengths: Tensor | None = None, length_factor: float = 1.0) -> Tensor:
        """[B, L] tokens, with `pad_id` after each output. `length_factor` stretches or shortens predicted lengths."""
        if not 0 < length_factor < math.inf:
            raise ValueError(f"{self._name}: length_factor must be positive and finite, not {length_factor}")
        if length_factor != 1 and self.length_predictor is None:
            raise ValueError(f"{self._name}: length_factor needs output_length='predicted'")
        config = self.config
        with self._inferring():
            rows = self._read_source(source, source_lengths)
            encoded = self._encode(rows)
            check_finite(encoded[-1])
            target = self._blanks((self._own_lengths(rows, encoded) * length_factor + 0.5).long(), rows)
            logits = self._logits(self._decode(target, rows, encoded))
            check_finite(logits)
            logits[:, config.pad_id] = -math.inf
            tokens = target.unpack(logits.argmax(1), config.pad_id)
        if self.length_predictor is not None:
            return tokens
        ends = (tokens == config.eos_id).long()
        after_end = ends.cumsum(1) > ends
        return tokens.masked_fill(after_end, config.pad_id)[:, : longest((~after_end).sum(1))]

    def _read_target(self, labels: Input, source: Rows) -> Rows:
        """The labels; at a fixed length, with end tokens up to that length."""
        target, most = self._read_ids("labels", labels), self.config.max_output_length
        check_same_batch(self._name, "labels", target, source)
        check_values(self._name, target.lengths <= most, "a sequence in labels is longer than max_output_length")
        if self.length_predictor is not None:
            return target
        tokens = Packed(target.values, target.offsets, most).unpack(fill=self.config.eos_id)
        tokens = tokens.masked_fill(_is_filler(target, source)[:, None], self.config.pad_id)
        return Rows(Packed(tokens.flatten(), offsets_of(torch.full_like(target.lengths, most)), most))

    def _blanks(self, lengths: Tensor, source: Rows) -> Rows:
        """Rows for outputs of these lengths."""
        device = source.offsets.device
        check_tensor(
            self._name, "output_lengths", lengths, dtypes=INDEX_DTYPES, shape=source.lengths.shape, device=device
        )
        check_values(self._name, lengths >= 0, "output_lengths must not be negative")
        self._check_length("the output", longest(lengths))
        return Rows(Packed(lengths.new_zeros(int(lengths.sum())), offsets_of(lengths), longest(lengths)))

    def _own_lengths(self, source: Rows, encoded: list[Tensor]) -> Tensor:
        if self.length_predictor is None:
            return torch.full_like(source.lengths, self.config.max_output_length)
        return self._length_logits(source, encoded).argmax(1)

    def _length_logits(self, source: Rows, encoded: list[Tensor]) -> Tensor:
        """From the mean of the encoder's output, and the source's length, which a mean forgets."""
        assert self.length_predictor is not None
        mean = source.unpack(encoded[-1]).sum(1) / source.lengths.clamp(min=1)[:, None]
        return self.length_predictor(mean + sinusoids(source.lengths, self.config.d_model, mean.dtype))

    def _decode(self, target: Rows, source: Rows, encoded: list[Tensor]) -> Tensor:
        # One more entry serves the unused rows, and one more row of zeros the empty sources.
        source_length, target_length = (F.pad(side.lengths, (0, 1))[target.owners].long() for side in (source, target))
        nearest = (2 * target.positions + 1) * source_length // (2 * target_length).clamp(min=1)
        copied = torch.where(source_length > 0, source.offsets[target.owners] + nearest, encoded[-1].shape[0])
        stretched = F.embedding(copied, F.pad(encoded[-1], (0, 0, 0, 1))).to(self.embedding.weight.dtype)
        return self.decoder(stretched, PackedScope(self.config, target, source), self._memories(encoded))[-1]


def _is_filler(target: Rows, source: Rows) -> Tensor:
    """Pairs with nothing on either side, such as those that fill a batch to its capacity, cost no loss."""
    return (target.lengths == 0) & (source.lengths == 0)
