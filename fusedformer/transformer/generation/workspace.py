"""What `generate` works with. On a GPU it is kept for the next call, which then records nothing."""

import contextlib
import copy
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer import _torch_compat
from fusedformer.graphs import Graph
from fusedformer.ops.support.backends import use_kernels
from fusedformer.ops.support.modules import is_plain, read_linear, read_norm
from fusedformer.ops.support.precision import cast, matmul_dtype
from fusedformer.ops.torch_path import decoding
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.embedding import TokenEmbedding, is_lookup
from fusedformer.transformer.fingerprint import fingerprint
from fusedformer.transformer.generation.cache import Sizes
from fusedformer.transformer.generation.options import Options
from fusedformer.transformer.generation.state import State

_MOST_KEPT_STATES = 8
_KEPT_SHARE_OF_MEMORY = 1 / 16
_FEWEST_SLOTS = 64


class Buffers(NamedTuple):
    state: State
    graphs: dict[int, Graph]  # of a step, by how many of the state's sentences it serves

    @property
    def bytes(self) -> int:
        of_state = sum(tensor.nbytes for tensor in self.state.tensors())
        return of_state + sum(graph.reserved_bytes for graph in self.graphs.values())


class Workspace:
    """A model's decoder in the dtype of its matmuls, and buffers of several sizes. It holds no reference to the model.

    Args:
        as_built: no module of the decoder has been replaced, wrapped or given a hook.
        settings: all that its graphs have built in, or None if it records none.
    """

    def __init__(self, model: Any, as_built: bool, settings: object = None) -> None:
        self.as_built, self.settings = as_built, settings
        weight = model.embedding.weight
        self._like = weight.new_empty(0, dtype=matmul_dtype(weight))
        self._buffers: dict[object, Buffers] = {}  # the most recently used last
        self._copies: list[Tensor] = []
        self.banned = torch.zeros(weight.shape[0], dtype=torch.bool, device=weight.device)
        self.cast_decoder: nn.Module | None = None
        self.cast_output_weight: Tensor | None = None
        self.cpu_weights: decoding.Decoder | None = None
        if as_built and weight.is_cpu and not use_kernels("generate", weight):
            self.cpu_weights = _read_weights(model.decoder, weight, self._like.dtype)
            self.cast_output_weight = weight.to(self._like.dtype)
        elif as_built and self._like.dtype != weight.dtype:  # autocast would cast each weight again for each token
            self._copy_decoder(model)

    @property
    def graphed(self) -> bool:
        return self.settings is not None

    def _copy_decoder(self, model: Any) -> None:
        weights = _matmul_weights(model)
        self._copies = [nn.Parameter(torch.empty_like(weight, dtype=self._like.dtype), False) for weight in weights]
        replacements = {id(parameter): parameter for parameter in model.decoder.parameters()}
        replacements |= {id(weight): copied for weight, copied in zip(weights, self._copies, strict=True)}
        self.cast_decoder, self.cast_output_weight = copy.deepcopy(model.decoder, replacements), self._copies[0]

    def refresh_copies(self, model: Any) -> None:
        """At every call, since nothing tells reliably whether a weight has changed."""
        if self._copies:
            _torch_compat.copy_each(self._copies, _matmul_weights(model))

    def rounded(self, sizes: Sizes) -> Sizes:
        """So that calls of like sizes share a graph."""
        if not self.graphed:
            return sizes
        sentences, beams, slots, source_slots = sizes
        slots, source_slots = (count and round_up(max(count, _FEWEST_SLOTS)) for count in (slots, source_slots))
        return Sizes(round_up(sentences), beams, slots, source_slots)

    def buffers(self, model: Any, sizes: Sizes, options: Options) -> Buffers:
        """Cleared, and of at least these sizes."""
        sizes = self.rounded(sizes)
        key = sizes, options.of_a_step()
        buffers = self._buffers.pop(key, None)
        if buffers is None:
            state = State.empty(sizes, model.config, len(model.decoder.layers), self._like, options.do_sample)
            buffers = Buffers(state, {})
        buffers.state.clear(model.config.pad_id)
        if self.graphed:
            self.trim()
            self._buffers[key] = buffers
        return buffers

    def trim(self) -> bool:
        """Drop the least recently used buffers until the rest are within the bounds. Says whether any are left."""
        room = torch.cuda.get_device_properties(self._like.device).total_memory * _KEPT_SHARE_OF_MEMORY
        room -= sum(copied.nbytes for copied in self._copies)
        while self._buffers and (
            len(self._buffers) > _MOST_KEPT_STATES or sum(buffers.bytes for buffers in self._buffers.values()) > room
        ):
            del self._buffers[next(iter(self._buffers))]
        return bool(self._buffers)


def round_up(count: int) -> int:
    """To 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, ..."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if 16 < count <= power * 3 // 4 else power


def _matmul_weights(model: Any) -> list[Tensor]:
    projections = (module for module in model.decoder.modules() if isinstance(module, nn.Linear))
    return [model.embedding.weight, *(weight for projection in projections for weight in projection.parameters())]


def _is_as_built(module: nn.Module, config: TransformerConfig) -> bool:
    """Whether it runs no code of the user's, which a graph would skip and whose settings we would not know."""
    kind = type(module)
    if kind in (nn.Linear, nn.LayerNorm, nn.RMSNorm):
        return (read_linear(module) or read_norm(module)) is not None
    if isinstance(module, nn.Embedding):
        return is_lookup(module, nn.Embedding)
    defined_in = getattr(kind.forward, "__globals__", {}).get("__name__", "")  # also shows a patch on the class
    is_known = kind is nn.ModuleList or defined_in == "fusedformer.transformer.model"
    has_own_config = vars(module).get("config", config) is not config and module.config != config
    return is_known and not has_own_config and is_plain(module) and not _torch_compat.is_compiled(module)


def _read_weights(decoder: Any, embedding: Tensor, dtype: torch.dtype) -> decoding.Decoder:
    """Of a decoder that is as built."""
    norm: Any = read_norm

    def linear(projection: Any) -> Any:
        tensors: Any = read_linear(projection)
        return tensors and tensors._make([cast(tensor, dtype) for tensor in tensors])

    def of_layer(layer: Any) -> decoding.Layer:
        own, mlp, cross = layer.self_attention, layer.feed_forward, None
        if layer.attends_source:
            q, kv, out = map(linear, (layer.cross_attention.q, layer.cross_attention.kv, layer.cross_attention.out))
            cross = decoding.Attention(q, out, norm(layer.cross_attention_norm), kv)
        return decoding.Layer(
            decoding.Attention(linear(own.qkv), linear(own.out), norm(layer.self_attention_norm)),
            cross,
            decoding.FeedForward(linear(mlp.up), linear(mlp.gate), linear(mlp.down), norm(layer.feed_forward_norm)),
        )

    config, layers = decoder.config, [of_layer(layer) for layer in decoder.layers]
    return decoding.Decoder(embedding, norm(decoder.input_norm), layers, config.num_heads, config.activation)


_kept: weakref.WeakKeyDictionary[nn.Module, Workspace] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def workspace_for(model: Any, options: Options) -> Iterator[Workspace]:
    """A call takes the kept workspace away while it runs, so a call from another thread makes its own."""
    modules, device = [*model.embedding.modules(), *model.decoder.modules()], model.embedding.weight.device
    settings, as_built = None, is_lookup(model.embedding, TokenEmbedding)
    as_built = as_built and all(_is_as_built(module, model.config) for module in modules[1:])
    graphed = as_built and options.cuda_graph and device.type == "cuda"
    workspace = _kept.pop(model, None) if options.cuda_graph else None
    if graphed:
        settings = fingerprint(modules, device, modes=False), matmul_dtype(model.embedding.weight)
    # What outlives the call must not be an inference tensor. Elsewhere that mode saves host time.
    with torch.inference_mode(not graphed) if as_built else contextlib.nullcontext(), torch.no_grad():
        if workspace is None or workspace.settings != settings:
            workspace = Workspace(model, as_built, settings)
        workspace.refresh_copies(model)
        yield workspace
    if graphed and workspace.trim():
        _kept[model] = workspace


def release(model: nn.Module) -> None:
    _kept.pop(model, None)
