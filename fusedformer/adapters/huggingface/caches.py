"""An empty KV cache, which decoders make by default, even in training. Attention only has to fill it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function
from transformers import DynamicCache, EncoderDecoderCache

from fusedformer.adapters.observing.graph import Argument
from fusedformer.adapters.refusal import Refusal

Write = Callable[[Tensor, Tensor, bool, int], Any]  # keys, values, whether of cross-attention, the layer's index


def has_cross_attention(cache: Any) -> bool:
    """Raises a `Refusal` for a kind of cache that we cannot fill."""
    is_pair = type(cache) is EncoderDecoderCache
    parts = (cache.self_attention_cache, cache.cross_attention_cache) if is_pair else (cache,)
    if any(type(part) is not DynamicCache for part in parts):
        raise Refusal(f"it was given a {type(parts[0]).__name__}")
    return is_pair


def writer_of_empty(
    cache: Any, is_cross: bool, layer: int, dtypes: tuple[torch.dtype, torch.dtype]
) -> Callable[[Tensor, Tensor], None] | None:
    """None if the cache already holds keys of this layer."""
    if _part(cache, is_cross).get_seq_length(layer) or (is_cross and cache.is_updated.get(layer)):
        return None
    return lambda k, v: write(cache, k.to(dtypes[0]), v.to(dtypes[1]), is_cross, layer)


def write(cache: Any, k: Tensor, v: Tensor, is_cross: bool, layer: int) -> None:
    _part(cache, is_cross).update(k, v, layer)
    if is_cross:
        cache.is_updated[layer] = True


def _part(cache: Any, is_cross: bool) -> Any:
    if type(cache) is not EncoderDecoderCache:
        return cache
    return cache.cross_attention_cache if is_cross else cache.self_attention_cache


class _AlwaysEmpty(DynamicCache):
    def __init__(self, write: Write, is_cross: bool) -> None:
        super().__init__()
        self._write = write
        self._is_cross = is_cross

    def update(self, k: Tensor, v: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self._write(k, v, self._is_cross, layer_idx)
        return k, v


def stand_in(write: Write, has_cross_attention: bool) -> Any:
    """An empty cache, which hands what it is given to `write`."""
    if has_cross_attention:
        return EncoderDecoderCache(_AlwaysEmpty(write, False), _AlwaysEmpty(write, True))
    return _AlwaysEmpty(write, False)


def observed_cache(place: Argument, has_cross_attention: bool) -> Any:
    """Each write to it is an op of the observation, called `write_cache`."""

    def write_cache(*_: Any) -> None:
        pass

    def note(k: Tensor, v: Tensor, is_cross: bool, layer: int) -> None:
        handle_torch_function(write_cache, (k,), k, v, place, is_cross, layer)

    cache = stand_in(note, has_cross_attention)
    cache.observed_place = place
    return cache
