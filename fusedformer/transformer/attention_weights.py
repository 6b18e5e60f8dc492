"""The softmax weights of every attention in a model, for plotting."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.ops.attn.packed import varlen_attention
from fusedformer.ops.precision import at_least_fp32, without_autocast
from fusedformer.transformer.batch import Batch
from fusedformer.transformer.context import Attend, Context, inferring
from fusedformer.transformer.embedding import Embedder


class AttentionWeights(NamedTuple):
    """For each layer, the [B, heads, queries, keys] weights, laid out as the inputs were, with zeros for padding."""

    encoder: list[Tensor]
    decoder: list[Tensor]
    cross: list[Tensor]


def record_attention(model: Any, sources: Batch | None, targets: Batch | None) -> AttentionWeights:
    """Run the encoder on `sources` and the decoder on `targets`, where the model has them."""
    weights, embed, encoded = AttentionWeights([], [], []), Embedder(model, dropout=False), None
    with inferring(model):
        if sources is not None:
            attend = [Attend(partial(_attend, weights.encoder, sources, sources, False))] * len(model.encoder.layers)
            encoded = model.encoder(embed.source(sources), Context(sources, dropout=False), attend=attend)
        if targets is not None:
            to_source = None if sources is None else partial(_attend, weights.cross, targets, sources, False)
            attend = [Attend(partial(_attend, weights.decoder, targets, targets, True), to_source)]
            context = Context(targets, sources, dropout=False)
            model.decoder(embed.target(targets), context, encoded, attend=attend * len(model.decoder.layers))
    return weights


def _attend(
    recorded: list[Tensor], queries: Batch, keys: Batch, causal: bool, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    (padded_q, query_is_real), (padded_k, key_is_real) = _padded(q, queries), _padded(k, keys)
    visible = query_is_real[:, None, :, None] & key_is_real[:, None, None]
    visible = visible.tril() if causal else visible
    with without_autocast(q):
        scores = padded_q @ padded_k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT / math.sqrt(q.shape[2])
        recorded.append(scores.where(visible, -math.inf).softmax(3).where(visible, 0))
    return varlen_attention(q, k, v, queries.offsets, keys.offsets, queries.max_length, keys.max_length, causal=causal)


def _padded(heads: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """[B, H, L, D] heads, and which of the [B, L] are real."""
    lay_out = batch.unpack if batch.padding is None else batch.as_given
    return lay_out(heads.to(at_least_fp32(heads.dtype))).transpose(1, 2), lay_out(batch.used().to(torch.int8)) > 0
