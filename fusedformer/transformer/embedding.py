"""From ids or frames to a stack's input: the embedding, the positions and dropout."""

from typing import TYPE_CHECKING, TypeGuard, cast

import torch
from torch import Tensor, nn

from fusedformer.ops.dropout import torch_dropout
from fusedformer.ops.embedding import embed
from fusedformer.ops.support.guard import is_plain
from fusedformer.ops.support.precision import matmul_dtype
from fusedformer.transformer.batch import Batch
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.positions import sinusoids, table_of
from fusedformer.transformer.saving import Pretrained

if TYPE_CHECKING:
    from fusedformer.transformer.model import Stack, WithDecoder, WithEncoder


def _draw_normal(weight: Tensor, std: float) -> None:
    if not weight.is_meta:  # as when a model is loaded; there torch would spend seconds importing its compiler
        nn.init.normal_(weight, std=std)


def position_embedding_for(config: TransformerConfig) -> nn.Embedding | None:
    """Return a stack's table of learned positions, if it has one."""
    if config.positions != "learned":
        return None
    table = nn.Embedding.from_pretrained(torch.empty(config.max_positions, config.d_model), freeze=False)
    _draw_normal(table.weight, 1.0)
    return table


class TokenEmbedding(nn.Embedding):
    """Scaled by sqrt(d_model), so that the same weights suit the output layer."""

    def reset_parameters(self) -> None:
        _draw_normal(self.weight, self.embedding_dim**-0.5)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.embedding_dim**0.5


def source_embedding_for(config: TransformerConfig) -> nn.Module | None:
    """Return the source's own embedding, if it has one."""
    if config.source_features is not None:
        return nn.Linear(config.source_features, config.d_model)
    return None if config.source_vocab_size is None else TokenEmbedding(config.source_vocab_size, config.d_model)


def position_table(stack: "Stack", batch: Batch, like: Tensor) -> Tensor | None:
    """Return what is added to the embeddings at each position. Rotary positions add nothing."""
    if stack.config.positions == "sinusoidal":
        return table_of(sinusoids, batch.max_length, stack.config.d_model, like)
    return None if stack.positions is None else stack.positions.weight


class Embedder:
    """Embeds for one pass through a model: by one fused kernel or, if a module is not plain, by calling it.

    Each lookup hands the tied weight on to the next, and to the loss, so that their gradients add up in one buffer.
    """

    def __init__(self, model: Pretrained, dropout: bool = True) -> None:
        self._model = model
        self._config = model.config
        self._dropout = dropout
        self._handed_on: Tensor | None = None

    @property
    def weight(self) -> Tensor:
        """Of the main embedding, which is also the output layer."""
        return self._model.embedding.weight if self._handed_on is None else self._handed_on

    def source(self, batch: Batch, seed: Tensor | None = None) -> Tensor:
        model = cast("WithEncoder", self._model)
        return self._embed(model.source_embedding or model.embedding, model.encoder, batch, seed)

    def target(self, batch: Batch, seed: Tensor | None = None) -> Tensor:
        model = cast("WithDecoder", self._model)
        return self._embed(model.embedding, model.decoder, batch, seed)

    def _embed(self, embedding: nn.Module, stack: "Stack", batch: Batch, seed: Tensor | None) -> Tensor:
        config = self._config
        learned = stack.positions
        if not (is_lookup(embedding, TokenEmbedding) and (learned is None or is_lookup(learned, nn.Embedding))):
            values = batch.blank_unused(batch.values)
            dtype = self.weight.dtype
            return self.vectors(embedding(values.to(dtype) if values.is_floating_point() else values), stack, batch)

        is_tied = embedding is self._model.embedding
        weight = self.weight if is_tied else embedding.weight
        table = position_table(stack, batch, weight)
        x, weight = embed(
            batch.values,
            weight,
            scale=config.d_model**0.5,
            position_table=table,
            positions=None if table is None else batch.cached_positions,
            cu_seqlens=batch.kernel_offsets if batch.cached_positions is None else None,
            dropout_p=self._rate(stack),
            seed=seed,
            out_dtype=self._dtype(weight),
            return_weight=True,
        )
        if is_tied:
            self._handed_on = weight
        return x

    def vectors(self, x: Tensor, stack: "Stack", batch: Batch) -> Tensor:
        """Add positions and apply dropout, for vectors that come from elsewhere."""
        config = self._config
        if stack.positions is not None:
            x = x + stack.positions(batch.positions())
        elif config.positions == "sinusoidal":
            x = x + table_of(sinusoids, batch.max_length, config.d_model, x).index_select(0, batch.positions())
        return torch_dropout(x.to(self._dtype(self.weight)), self._rate(stack))

    def _rate(self, stack: nn.Module) -> float:
        return self._config.dropout if stack.training and self._dropout else 0.0

    def _dtype(self, weight: Tensor) -> torch.dtype:
        """Under autocast, a pre-norm model's residual stays as wide as the weights."""
        return weight.dtype if self._config.norm_first else matmul_dtype(weight)


def is_lookup(module: nn.Module, kind: type[nn.Embedding]) -> TypeGuard[nn.Embedding]:
    """Whether calling it would do nothing but read its weight."""
    return (
        isinstance(module, nn.Embedding)
        and type(module) is kind
        and is_plain(module)
        and module.padding_idx is None
        and module.max_norm is None
        and not (module.sparse or module.scale_grad_by_freq)
    )
