"""The softmax weights of every attention in a model, for plotting."""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

from torch import Tensor

from fusedformer.ops.attn import Inputs, Options, attention_weights
from fusedformer.ops.attn.packed import varlen_attention
from fusedformer.transformer.batch import Batch
from fusedformer.transformer.context import Attend, Context, inferring
from fusedformer.transformer.embedding import Embedder
from fusedformer.transformer.saving import Pretrained

if TYPE_CHECKING:
    from fusedformer.transformer.model import WithDecoder, WithEncoder


class AttentionWeights(NamedTuple):
    """For each layer, the [B, heads, queries, keys] weights, laid out as the inputs were, with zeros for padding."""

    encoder: list[Tensor]
    decoder: list[Tensor]
    cross: list[Tensor]


def record_attention(model: Pretrained, sources: Batch | None, targets: Batch | None) -> AttentionWeights:
    """Run the encoder on `sources` and the decoder on `targets`, where the model has them."""
    weights = AttentionWeights([], [], [])
    embed = Embedder(model, dropout=False)
    encoded = None
    with inferring(model):
        if sources is not None:
            encoder = cast("WithEncoder", model).encoder
            attend = [Attend(partial(_attend, weights.encoder, sources, sources, False))] * len(encoder.layers)
            encoded = encoder(embed.source(sources), Context(sources, dropout=False), attend=attend)
        if targets is not None:
            decoder = cast("WithDecoder", model).decoder
            to_source = None if sources is None else partial(_attend, weights.cross, targets, sources, False)
            attend = [Attend(partial(_attend, weights.decoder, targets, targets, True), to_source)] * len(
                decoder.layers
            )
            decoder(embed.target(targets), Context(targets, sources, dropout=False), encoded, attend=attend)
    return weights


def _attend(
    recorded: list[Tensor], queries: Batch, keys: Batch, causal: bool, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    padded_q, query_is_real = _padded(q, queries)
    padded_k, key_is_real = _padded(k, keys)
    visible = query_is_real[:, None, :, None] & key_is_real[:, None, None]
    options = Options(q.shape[2] ** -0.5, k.shape[1], right=0 if causal else None)
    recorded.append(attention_weights(Inputs(padded_q, padded_k, padded_k, mask=visible), options))  # reads no values
    return varlen_attention(q, k, v, queries.offsets, keys.offsets, queries.max_length, keys.max_length, causal=causal)


def _padded(heads: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return [B, H, L, D] heads, and which of the [B, L] are real."""
    lay_out = batch.unpack if batch.padding is None else batch.as_given
    return lay_out(heads).transpose(1, 2), lay_out((~batch.unused()).long()) > 0
