"""The encoder-decoder of "Attention Is All You Need" (Vaswani et al., 2017), from ids to the loss.

Activations are [tokens, d_model]: the sequences of a batch lie end to end, with no padding. Each sublayer is one fused
block, which ends with the Add & Norm that follows it, and hands on `(x, residual)`. The next block reads `x`, and adds
its output to `residual`. In a post-norm model that is `x` itself, and None stands for it. In a pre-norm model it is the
sum before the norm, and one more norm stands at the foot of the stack.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fusedformer.ops.blocks import attention_block, feed_forward_block
from fusedformer.ops.support.checks import check_integer
from fusedformer.ops.support.precision import matmul_dtype
from fusedformer.transformer import generation
from fusedformer.transformer.attention_weights import AttentionWeights, record_attention
from fusedformer.transformer.batch import Batch
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.context import Attend, Context, Seeds, draw_seeds_for
from fusedformer.transformer.embedding import Embedder, TokenEmbedding, position_embedding_for, source_embedding_for
from fusedformer.transformer.head import logits_or_loss
from fusedformer.transformer.inputs import Input, check_same_size, read_ids, read_source
from fusedformer.transformer.positions import rope_for
from fusedformer.transformer.saving import Pretrained
from fusedformer.transformer.sharding import like_forward

Stream = tuple[Tensor, Tensor | None]  # x and the residual
Outputs = dict[int, Tensor]  # of a stack's layers, by index; the last layer's is at -1


class Sublayer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config

    def reset_parameters(self) -> None:
        for projection in self.children():
            if isinstance(projection, nn.Linear):
                nn.init.xavier_uniform_(projection.weight)
                nn.init.zeros_(projection.bias)

    def stream(self, result: Any) -> Stream:
        return result if self.config.norm_first else (result, None)


class SelfAttention(Sublayer):
    def __init__(self, config: TransformerConfig, causal: bool) -> None:
        super().__init__(config)
        self.causal = causal
        self.qkv = nn.Linear(config.d_model, (config.num_heads + 2 * config.kv_heads) * config.head_size)
        self.out = nn.Linear(config.d_model, config.d_model)
        self.reset_parameters()

    def forward(self, x: Tensor, residual: Tensor | None, norm: nn.Module, context: Context) -> Stream:
        config, drops, batch = self.config, self.training and context.dropout, context.batch
        core: dict[str, Any] = {"attend": context.attend.self_attention}
        if core["attend"] is None:
            core = {"cu_seqlens": batch.kernel_offsets, "max_seqlen": batch.max_length, "causal": self.causal}
        result = attention_block(
            x,
            self.qkv,
            self.out,
            num_heads=config.num_heads,
            num_kv_heads=config.kv_heads,
            rope=context.rope,
            **core,
            attention_dropout_p=config.attention_dropout * drops,
            dropout_p=config.dropout * drops,
            residual=residual,
            post_norm=norm,
            return_sum=config.norm_first,
            seed=context.seeds.self_attention,
        )
        return self.stream(result)


class CrossAttention(Sublayer):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.q = nn.Linear(config.d_model, config.d_model)
        self.kv = nn.Linear(config.d_model, 2 * config.kv_heads * config.head_size)
        self.out = nn.Linear(config.d_model, config.d_model)
        self.reset_parameters()

    def forward(
        self, x: Tensor, residual: Tensor | None, memory: Tensor | None, norm: nn.Module, context: Context
    ) -> Stream:
        """`memory` is the encoder's output, or None once a KV cache holds its keys and values."""
        config, drops, batch, source = self.config, self.training and context.dropout, context.batch, context.source
        core: dict[str, Any] = {"attend": context.attend.cross_attention}
        if core["attend"] is None and source is not None:
            core = {"cu_seqlens": batch.kernel_offsets, "max_seqlen": batch.max_length}
            core |= {"memory_cu_seqlens": source.kernel_offsets, "memory_max_seqlen": source.max_length}
        result = attention_block(
            x,
            (self.q, None if memory is None else self.kv),
            self.out,
            memory=memory,
            num_heads=config.num_heads,
            num_kv_heads=config.kv_heads,
            **core,
            attention_dropout_p=config.attention_dropout * drops,
            dropout_p=config.dropout * drops,
            residual=residual,
            post_norm=norm,
            return_sum=config.norm_first,
            seed=context.seeds.cross_attention,
        )
        return self.stream(result)


class FeedForward(Sublayer):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.up = nn.Linear(config.d_model, config.d_ff)
        self.gate = nn.Linear(config.d_model, config.d_ff) if config.gated else None
        self.down = nn.Linear(config.d_ff, config.d_model)
        self.reset_parameters()

    def forward(self, x: Tensor, residual: Tensor | None, norm: nn.Module, context: Context) -> Stream:
        config, drops = self.config, self.training and context.dropout
        result = feed_forward_block(
            x,
            self.up,
            self.down,
            gate=self.gate,
            activation=config.activation,
            activation_dropout_p=config.activation_dropout * drops,
            dropout_p=config.dropout * drops,
            residual=residual,
            post_norm=norm,
            return_sum=config.norm_first,
            seed=context.seeds.feed_forward,
        )
        return self.stream(result)


def _norm(config: TransformerConfig) -> nn.Module:
    return (nn.LayerNorm if config.norm == "layer" else nn.RMSNorm)(config.d_model, config.norm_eps)


class Layer(nn.Module):
    """An encoder layer or, with cross-attention, a decoder layer. Each norm is named after the sublayer before it."""

    def __init__(self, config: TransformerConfig, causal: bool = False, attends_source: bool = False) -> None:
        super().__init__()
        self.self_attention, self.self_attention_norm = SelfAttention(config, causal), _norm(config)
        self.attends_source = attends_source
        if attends_source:
            self.cross_attention, self.cross_attention_norm = CrossAttention(config), _norm(config)
        self.feed_forward, self.feed_forward_norm = FeedForward(config), _norm(config)

    def forward(self, x: Tensor, residual: Tensor | None, memory: Tensor | None, context: Context) -> Stream:
        x, residual = self.self_attention(x, residual, self.self_attention_norm, context)
        if self.attends_source:
            x, residual = self.cross_attention(x, residual, memory, self.cross_attention_norm, context)
        return self.feed_forward(x, residual, self.feed_forward_norm, context)


class Stack(nn.Module):
    """The encoder or the decoder."""

    def __init__(
        self, config: TransformerConfig, depth: int, causal: bool = False, attends_source: bool = False
    ) -> None:
        super().__init__()
        is_decoder = causal or attends_source
        check_integer("TransformerConfig", "num_decoder_layers" if is_decoder else "num_encoder_layers", depth, 1)
        self.config, self.is_decoder = config, is_decoder
        self.positions = position_embedding_for(config)
        self.input_norm = _norm(config) if config.norm_first else None
        self.layers = nn.ModuleList(Layer(config, causal, attends_source) for _ in range(depth))

    def forward(
        self,
        x: Tensor,
        context: Context,
        encoded: Outputs | None = None,
        *,
        seeds: Sequence[Seeds] | None = None,
        attend: Sequence[Attend] | None = None,
    ) -> Outputs:
        """The last layer's output, and those that a decoder attends to. `seeds` and `attend` have one per layer."""
        config, depth, residual = self.config, len(self.layers), None
        attended = config.attended_layers(depth)
        outputs: Outputs = {}
        rope = rope_for(config, context.batch, x)
        if self.input_norm is not None:
            x, residual = self.input_norm(x).to(matmul_dtype(x)), x

        for index, layer in enumerate(self.layers):
            memory = None if encoded is None else encoded[attended[index]]
            own = context.for_layer(index, rope, seeds, attend)
            if config.checkpoint_activations and torch.is_grad_enabled():
                x, residual = checkpoint(layer, x, residual, memory, own, use_reentrant=False)
            else:
                x, residual = layer(x, residual, memory, own)
            if not self.is_decoder:
                outputs |= {name: x for name in (index, index - depth) if name in attended}
        return outputs | {-1: x}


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
        sources, seeds = read_source(self, source, source_lengths), draw_seeds_for(self)
        encoded = self.encoder(Embedder(self).source(sources, seeds.source), Context(sources), seeds=seeds.encoder)
        return sources.as_given(encoded[-1])


class Transformer(WithEncoder):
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
        embed, seeds = Embedder(self), draw_seeds_for(self)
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

    def release_cache(self) -> None:
        """Free the KV caches and CUDA graphs that `generate` keeps on a GPU between calls."""
        generation.release(self)

    @like_forward
    def attention_weights(
        self, source: Input, decoder_input: Input, *, source_lengths: Tensor | None = None
    ) -> AttentionWeights:
        """For plotting. The kernels never form them, so they are computed apart, without dropout."""
        return record_attention(self, *self._read(source, source_lengths, decoder_input))

    def _read(self, source: Input, source_lengths: Tensor | None, decoder_input: Input) -> tuple[Batch, Batch]:
        sources, targets = read_source(self, source, source_lengths), read_ids(self, "decoder_input", decoder_input)
        check_same_size(self, "decoder_input", targets, sources)
        return sources, targets
