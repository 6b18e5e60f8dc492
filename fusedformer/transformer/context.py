"""What a layer is told about the call that it is part of."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedformer.ops.dropout import draw_seeds
from fusedformer.transformer.batch import Batch


class Seeds(NamedTuple):
    """Of a layer's dropout masks. A block that is given none draws its own."""

    self_attention: Tensor | None = None
    cross_attention: Tensor | None = None
    feed_forward: Tensor | None = None


class Attend(NamedTuple):
    """Functions of [T, H, D] queries, keys and values that stand in for a layer's attention, as a KV cache does."""

    self_attention: Callable[..., Tensor] | None = None
    cross_attention: Callable[..., Tensor] | None = None


class Context(NamedTuple):
    batch: Batch
    source: Batch | None = None  # the encoder's batch, for cross-attention
    dropout: bool = True  # False overrides training mode, which other threads may rely on
    # A layer's own:
    rope: tuple[Tensor, Tensor] | None = None
    seeds: Seeds = Seeds()
    attend: Attend = Attend()

    def for_layer(
        self,
        index: int,
        rope: tuple[Tensor, Tensor] | None,
        seeds: Sequence[Seeds] | None,
        attend: Sequence[Attend] | None,
    ) -> "Context":
        """Layers do not know their index, so that they can be copied, moved, and compiled once for all."""
        own_seeds, own_attend = seeds[index] if seeds else self.seeds, attend[index] if attend else self.attend
        return Context(self.batch, self.source, self.dropout, rope, own_seeds, own_attend)


class ModelSeeds(NamedTuple):
    source: Tensor | None = None  # for the embeddings
    target: Tensor | None = None
    encoder: list[Seeds] | None = None
    decoder: list[Seeds] | None = None


def draw_seeds_for(model: Any) -> ModelSeeds:
    """Every dropout seed of a forward pass, in one launch."""
    config = model.config
    if not (model.training and (config.dropout or config.attention_dropout or config.activation_dropout)):
        return ModelSeeds()
    depths = [len(getattr(model, name).layers) if hasattr(model, name) else 0 for name in ("encoder", "decoder")]
    per_layer = len(Seeds._fields)
    source, target, *rest = draw_seeds(2 + sum(depths) * per_layer, model.embedding.weight.device).unbind()
    layers = [Seeds(*rest[start : start + per_layer]) for start in range(0, len(rest), per_layer)]
    return ModelSeeds(source, target, layers[: depths[0]], layers[depths[0] :])


@contextlib.contextmanager
def inferring(model: nn.Module) -> Iterator[None]:
    """No gradients, and no dropout in the modules that a user has added, such as LoRA's. For this thread only."""
    drops = any(module.training and isinstance(module, nn.Dropout) for module in model.modules())
    with torch.no_grad(), _NoDropout() if drops else contextlib.nullcontext():
        yield


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is F.dropout else function(*args, **(kwargs or {}))
