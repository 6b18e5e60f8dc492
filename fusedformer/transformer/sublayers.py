"""From the model's sublayer modules to the values that the blocks run."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from fusedformer import _torch_compat
from fusedformer.ops.blocks import (
    AttentionSublayer,
    FeedForwardSublayer,
    Mlp,
    ProjectionLike,
    Residual,
    Step,
    read_norm,
    read_projection,
)
from fusedformer.ops.support.guard import is_patched, is_plain
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.context import Context


class Sublayers(NamedTuple):
    """A layer's sublayers as values."""

    self_attention: AttentionSublayer
    causal: bool
    feed_forward: FeedForwardSublayer
    cross_attention: AttentionSublayer | None = None
    cached_cross_attention: AttentionSublayer | None = None  # for keys and values that a KV cache holds already

    def steps(self, context: Context, memory: Tensor | None) -> list[Step]:
        steps = [context.self_attention_step(self.self_attention, self.causal)]
        cross_attention = self.cached_cross_attention if memory is None else self.cross_attention
        if cross_attention is not None:
            steps.append(context.cross_attention_step(cross_attention, memory))
        steps.append(context.feed_forward_step(self.feed_forward))
        return steps


class SublayerModule(nn.Module):
    """Holds a sublayer's projections. Its norm belongs to the layer. `dropout=False` overrides training mode."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config

    def reset_parameters(self) -> None:
        for projection in self.children():
            if isinstance(projection, nn.Linear):
                nn.init.xavier_uniform_(projection.weight)
                nn.init.zeros_(projection.bias)

    def attention_sublayer(
        self, qkv: Sequence[nn.Module | None], out: nn.Module, norm: nn.Module, dropout: bool
    ) -> AttentionSublayer:
        return AttentionSublayer(
            [None if module is None else _projection(module, dropout) for module in qkv],
            _projection(out, dropout),
            self.config.num_heads,
            self.config.kv_heads,
            self._residual(norm, dropout),
            attention_dropout_p=self._rate(self.config.attention_dropout, dropout),
        )

    def feed_forward_sublayer(
        self, up: nn.Module, gate: nn.Module | None, down: nn.Module, norm: nn.Module, dropout: bool
    ) -> FeedForwardSublayer:
        mlp = Mlp(
            _projection(up, dropout),
            _projection(down, dropout),
            self.config.activation,
            gate=None if gate is None else _projection(gate, dropout),
            dropout=self._rate(self.config.activation_dropout, dropout),
        )
        return FeedForwardSublayer(mlp, self._residual(norm, dropout))

    def _residual(self, norm: nn.Module, dropout: bool) -> Residual:
        rate = self._rate(self.config.dropout, dropout)
        return Residual(post_norm=read_norm(norm) or norm, dropout=rate, return_sum=self.config.norm_first)

    def _rate(self, rate: float, dropout: bool) -> float:
        return rate if self.training and dropout else 0.0


def _projection(module: nn.Module, dropout: bool) -> ProjectionLike:
    projection = read_projection(module)
    if projection is None:
        return module
    if projection.lora is None or dropout:
        return projection
    return projection._replace(lora=projection.lora._replace(dropout_p=0.0))


def runs_our_forward(module: nn.Module) -> bool:
    """Whether calling `module` runs a `forward` from `model.py`, and nothing else."""
    if is_patched(type(module).forward, "fusedformer.transformer.model"):
        return False
    return is_plain(module) and not _torch_compat.is_compiled(module)
