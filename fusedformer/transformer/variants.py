"""Each half of the Transformer as a model of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedformer.transformer import generation
from fusedformer.transformer.attention_weights import AttentionWeights, record_attention
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.context import Context, draw_seeds_for
from fusedformer.transformer.embedding import Embedder, TokenEmbedding
from fusedformer.transformer.head import logits_or_loss
from fusedformer.transformer.inputs import Input, read_ids, read_source
from fusedformer.transformer.model import Stack, Transformer, WithDecoder, WithEncoder
from fusedformer.transformer.sharding import like_forward


class EncoderOnlyTransformer(WithEncoder):
    """Labels each token from both sides, as a masked language model does. `encode` gives the hidden states."""

    unused_fields = (*Transformer.unused_fields, "cross_attention_layers")

    def forward(
        self,
        source: Input,
        labels: Input | None = None,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        *,
        source_lengths: Tensor | None = None,
    ) -> Tensor:
        """The logits or the loss, as `Transformer.forward` gives them."""
        sources = read_source(self, source, source_lengths)
        embed = Embedder(self)
        seeds = draw_seeds_for(self)
        encoded = self.encoder(embed.source(sources, seeds.source), Context(sources), seeds=seeds.encoder)
        return logits_or_loss(self, encoded[-1], embed.weight, sources, labels, label_smoothing, reduction)

    @like_forward
    def attention_weights(self, source: Input, *, source_lengths: Tensor | None = None) -> AttentionWeights:
        return record_attention(self, read_source(self, source, source_lengths), None)


class DecoderOnlyTransformer(WithDecoder):
    """A causal language model. The label at a position is the token that follows it."""

    unused_fields = (*EncoderOnlyTransformer.unused_fields, "source_vocab_size", "source_features")

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.embedding = TokenEmbedding(config.vocab_size, config.d_model)
        self.decoder = Stack(config, config.num_decoder_layers, causal=True)

    def forward(
        self, ids: Input, labels: Input | None = None, label_smoothing: float = 0.0, reduction: str = "mean"
    ) -> Tensor:
        """The logits or the loss, as `Transformer.forward` gives them."""
        batch = read_ids(self, "ids", ids)
        embed = Embedder(self)
        seeds = draw_seeds_for(self)
        decoded = self.decoder(embed.target(batch, seeds.target), Context(batch), seeds=seeds.decoder)
        return logits_or_loss(self, decoded[-1], embed.weight, batch, labels, label_smoothing, reduction)

    @like_forward
    def generate(
        self,
        prompt: Input,
        *,
        max_new_tokens: int | Sequence[int] | Tensor | None = None,
        min_new_tokens: int = 0,
        num_beams: int = 1,
        length_penalty: float = 1.0,
        do_sample: bool = False,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        generator: torch.Generator | None = None,
        cuda_graph: bool = True,
    ) -> Tensor:
        """[B, L] tokens that follow each prompt. The options are those of `Transformer.generate`."""
        options = generation.Options(
            max_new_tokens,
            min_new_tokens,
            num_beams,
            length_penalty,
            do_sample,
            temperature,
            top_k,
            top_p,
            generator,
            cuda_graph,
        )
        return generation.generate(self, read_ids(self, "prompt", prompt), options)

    @like_forward
    def attention_weights(self, ids: Input) -> AttentionWeights:
        return record_attention(self, None, read_ids(self, "ids", ids))
