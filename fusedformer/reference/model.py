"""The models on padded batches, with the `state_dict` keys and the `forward` of the fused ones."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.reference.arguments import Config
from fusedformer.reference.layers import Stack, sinusoids


class _Model(nn.Module):
    def __init__(self, config: Config, has_encoder: bool = True) -> None:
        super().__init__()
        self.config = config
        self.embedding = self._embedding(config.vocab_size)
        if has_encoder:
            self.source_embedding: nn.Module | None = None
            if config.source_vocab_size is not None:
                self.source_embedding = self._embedding(config.source_vocab_size)
            if config.source_features is not None:
                self.source_embedding = nn.Linear(config.source_features, config.d_model)
            self.encoder = Stack(config, config.num_encoder_layers)

    def _embedding(self, size: int) -> nn.Embedding:
        embedding = nn.Embedding(size, self.config.d_model)
        nn.init.normal_(embedding.weight, std=self.config.d_model**-0.5)
        return embedding

    def _embed(self, ids: Tensor, embedding: nn.Module | None = None) -> tuple[Tensor, Tensor]:
        return (embedding or self.embedding)(ids) * self.config.d_model**0.5, ids != self.config.pad_id

    def _encode(self, source: Tensor, lengths: Tensor | None) -> tuple[list[Tensor], Tensor]:
        if isinstance(self.source_embedding, nn.Linear):
            steps = torch.arange(source.shape[1], device=source.device).expand(source.shape[:2])
            real = steps >= 0 if lengths is None else steps < lengths[:, None]
            x = self.source_embedding(source.masked_fill(~real[..., None], 0))
        else:
            x, real = self._embed(source, self.source_embedding)
        return self.encoder(x, real), real

    def _output(self, hidden: Tensor, real: Tensor, labels: Tensor | None, smoothing: float, reduction: str) -> Tensor:
        logits = hidden @ self.embedding.weight.T
        if labels is None:
            return logits
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        pad_id = self.config.pad_id
        labels = labels.masked_fill((labels == -100) | ~real, pad_id)
        losses = F.cross_entropy(
            logits.mT, labels.long(), ignore_index=pad_id, reduction="none", label_smoothing=smoothing
        )
        mean = losses.sum() / (labels != pad_id).sum().clamp(min=1)
        return {"none": losses, "sum": losses.sum(), "mean": mean}[reduction]


class Transformer(_Model):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.decoder = Stack(config, config.num_decoder_layers, attends_source=True)

    def forward(
        self,
        source: Tensor,
        decoder_input: Tensor,
        labels: Tensor | None = None,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        *,
        source_lengths: Tensor | None = None,
    ) -> Tensor:
        x, real = self._embed(decoder_input)
        hidden = self.decoder(x, real, True, *self._encode(source, source_lengths))[-1]
        return self._output(hidden, real, labels, label_smoothing, reduction)


class EncoderOnlyTransformer(_Model):
    def forward(
        self,
        source: Tensor,
        labels: Tensor | None = None,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        *,
        source_lengths: Tensor | None = None,
    ) -> Tensor:
        encoded, real = self._encode(source, source_lengths)
        return self._output(encoded[-1], real, labels, label_smoothing, reduction)


class DecoderOnlyTransformer(_Model):
    def __init__(self, config: Config) -> None:
        super().__init__(config, has_encoder=False)
        self.decoder = Stack(config, config.num_decoder_layers)

    def forward(
        self, ids: Tensor, labels: Tensor | None = None, label_smoothing: float = 0.0, reduction: str = "mean"
    ) -> Tensor:
        x, real = self._embed(ids)
        return self._output(self.decoder(x, real, True)[-1], real, labels, label_smoothing, reduction)


class NonAutoregressiveTransformer(_Model):
    """Its labels are padded on the right."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.decoder = Stack(config, config.num_decoder_layers, attends_source=True)
        if config.output_length == "predicted":
            self.length_predictor = nn.Linear(config.d_model, config.max_output_length + 1)

    def forward(
        self,
        source: Tensor,
        labels: Tensor | None = None,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        *,
        source_lengths: Tensor | None = None,
        output_lengths: Tensor | None = None,
    ) -> Tensor:
        config = self.config
        encoded, real = self._encode(source, source_lengths)
        counts = real.sum(1)
        length_logits = None
        labels = None if labels is None else labels.masked_fill(labels == -100, config.pad_id)
        lengths = torch.full_like(counts, config.max_output_length)
        if config.output_length == "predicted":
            mean = encoded[-1].sum(1) / counts.clamp(min=1)[:, None]
            length_logits = self.length_predictor(mean + sinusoids(counts, config.d_model).to(mean.dtype))
            lengths = length_logits.argmax(1) if labels is None else (labels != config.pad_id).sum(1)
        if labels is None:
            hidden = self._decode(encoded, real, lengths if output_lengths is None else output_lengths)
            return hidden @ self.embedding.weight.T

        counted = (counts > 0) | (labels != config.pad_id).any(1)
        hidden = self._decode(encoded, real, lengths)
        labels = F.pad(labels, (0, hidden.shape[1] - labels.shape[1]), value=config.pad_id)
        if length_logits is None:
            labels = labels.masked_fill((labels == config.pad_id) & counted[:, None], config.eos_id)
        total = self._output(hidden, labels != config.pad_id, labels, label_smoothing, "sum")
        if length_logits is not None:
            total = total + F.cross_entropy(length_logits[counted].to(total.dtype), lengths[counted], reduction="sum")
        return total if reduction == "sum" else total / max((labels != config.pad_id).sum(), 1)

    def _decode(self, encoded: list[Tensor], source_real: Tensor, lengths: Tensor) -> Tensor:
        real = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
        stretched = encoded[-1].new_zeros(*real.shape, self.config.d_model)
        for index, length in enumerate(lengths.tolist()):
            states = encoded[-1][index, source_real[index]]
            for position in range(length if len(states) else 0):
                stretched[index, position] = states[int((position + 0.5) * len(states) / length)]
        return self.decoder(stretched, real, False, encoded, source_real)[-1]
