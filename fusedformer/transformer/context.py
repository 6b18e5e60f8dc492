"""What a layer is told about the call that it is part of."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedformer.ops.blocks import AttentionBatch, AttentionSublayer, FeedForwardSublayer, Step
from fusedformer.ops.dropout import draw_seeds
from fusedformer.transformer.batch import Batch
from fusedformer.transformer.saving import Pretrained

Outputs = dict[int, Tensor]  # of a stack's layers, by index; the last layer's is at -1


class Seeds(NamedTuple):
    """Of a layer's dropout masks. A block that is given none draws its own."""

    self_attention: Tensor | None = None
    cross_attention: Tensor | None = None
    feed_forward: Tensor | None = None


class Attend(NamedTuple):
    """Functions of [T, H, D] queries, keys and values that stand in for a layer's attention, as a KV cache does."""

    self_attention: Callable[..., Tensor] | None = None
    cross_attention: Callable[..., Tensor] | None = None


class AttentionBatches(NamedTuple):
    """All layers of a stack share these, so each is checked once."""

    causal: AttentionBatch
    bidirectional: AttentionBatch
    cross: AttentionBatch

    @classmethod
    def of(
        cls, batch: Batch, source: Batch | None, memory: Tensor | None, rope: tuple[Tensor, Tensor] | None
    ) -> "AttentionBatches":
        offsets = batch.kernel_offsets
        longest = batch.max_length
        return cls(
            AttentionBatch(cu_seqlens=offsets, max_seqlen=longest, rope=rope, causal=True),
            AttentionBatch(cu_seqlens=offsets, max_seqlen=longest, rope=rope),
            AttentionBatch(
                cu_seqlens=offsets,
                max_seqlen=longest,
                memory=memory,
                memory_cu_seqlens=None if source is None else source.kernel_offsets,
                memory_max_seqlen=None if source is None else source.max_length,
            ),
        )


class Context(NamedTuple):
    """Layers do not know their index, so that they can be copied, moved, and compiled once for all."""

    batch: Batch
    source: Batch | None = None  # the encoder's batch, for cross-attention
    dropout: bool = True  # False overrides training mode, which other threads may rely on
    # Set by the stack:
    attention: AttentionBatches | None = None
    seeds: Seeds = Seeds()
    attend: Attend = Attend()

    def self_attention_step(self, sublayer: AttentionSublayer, causal: bool) -> Step:
        assert self.attention is not None
        batch = self.attention.causal if causal else self.attention.bidirectional
        if self.attend.self_attention is not None:
            batch = AttentionBatch(attend=self.attend.self_attention, rope=batch.rope)
        return Step(sublayer, batch, self.seeds.self_attention)

    def cross_attention_step(self, sublayer: AttentionSublayer, memory: Tensor | None) -> Step:
        assert self.attention is not None
        if self.attend.cross_attention is None:
            batch = self.attention.cross.with_memory(memory)
        else:
            batch = AttentionBatch(attend=self.attend.cross_attention, memory=memory)
        return Step(sublayer, batch, self.seeds.cross_attention)

    def feed_forward_step(self, sublayer: FeedForwardSublayer) -> Step:
        return Step(sublayer, None, self.seeds.feed_forward)


class ModelSeeds(NamedTuple):
    source: Tensor | None = None  # for the embeddings
    target: Tensor | None = None
    encoder: list[Seeds] | None = None
    decoder: list[Seeds] | None = None


def draw_seeds_for(model: Pretrained) -> ModelSeeds:
    """Return every dropout seed of a forward pass, in one launch."""
    config = model.config
    if not (model.training and (config.dropout or config.attention_dropout or config.activation_dropout)):
        return ModelSeeds()
    layer_counts = [len(getattr(model, name).layers) if hasattr(model, name) else 0 for name in ("encoder", "decoder")]
    per_layer = len(Seeds._fields)
    source, target, *rest = draw_seeds(2 + sum(layer_counts) * per_layer, model.embedding.weight.device).unbind()
    layers = [Seeds(*rest[start : start + per_layer]) for start in range(0, len(rest), per_layer)]
    return ModelSeeds(source, target, layers[: layer_counts[0]], layers[layer_counts[0] :])


@contextlib.contextmanager
def inferring(model: nn.Module) -> Iterator[None]:
    """No gradients, and no dropout in the modules that a user has added, such as LoRA's. For this thread only."""
    drops = any(module.training and isinstance(module, nn.Dropout) for module in model.modules())
    with torch.no_grad(), _NoDropout() if drops else contextlib.nullcontext():
        yield


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is F.dropout else function(*args, **(kwargs or {}))
