"""What all the models share: embeddings, the output layer and loss, and the encoder."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from fusedformer.ops.checks import check_choice, check_integer
from fusedformer.ops.loss import linear_cross_entropy
from fusedformer.ops.precision import at_least_fp32, autocast_inputs
from fusedformer.ops.torch_path.linear import linear
from fusedformer.transformer import saving
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.layers import Stack
from fusedformer.transformer.rows import Input, Rows, read_frames, read_ids, read_labels
from fusedformer.transformer.scopes import PackedScope, Recording


class TokenEmbedding(nn.Embedding):
    """Scaled by sqrt(d_model), so that the same weights suit the output layer."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.embedding_dim**-0.5)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.embedding_dim**0.5


class Model(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self._name = type(self).__name__
        if not isinstance(config, TransformerConfig):
            raise TypeError(f"{self._name}: config must be a TransformerConfig, not {type(config).__name__}")
        self.config = config
        self.embedding = TokenEmbedding(config.vocab_size, config.d_model)

    def save_pretrained(self, folder: str | os.PathLike[str], state_dict: dict[str, Tensor] | None = None) -> None:
        """Write the config and the weights. If that is interrupted, an earlier save in `folder` stays whole."""
        saving.save(folder, self, state_dict)

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str], **changes: Any) -> Self:
        """The saved model, on the CPU and in eval mode. `changes` may set dropouts and `checkpoint_activations`."""
        return saving.load(folder, cls, changes)

    def _stack(self, depth_field: str, attends_source: bool = False) -> Stack:
        depth = getattr(self.config, depth_field)
        check_integer(self._name, depth_field, depth, 1)
        return Stack(self.config, depth, attends_source)

    def _read_ids(self, name: str, ids: Input, embedding: nn.Module | None = None) -> Rows:
        table: Any = (embedding or self.embedding).weight
        rows = read_ids(self._name, name, ids, table, self.config.pad_id)
        self._check_length(name, rows.max_length)
        return rows

    def _check_length(self, name: str, length: int) -> None:
        if self.config.positions == "learned" and length > self.config.max_positions:
            raise ValueError(
                f"{self._name}: {name} reaches length {length}, but max_positions is {self.config.max_positions}"
            )

    def _logits(self, hidden: Tensor) -> Tensor:
        return linear(*autocast_inputs(hidden, self.embedding.weight))

    def _logits_or_loss(
        self, hidden: Tensor, rows: Rows, labels: Input | None, label_smoothing: float, reduction: str
    ) -> Tensor:
        if labels is None:
            return self._logits(rows.as_given(hidden))
        check_choice(self._name, "reduction", reduction, ("mean", "sum", "none"))
        labels = read_labels(self._name, labels, rows, self.config.vocab_size, self.config.pad_id)
        if reduction == "none":
            return rows.as_given(self._loss(hidden, labels, label_smoothing, "none"))
        return self._reduced(self._loss(hidden, labels, label_smoothing, "sum"), labels, reduction)

    def _loss(self, hidden: Tensor, labels: Tensor, label_smoothing: float, reduction: str) -> Tensor:
        return linear_cross_entropy(
            hidden, self.embedding.weight, labels, reduction=reduction, ignore_index=self.config.pad_id,
            label_smoothing=label_smoothing, out_dtype=at_least_fp32(hidden.dtype),
        )  # fmt: skip

    def _reduced(self, total: Tensor, labels: Tensor, reduction: str) -> Tensor:
        return total if reduction == "sum" else total / (labels != self.config.pad_id).sum().clamp(min=1)

    @contextlib.contextmanager
    def _inferring(self, *, untracked: bool = False) -> Iterator[None]:
        """No dropout and no gradients, whatever mode the model is in.

        `untracked` adds inference mode, which saves host time. Not on a GPU: a capture under it breaks later ones.
        """
        training = [module for module in self.modules() if module.training]
        for module in training:
            module.training = False
        try:
            with torch.inference_mode(untracked and self.embedding.weight.is_cpu), torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True


class ModelWithEncoder(Model):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.source_embedding: TokenEmbedding | nn.Linear | None = None
        if config.source_vocab_size is not None:
            self.source_embedding = TokenEmbedding(config.source_vocab_size, config.d_model)
        elif config.source_features is not None:
            self.source_embedding = nn.Linear(config.source_features, config.d_model)
        self.encoder = self._stack("num_encoder_layers")

    def encode(self, source: Input, *, source_lengths: Tensor | None = None) -> Tensor:
        """The encoder's output: [B, Ls, d_model] with zeros for padding, or [T, d_model] for packed input."""
        rows = self._read_source(source, source_lengths)
        return rows.as_given(self._encode(rows)[-1])

    def _read_source(self, source: Input, lengths: Tensor | None) -> Rows:
        has_padded_frames = isinstance(self.source_embedding, nn.Linear) and isinstance(source, Tensor)
        if lengths is not None and not has_padded_frames:
            raise ValueError(f"{self._name}: source_lengths is for padded frames; ids and packed input show their own")
        if not isinstance(self.source_embedding, nn.Linear):
            return self._read_ids("source", source, self.source_embedding)
        rows = read_frames(self._name, source, lengths, self.source_embedding.weight)
        self._check_length("source", rows.max_length)
        return rows

    def _encode(self, source: Rows, recording: Recording | None = None) -> list[Tensor]:
        embedding, values = self.source_embedding or self.embedding, source.values
        dtype = embedding.weight.dtype
        embedded = embedding(values.to(dtype) if values.is_floating_point() else values).to(dtype)
        return self.encoder(embedded, PackedScope(self.config, source, recording=recording))

    def _memories(self, encoded: list[Tensor]) -> list[Tensor]:
        """The encoder layer's output that each decoder layer attends to."""
        return [encoded[index] for index in self.config.cross_attention_layers or [-1] * self.config.num_decoder_layers]
