"""The blocks of the paper's figure, on [T, d_model] rows.

Every sublayer is followed by one fused Add & Norm, which hands on `(x, residual)`: the next sublayer reads `x`,
and its output is added to `residual`. Post-norm and pre-norm differ only in whether that is the norm's output or
its input, and in one more norm at the foot of a pre-norm stack.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fusedformer.kernels.attn.call import Inputs
from fusedformer.ops.dropout import draw_seeds, torch_dropout
from fusedformer.ops.ffn import FeedForwardOptions, Linear, run_feed_forward
from fusedformer.ops.norm import Norm, NormOptions, add_norm
from fusedformer.ops.precision import product_dtype
from fusedformer.ops.torch_path.linear import linear
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.positions import rotate, rotations, sinusoids
from fusedformer.transformer.projection import Projection, Weights, product_weights
from fusedformer.transformer.scopes import Scope

_DROPOUTS_PER_LAYER = 6


class SelfAttention(nn.Module):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        self.qkv = Projection(config.d_model, (config.num_heads + 2 * config.kv_heads) * config.head_size)
        self.out = Projection(config.d_model, config.d_model)

    def forward(self, x: Tensor, scope: Scope, turns: Tensor | None, weights: Weights, seed: Tensor | None) -> Tensor:
        config = self.config
        qkv = _split_heads(linear(x, *weights[self.qkv]), config)
        heads = Inputs(qkv, None, None, seed=seed)
        if turns is not None:
            qk, v = qkv.split([config.num_heads + config.kv_heads, config.kv_heads], 1)
            q, k = rotate(qk, turns).split([config.num_heads, config.kv_heads], 1)
            heads = Inputs(q, k, v, seed=seed)
        attended = scope.attend_self(self.layer, heads, config.attention_dropout if self.training else 0.0)
        return linear(attended.flatten(1), *weights[self.out])


class CrossAttention(nn.Module):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        self.q = Projection(config.d_model, config.d_model)
        self.kv = Projection(config.d_model, 2 * config.kv_heads * config.head_size)
        self.out = Projection(config.d_model, config.d_model)

    def keys_and_values(self, memory: Tensor, weights: Weights) -> Tensor:
        return _split_heads(linear(memory, *weights[self.kv]), self.config)

    def forward(self, x: Tensor, memory: Tensor | None, scope: Scope, weights: Weights, seed: Tensor | None) -> Tensor:
        """Without `memory`, the scope holds its keys and values."""
        kv = None if memory is None else self.keys_and_values(memory, weights)
        heads = Inputs(_split_heads(linear(x, *weights[self.q]), self.config), kv, None, seed=seed)
        attended = scope.attend_source(self.layer, heads, self.config.attention_dropout if self.training else 0.0)
        return linear(attended.flatten(1), *weights[self.out])


def _split_heads(rows: Tensor, config: TransformerConfig) -> Tensor:
    return rows.view(rows.shape[0], rows.shape[1] // config.head_size, config.head_size)


class FeedForward(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.up = Projection(config.d_model, config.d_ff)
        self.gate = Projection(config.d_model, config.d_ff) if config.gated else None
        self.down = Projection(config.d_ff, config.d_model)

    def forward(self, x: Tensor, weights: Weights, seed: Tensor | None) -> Tensor:
        options = FeedForwardOptions(self.config.activation, self.config.activation_dropout if self.training else 0.0)
        w_gate, b_gate = (None, None) if self.gate is None else weights[self.gate]
        gate = None if w_gate is None else Linear(w_gate, b_gate)
        return run_feed_forward(x, Linear(*weights[self.up]), Linear(*weights[self.down]), gate, options, seed)


class AddNorm(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.ones(config.d_model))
        self.bias = nn.Parameter(torch.zeros(config.d_model)) if config.norm == "layer" else None

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, residual: Tensor | None, seed: Tensor | None) -> tuple[Tensor, Tensor]:
        config = self.config
        rate = config.dropout if self.training else 0.0
        options = NormOptions(rate, product_dtype(x), config.norm_first)
        norm = Norm(self.weight, self.bias, config.norm_eps, config.norm != "layer")
        result = add_norm("add_layer_norm", x, residual, norm, options, seed)
        normed, summed = result if config.norm_first else (result, None)
        return normed, summed if config.norm_first else normed


class Layer(nn.Module):
    """An encoder layer or, with cross-attention, a decoder layer."""

    def __init__(self, config: TransformerConfig, index: int, attends_source: bool) -> None:
        super().__init__()
        self.self_attention, self.self_attention_norm = SelfAttention(config, index), AddNorm(config)
        self.attends_source = attends_source
        if attends_source:
            self.cross_attention, self.cross_attention_norm = CrossAttention(config, index), AddNorm(config)
        self.feed_forward, self.feed_forward_norm = FeedForward(config), AddNorm(config)

    def forward(
        self,
        x: Tensor,
        residual: Tensor,
        memory: Tensor | None,
        scope: Scope,
        turns: Tensor | None,
        seeds: Sequence[Tensor | None],
        weights: Weights | None,
    ) -> tuple[Tensor, Tensor]:
        if weights is None:
            weights = product_weights(self)
        x = self.self_attention(x, scope, turns, weights, seeds[0])
        x, residual = self.self_attention_norm(x, residual, seeds[1])
        if self.attends_source:
            x = self.cross_attention(x, memory, scope, weights, seeds[2])
            x, residual = self.cross_attention_norm(x, residual, seeds[3])
        x = self.feed_forward(x, weights, seeds[4])
        return self.feed_forward_norm(x, residual, seeds[5])


class Stack(nn.Module):
    """Positions, then the layers: the encoder or the decoder."""

    def __init__(self, config: TransformerConfig, depth: int, attends_source: bool = False) -> None:
        super().__init__()
        self.config = config
        self.positions = nn.Embedding(config.max_positions, config.d_model) if config.positions == "learned" else None
        self.input_norm = AddNorm(config) if config.norm_first else None
        self.layers = nn.ModuleList(Layer(config, index, attends_source) for index in range(depth))

    def position_codes(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """For each position, what is added to the embedding or, if rotary, what turns queries and keys."""
        if self.positions is not None:
            return self.positions(positions)
        if self.config.positions == "sinusoidal":
            return sinusoids(positions, self.config.d_model, dtype)
        return rotations(positions, self.config.head_size, dtype)

    def forward(
        self, x: Tensor, scope: Scope, memories: Sequence[Tensor] | None = None, weights: Weights | None = None
    ) -> list[Tensor]:
        """Every layer's output, for embeddings `x`. `memories` holds what each layer's cross-attention reads."""
        config, codes = self.config, scope.position_codes(self.position_codes, x.dtype)
        x, turns = (x, codes) if config.positions == "rotary" else (x + codes, None)

        seeds = self._dropout_seeds(x.device)
        if self.input_norm is not None:
            x, residual = self.input_norm(x, None, seeds[-1])
        else:
            x = residual = torch_dropout(x.to(product_dtype(x)), config.dropout if self.training else 0.0)

        outputs = []
        for index, layer in enumerate(self.layers):
            own_seeds = seeds[index * _DROPOUTS_PER_LAYER : (index + 1) * _DROPOUTS_PER_LAYER]
            arguments = x, residual, None if memories is None else memories[index], scope, turns, own_seeds, weights
            if config.checkpoint_activations and torch.is_grad_enabled():
                x, residual = checkpoint(layer, *arguments, use_reentrant=False)
            else:
                x, residual = layer(*arguments)
            outputs.append(x)
        return outputs

    def _dropout_seeds(self, device: torch.device) -> Sequence[Tensor | None]:
        """All in one launch."""
        config, count = self.config, len(self.layers) * _DROPOUTS_PER_LAYER + 1
        if self.training and (config.dropout or config.attention_dropout or config.activation_dropout):
            return draw_seeds(count, device).unbind()
        return [None] * count
