"""The encoder-decoder of "Attention Is All You Need" (Vaswani et al., 2017), from ids to the loss.

Activations are [tokens, d_model]: the sequences of a batch lie end to end, with no padding. Each sublayer is one fused
block, which ends with the Add & Norm that follows it, and hands on `(x, residual)`. The next block reads `x`, and adds
its output to `residual`. In a post-norm model that is `x` itself, and None stands for it. In a pre-norm model it is the
sum before the norm, and one more norm stands at the foot of the stack.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fusedformer.ops.blocks import AttentionSublayer, FeedForwardSublayer, Stream, run_layer
from fusedformer.ops.support.checks import check_integer
from fusedformer.ops.support.guard import Guarded
from fusedformer.ops.support.precision import matmul_dtype
from fusedformer.transformer import generation
from fusedformer.transformer.attention_weights import AttentionWeights, record_attention
from fusedformer.transformer.batch import Batch
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.context import (
    Attend,
    AttentionBatches,
    Context,
    Outputs,
    Seeds,
    draw_seeds_for,
)
from fusedformer.transformer.embedding import Embedder, TokenEmbedding, position_embedding_for, source_embedding_for
from fusedformer.transformer.head import logits_or_loss
from fusedformer.transformer.inputs import Input, check_same_size, read_ids, read_source
from fusedformer.transformer.positions import rope_for
from fusedformer.transformer.saving import Pretrained
from fusedformer.transformer.sharding import like_forward
from fusedformer.transformer.sublayers import SublayerModule, Sublayers, runs_our_forward


class SelfAttention(SublayerModule):
    def __init__(self, config: TransformerConfig, causal: bool) -> None:
        super().__init__(config)
        self.causal = causal
        self.qkv = nn.Linear(config.d_model, (config.num_heads + 2 * config.kv_heads) * config.head_size)
        self.out = nn.Linear(config.d_model, config.d_model)
        self.reset_parameters()

    def describe(self, norm: nn.Module, dropout: bool) -> AttentionSublayer:
        return self.attention_sublayer([self.qkv], self.out, norm, dropout)

    def forward(self, x: Tensor, residual: Tensor | None, norm: nn.Module, context: Context) -> Stream:
        step = context.self_attention_step(self.describe(norm, context.dropout), self.causal)
        return run_layer([step], x, residual)


class CrossAttention(SublayerModule):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.q = nn.Linear(config.d_model, config.d_model)
        self.kv = nn.Linear(config.d_model, 2 * config.kv_heads * config.head_size)
        self.out = nn.Linear(config.d_model, config.d_model)
        self.reset_parameters()

    def describe(self, norm: nn.Module, dropout: bool, is_cached: bool) -> AttentionSublayer:
        return self.attention_sublayer([self.q, None if is_cached else self.kv], self.out, norm, dropout)

    def forward(
        self, x: Tensor, residual: Tensor | None, memory: Tensor | None, norm: nn.Module, context: Context
    ) -> Stream:
        """`memory` is the encoder's output, or None once a KV cache holds its keys and values."""
        step = context.cross_attention_step(self.describe(norm, context.dropout, is_cached=memory is None), memory)
        return run_layer([step], x, residual)


class FeedForward(SublayerModule):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.up = nn.Linear(config.d_model, config.d_ff)
        self.gate = nn.Linear(config.d_model, config.d_ff) if config.gated else None
        self.down = nn.Linear(config.d_ff, config.d_model)
        self.reset_parameters()

    def describe(self, norm: nn.Module, dropout: bool) -> FeedForwardSublayer:
        return self.feed_forward_sublayer(self.up, self.gate, self.down, norm, dropout)

    def forward(self, x: Tensor, residual: Tensor | None, norm: nn.Module, context: Context) -> Stream:
        return run_layer([context.feed_forward_step(self.describe(norm, context.dropout))], x, residual)


def _norm(config: TransformerConfig) -> nn.Module:
    return (nn.LayerNorm if config.norm == "layer" else nn.RMSNorm)(config.d_model, config.norm_eps)


class Layer(nn.Module):
    """An encoder layer or, with cross-attention, a decoder layer. Each norm is named after the sublayer before it."""

    def __init__(self, config: TransformerConfig, causal: bool = False, attends_source: bool = False) -> None:
        super().__init__()
        self.attends_source = attends_source
        self.self_attention = SelfAttention(config, causal)
        self.self_attention_norm = _norm(config)
        if attends_source:
            self.cross_attention = CrossAttention(config)
            self.cross_attention_norm = _norm(config)
        self.feed_forward = FeedForward(config)
        self.feed_forward_norm = _norm(config)

    def forward(self, x: Tensor, residual: Tensor | None, memory: Tensor | None, context: Context) -> Stream:
        sublayers = None if torch.compiler.is_compiling() else self.sublayers(context.dropout)
        if sublayers is not None:  # the lines below, as one autograd Function
            return run_layer(sublayers.steps(context, memory), x, residual)
        x, residual = self.self_attention(x, residual, self.self_attention_norm, context)
        if self.attends_source:
            x, residual = self.cross_attention(x, residual, memory, self.cross_attention_norm, context)
        return self.feed_forward(x, residual, self.feed_forward_norm, context)

    def sublayers(self, dropout: bool) -> Sublayers | None:
        """Return the sublayers as values, which are kept for as long as nothing in the layer changes.

        It is None if one of their modules has to be called: it has been replaced, patched or given a hook.
        """
        return _SUBLAYERS[dropout].get(self)


def _describe(layer: Layer, dropout: bool) -> Sublayers | None:
    if not (runs_our_forward(layer.self_attention) and runs_our_forward(layer.feed_forward)):
        return None
    sublayers = Sublayers(
        layer.self_attention.describe(layer.self_attention_norm, dropout),
        layer.self_attention.causal,
        layer.feed_forward.describe(layer.feed_forward_norm, dropout),
    )
    if not layer.attends_source:
        return sublayers
    if not runs_our_forward(layer.cross_attention):
        return None
    describe = functools.partial(layer.cross_attention.describe, layer.cross_attention_norm, dropout)
    return sublayers._replace(
        cross_attention=describe(is_cached=False), cached_cross_attention=describe(is_cached=True)
    )


_SUBLAYERS = {dropout: Guarded(functools.partial(_describe, dropout=dropout)) for dropout in (False, True)}


class Stack(nn.Module):
    """The encoder or the decoder."""

    def __init__(
        self, config: TransformerConfig, layer_count: int, causal: bool = False, attends_source: bool = False
    ) -> None:
        super().__init__()
        is_decoder = causal or attends_source
        check_integer("TransformerConfig", "num_decoder_layers" if is_decoder else "num_encoder_layers", layer_count, 1)
        self.config = config
        self.is_decoder = is_decoder
        self.positions = position_embedding_for(config)
        self.input_norm = _norm(config) if config.norm_first else None
        self.layers = nn.ModuleList(Layer(config, causal, attends_source) for _ in range(layer_count))

    def forward(
        self,
        x: Tensor,
        context: Context,
        encoded: Outputs | None = None,
        *,
        seeds: Sequence[Seeds] | None = None,
        attend: Sequence[Attend] | None = None,
    ) -> Outputs:
        """Return the last layer's output, and those that a decoder attends to.

        `seeds` and `attend` have an entry for each layer.
        """
        config = self.config
        layer_count = len(self.layers)
        attended = config.attended_layers(layer_count)
        last_memory = None if encoded is None else encoded[-1]
        attention = AttentionBatches.of(context.batch, context.source, last_memory, rope_for(config, context.batch, x))
        residual = None
        if self.input_norm is not None:
            residual = x
            x = self.input_norm(x).to(matmul_dtype(x))

        outputs: Outputs = {}
        for index, layer in enumerate(self.layers):
            memory = None if encoded is None else encoded[attended[index]]
            own_seeds = seeds[index] if seeds else context.seeds
            own_attend = attend[index] if attend else context.attend
            own = Context(context.batch, context.source, context.dropout, attention, own_seeds, own_attend)
            if config.checkpoint_activations and torch.is_grad_enabled():
                x, residual = checkpoint(layer, x, residual, memory, own, use_reentrant=False)
            else:
                x, residual = layer(x, residual, memory, own)
            if not self.is_decoder:
                outputs |= {name: x for name in (index, index - layer_count) if name in attended}
        return outputs | {-1: x}


class WithDecoder(Pretrained):
    """What generation needs of a model."""

    decoder: Stack

    def release_cache(self) -> None:
        """Free the KV caches and CUDA graphs that `generate` keeps on a GPU between calls."""
        generation.release(self)


class WithEncoder(Pretrained):
    """What the models with an encoder share. One embedding serves the source, the target and the output layer."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.embedding = TokenEmbedding(config.vocab_size, config.d_model)
        self.source_embedding = source_embedding_for(config)
        self.encoder = Stack(config, config.num_encoder_layers)

    @like_forward
    def encode(self, source: Input, *, source_lengths: Tensor | None = None) -> Tensor:
        """The encoder's output: [B, Ls, d_model] with zeros for padding, or [T, d_model] for packed input."""
        sources = read_source(self, source, source_lengths)
        seeds = draw_seeds_for(self)
        encoded = self.encoder(Embedder(self).source(sources, seeds.source), Context(sources), seeds=seeds.encoder)
        return sources.as_given(encoded[-1])


class Transformer(WithEncoder, WithDecoder):
    """The encoder-decoder model. Padding is dropped before the embedding, so no layer spends work on it."""

    unused_fields = ("output_length", "max_output_length")

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.decoder = Stack(config, config.num_decoder_layers, causal=True, attends_source=True)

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
        """The logits or, given `labels`, the cross-entropy over those that are neither `pad_id` nor -100.

        Inputs are padded [B, L] ids or `Packed`. Logits are [B, Lt, vocab] with zeros for padding, or [T, vocab].
        """
        sources, targets = self._read(source, source_lengths, decoder_input)
        embed = Embedder(self)
        seeds = draw_seeds_for(self)
        encoded = self.encoder(embed.source(sources, seeds.source), Context(sources), seeds=seeds.encoder)
        x = embed.target(targets, seeds.target)
        decoded = self.decoder(x, Context(targets, sources), encoded, seeds=seeds.decoder)
        return logits_or_loss(self, decoded[-1], embed.weight, targets, labels, label_smoothing, reduction)

    @like_forward
    def generate(
        self,
        source: Input,
        *,
        source_lengths: Tensor | None = None,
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
        """[B, L] new tokens: no start token, and `pad_id` after the end token. It uses no dropout, in any mode.

        Args:
            max_new_tokens: one limit, or one for each sentence, the end token included. By default twice the
                input's length, plus 10.
            min_new_tokens: how many come before the end token may.
            num_beams: 1 for greedy search or sampling, more for beam search.
            length_penalty: a finished beam scores its log-probability over `length ** length_penalty`.
            do_sample: draw each token, after `temperature`, then `top_k`, then `top_p`, from `generator`.
            cuda_graph: on a GPU, replay the decoding step as a CUDA graph, and keep that for the next call.
        """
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
        return generation.generate(self, read_source(self, source, source_lengths), options)

    @like_forward
    def attention_weights(
        self, source: Input, decoder_input: Input, *, source_lengths: Tensor | None = None
    ) -> AttentionWeights:
        """For plotting. The kernels never form them, so they are computed apart, without dropout."""
        return record_attention(self, *self._read(source, source_lengths, decoder_input))

    def _read(self, source: Input, source_lengths: Tensor | None, decoder_input: Input) -> tuple[Batch, Batch]:
        sources = read_source(self, source, source_lengths)
        targets = read_ids(self, "decoder_input", decoder_input)
        check_same_size(self, "decoder_input", targets, sources)
        return sources, targets
