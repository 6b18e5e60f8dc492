"""The Transformer's blocks on padded [B, L, d_model] batches."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.reference import ops
from fusedformer.reference.arguments import Config


def angles(positions: Tensor, width: int) -> Tensor:
    return positions[..., None] / 10_000 ** (torch.arange(0, width, 2, device=positions.device).double() / width)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    table = torch.empty(*positions.shape, width, dtype=torch.float64, device=positions.device)
    table[..., 0::2] = angles(positions, width).sin()
    table[..., 1::2] = angles(positions, width).cos()[..., : width // 2]
    return table


def rotate(heads: Tensor, positions: Tensor) -> Tensor:
    angle = angles(positions, heads.shape[-1])[:, None]
    first, second = heads.chunk(2, -1)
    rotated = first * angle.cos() - second * angle.sin(), first * angle.sin() + second * angle.cos()
    return torch.cat(rotated, -1).to(heads.dtype)


class Attention(nn.Module):
    def __init__(self, config: Config, cross: bool) -> None:
        super().__init__()
        self.config = config
        width = config.d_model
        kv_width = config.kv_heads * config.head_size
        self.sizes = width, kv_width, kv_width
        if cross:
            self.q = nn.Linear(width, width)
            self.kv = nn.Linear(width, 2 * kv_width)
        else:
            self.qkv = nn.Linear(width, sum(self.sizes))
        self.out = nn.Linear(width, width)

    def forward(
        self, x: Tensor, memory: Tensor | None, key_mask: Tensor, causal: bool = False, positions: Tensor | None = None
    ) -> Tensor:
        if memory is None:
            q, k, v = self.qkv(x).split(self.sizes, -1)
        else:
            q = self.q(x)
            k, v = self.kv(memory).chunk(2, -1)
        q, k, v = (part.unflatten(-1, (-1, self.config.head_size)).transpose(1, 2) for part in (q, k, v))
        if positions is not None and self.config.positions == "rotary":
            q = rotate(q, positions)
            k = rotate(k, positions)
        rate = self.config.attention_dropout if self.training else 0.0
        heads = ops.attention(q, k, v, key_mask=key_mask, causal=causal, dropout_p=rate)
        return self.out(heads.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.up = nn.Linear(config.d_model, config.d_ff)
        self.gate = nn.Linear(config.d_model, config.d_ff) if config.gated else None
        self.down = nn.Linear(config.d_ff, config.d_model)

    def forward(self, x: Tensor) -> Tensor:
        activation = ops.ACTIVATIONS[self.config.activation]
        hidden = activation(self.up(x)) if self.gate is None else activation(self.gate(x)) * self.up(x)
        return self.down(F.dropout(hidden, self.config.activation_dropout, self.training))


def _norm(config: Config) -> nn.Module:
    norm_class = nn.LayerNorm if config.norm == "layer" else nn.RMSNorm
    return norm_class(config.d_model, config.norm_eps)


class Layer(nn.Module):
    """Each norm is named after the sublayer that it follows, also where it is the next one's pre-norm."""

    def __init__(self, config: Config, attends_source: bool) -> None:
        super().__init__()
        self.config = config
        self.self_attention = Attention(config, cross=False)
        self.self_attention_norm = _norm(config)
        if attends_source:
            self.cross_attention = Attention(config, cross=True)
            self.cross_attention_norm = _norm(config)
        self.feed_forward = FeedForward(config)
        self.feed_forward_norm = _norm(config)

    def forward(
        self, x: Tensor, stream: Tensor, real: Tensor, positions: Tensor, causal: bool, source: tuple | None
    ) -> tuple[Tensor, Tensor]:
        x, stream = self._add(self.self_attention(x, None, real, causal, positions), stream, self.self_attention_norm)
        if source is not None:
            x, stream = self._add(self.cross_attention(x, *source), stream, self.cross_attention_norm)
        return self._add(self.feed_forward(x), stream, self.feed_forward_norm)

    def _add(self, update: Tensor, stream: Tensor, norm: nn.Module) -> tuple[Tensor, Tensor]:
        stream = stream + F.dropout(update, self.config.dropout, self.training)
        x = norm(stream)
        return x, stream if self.config.norm_first else x


class Stack(nn.Module):
    def __init__(self, config: Config, layer_count: int, attends_source: bool = False) -> None:
        super().__init__()
        self.config = config
        self.positions = nn.Embedding(config.max_positions, config.d_model) if config.positions == "learned" else None
        self.input_norm = _norm(config) if config.norm_first else nn.Identity()
        self.layers = nn.ModuleList(Layer(config, attends_source) for _ in range(layer_count))

    def forward(
        self,
        x: Tensor,
        real: Tensor,
        causal: bool = False,
        encoded: list[Tensor] | None = None,
        source_real: Tensor | None = None,
    ) -> list[Tensor]:
        """Returns every layer's output, with zeros for padding. Padding takes up no position."""
        config = self.config
        positions = (real.cumsum(1) - 1).clamp(min=0)
        if self.positions is not None:
            x = x + self.positions(positions)
        elif config.positions == "sinusoidal":
            x = x + sinusoids(positions, config.d_model).to(x.dtype)
        stream = F.dropout(x, config.dropout, self.training)
        x = self.input_norm(stream)
        outputs = []
        for index, layer in enumerate(self.layers):
            source = None
            if encoded is not None:
                attended = config.cross_attention_layers[index] if config.cross_attention_layers else -1
                source = encoded[attended], source_real
            x, stream = layer(x, stream, real, positions, causal, source)
            outputs.append(x * real[..., None])
        return outputs
