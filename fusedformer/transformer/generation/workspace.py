"""What `generate` works with. On a GPU it is kept for the next call, which then records nothing."""

import contextlib
import copy
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer import _torch_compat
from fusedformer.graphs import Graph
from fusedformer.ops.blocks import read_norm, read_projection
from fusedformer.ops.support.backends import use_kernels
from fusedformer.ops.support.guard import is_plain
from fusedformer.ops.support.precision import matmul_dtype
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.embedding import TokenEmbedding, is_lookup
from fusedformer.transformer.fingerprint import fingerprint
from fusedformer.transformer.generation.cache import Sizes
from fusedformer.transformer.generation.options import Options
from fusedformer.transformer.generation.state import State
from fusedformer.transformer.sublayers import runs_our_forward

if TYPE_CHECKING:
    from fusedformer.transformer.model import Stack, WithDecoder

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

    def __init__(self, model: "WithDecoder", as_built: bool, settings: object = None) -> None:
        weight = model.embedding.weight
        self.settings = settings
        self.is_graphed = settings is not None
        self.suits_cpu_decoder = as_built and weight.is_cpu and not use_kernels("generate", weight)
        self.banned = torch.zeros(weight.shape[0], dtype=torch.bool, device=weight.device)
        self.cast_decoder: Stack | None = None
        self.cast_output_weight: Tensor | None = None
        self._like = weight.new_empty(0, dtype=matmul_dtype(weight))
        self._buffers: dict[object, Buffers] = {}  # the most recently used last
        self._copies: list[Tensor] = []
        if as_built and self._like.dtype != weight.dtype:  # autocast would cast each weight again for each token
            self._copy_decoder(model)

    def _copy_decoder(self, model: "WithDecoder") -> None:
        weights = _matmul_weights(model)
        self._copies = [nn.Parameter(torch.empty_like(weight, dtype=self._like.dtype), False) for weight in weights]
        replacements: dict[int, Tensor] = {id(parameter): parameter for parameter in model.decoder.parameters()}
        replacements |= {id(weight): copied for weight, copied in zip(weights, self._copies, strict=True)}
        self.cast_decoder = copy.deepcopy(model.decoder, replacements)
        self.cast_output_weight = self._copies[0]

    def refresh_copies(self, model: "WithDecoder") -> None:
        """At every call, since nothing tells reliably whether a weight has changed."""
        if self._copies:
            _torch_compat.copy_each(self._copies, _matmul_weights(model))

    def rounded(self, sizes: Sizes) -> Sizes:
        """Return sizes that like calls share, so that they share a graph too."""
        if not self.is_graphed:
            return sizes
        sentences, beams, slots, source_slots = sizes
        if source_slots:
            source_slots = round_up(max(source_slots, _FEWEST_SLOTS))
        return Sizes(round_up(sentences), beams, round_up(max(slots, _FEWEST_SLOTS)), source_slots)

    def buffers(self, model: "WithDecoder", sizes: Sizes, options: Options) -> Buffers:
        """Return cleared buffers of at least these sizes."""
        sizes = self.rounded(sizes)
        key = sizes, options.of_a_step()
        buffers = self._buffers.pop(key, None)
        if buffers is None:
            state = State.empty(sizes, model.config, len(model.decoder.layers), self._like, options.do_sample)
            buffers = Buffers(state, {})
        buffers.state.clear(model.config.pad_id)
        if self.is_graphed:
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
    """Round up to 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, ..."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if 16 < count <= power * 3 // 4 else power


def _matmul_weights(model: "WithDecoder") -> list[Tensor]:
    projections = (module for module in model.decoder.modules() if isinstance(module, nn.Linear))
    return [model.embedding.weight, *(weight for projection in projections for weight in projection.parameters())]


def _is_as_built(module: nn.Module, config: TransformerConfig) -> bool:
    """Whether it runs no code of the user's, which a graph would skip and whose settings we would not know."""
    kind = type(module)
    if kind in (nn.Linear, nn.LayerNorm, nn.RMSNorm):
        return (read_projection(module) or read_norm(module)) is not None
    if isinstance(module, nn.Embedding):
        return is_lookup(module, nn.Embedding)
    has_own_config = vars(module).get("config", config) is not config and module.config != config
    return not has_own_config and (runs_our_forward(module) or (kind is nn.ModuleList and is_plain(module)))


_kept: weakref.WeakKeyDictionary[nn.Module, Workspace] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def workspace_for(model: "WithDecoder", options: Options) -> Iterator[Workspace]:
    """A call takes the kept workspace away while it runs, so a call from another thread makes its own."""
    device = model.embedding.weight.device
    modules = [*model.embedding.modules(), *model.decoder.modules()]
    as_built = is_lookup(model.embedding, TokenEmbedding)
    as_built = as_built and all(_is_as_built(module, model.config) for module in modules[1:])
    graphed = as_built and options.cuda_graph and device.type == "cuda"
    workspace = _kept.pop(model, None) if options.cuda_graph else None
    settings = None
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
