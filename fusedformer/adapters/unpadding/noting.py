"""For a CUDA graph, each layer only notes its call and hands on a stand-in. The last one then replays them all."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.adapters.cuda_graphs.stack import StackGraphs
from fusedformer.adapters.observing.graph import map_leaves
from fusedformer.adapters.refusal import Refusal
from fusedformer.adapters.unpadding.layer_call import LayerCall, PackedBlocks
from fusedformer.adapters.unpadding.packing import Packing, Visibility
from fusedformer.adapters.unpadding.stack_plan import StackPlan, tokens_in
from fusedformer.ops.blocks import AttentionBatch
from fusedformer.ops.packing import HostTokens

_CONSTANTS = type(None), bool, int, float, str
_RECORDS = AttentionBatch, Packing, HostTokens
_BATCH_FIELDS = [field.name for field in dataclasses.fields(AttentionBatch) if not field.name.startswith("_")]


class _NoGraph(Refusal):
    """No graph can hold this call of a layer. It can still run packed."""


@dataclasses.dataclass(frozen=True, eq=False)
class Precedent:
    """What an eager call of a layer has shown, for the later ones of its kind."""

    dtype: torch.dtype  # of the tokens that it returns
    requires_grad: bool
    result: Any  # with None for each of its items
    has_extras: bool  # beside the tokens
    masks: tuple[tuple[int | str, bool], ...]  # the arguments that were read as masks, and if for cross-attention
    has_cache: bool
    ran_own_code: bool


def precedent_of(call: LayerCall, result: Any) -> Precedent:
    rows = tokens_in(result)
    masks = [
        (name, is_cross)
        for name, value in call.given.items()
        for is_cross in (False, True)
        if call.packing.has_read(value, is_cross)
    ]
    blank = map_leaves(lambda _: None, result)
    has_extras = result is not rows and any(extra is not None for extra in result[1:])
    has_cache = any(hasattr(value, "get_seq_length") for value in call.given.values())
    return Precedent(rows.dtype, rows.requires_grad, blank, has_extras, tuple(masks), has_cache, call.blocks is None)


class _OwnOperands(NamedTuple):
    """What a layer's own code reads. A graph cannot read masks, so they have been read already."""

    packing: Packing
    given: dict[int | str, Any]
    readings: tuple[tuple[int | str, bool, Visibility | None], ...]


class NotedLayers:
    """The layers of one call of a stack."""

    def __init__(self, graphs: StackGraphs, plan: StackPlan, check: bool) -> None:
        self._graphs = graphs
        self._reads_extras = plan.reads_extras
        self._precedents: list[Precedent] = []
        self._check = check
        self._calls: list[LayerCall] = []
        self._own: list[_OwnOperands | None] = []
        self._inputs = _Inputs()
        self._layouts: list[Hashable] = []
        self._has_caught_up = False

    def note(self, call: LayerCall, rows: Tensor, precedent: Precedent) -> Tensor | None:
        """Return a stand-in for the call's tokens, or None if the caller must catch up and run it."""
        if self._has_caught_up:
            return None
        if not self._calls:
            self._inputs.add(rows)
        try:
            self._check_precedent(call, precedent)
            own = _own_operands(call, precedent) if call.runs_own_code else None
            layout = self._inputs.add((call.batches, own))
        except _NoGraph as refusal:
            self._graphs.log_eager(str(refusal))
            return None
        self._calls.append(call)
        self._own.append(own)
        self._layouts.append(layout)
        self._precedents.append(precedent)
        if rows.dtype == precedent.dtype and rows.requires_grad == precedent.requires_grad:
            return rows
        return torch.empty_like(rows, dtype=precedent.dtype, requires_grad=precedent.requires_grad)

    def _check_precedent(self, call: LayerCall, precedent: Precedent) -> None:
        if precedent.has_cache:
            raise _NoGraph("it fills a KV cache; pass use_cache=False")
        if precedent.ran_own_code != (call.blocks is None):
            raise _NoGraph("its layers take another route from call to call")
        if precedent.has_extras and self._reads_extras:
            raise _NoGraph("its layers return more than their tokens")

    def replay(self) -> Tensor:
        """Return the tokens of the last layer, from a graph if there is one."""
        layers = [call.module for call in self._calls]
        tensors = self._inputs.tensors
        out = self._graphs.replay(self._run_on, layers, self._precedents, tensors, tuple(self._layouts), self._check)
        return self.catch_up(tensors[0]) if out is None else out

    def catch_up(self, rows: Tensor) -> Tensor:
        """Run the noted layers eagerly, and note no more. Return the tokens for which `rows` stands in."""
        if self._calls and not self._has_caught_up:
            rows = self._inputs.tensors[0]
            for call in self._calls:
                rows = tokens_in(call.run(rows))
        self._has_caught_up = True
        return rows

    def _run_on(self, layers: Sequence[nn.Module], tensors: Sequence[Tensor]) -> Tensor:
        """The noted calls, with copies of their layers and other tensors."""
        replace = _Replacer(self._inputs, tensors)
        rows = tensors[0]
        for call, own, layer in zip(self._calls, self._own, layers, strict=True):
            blocks = None if call.blocks is None else PackedBlocks.bind(layer, call.blocks.plan)
            call = call._replace(module=layer, blocks=blocks, batches=replace(call.batches))
            if own is not None:
                call = call._replace(packing=replace(own.packing), given={0: rows} | replace(own.given))
                for name, is_cross, visibility in own.readings:
                    call.packing.assume(call.given[name], is_cross, visibility)
            rows = tokens_in(call.run(rows))
        return rows


def _own_operands(call: LayerCall, precedent: Precedent) -> _OwnOperands:
    packing = call.packing
    packing.require_masks()
    given = {name: value for name, value in call.given.items() if name != 0}
    readings = [(name, is_cross, packing.read_mask(given[name], is_cross)) for name, is_cross in precedent.masks]
    return _OwnOperands(packing, given, tuple(readings))


class _Inputs:
    """The tensors among the layers' operands. What several layers share counts once."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.places: dict[int, int] = {}  # in `tensors`, by id
        self._layouts: dict[object, Hashable] = {}

    def add(self, value: Any) -> Hashable:
        """Return all that a graph depends on in `value`, but for its tensors' shapes and values."""
        if isinstance(value, _CONSTANTS):
            return value
        if isinstance(value, (tuple, list)):
            return tuple(map(self.add, value))
        if isinstance(value, _RECORDS):
            if value not in self._layouts:
                self._layouts[value] = self.add(_fields_of(value))
            return self._layouts[value]
        if isinstance(value, dict):
            return tuple([(name, self.add(item)) for name, item in value.items()])
        if not isinstance(value, Tensor):
            raise _NoGraph(f"its layers are given a {type(value).__name__}")
        if id(value) not in self.places:
            self.places[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return Tensor, self.places[id(value)]


class _Replacer:
    """Gives operands other tensors. A batch keeps what it derives from its own, so each is made anew, once."""

    def __init__(self, inputs: _Inputs, tensors: Sequence[Tensor]) -> None:
        self._places = inputs.places
        self._tensors = tensors
        self._made: dict[object, object] = {}

    def __call__(self, operands: Any) -> Any:
        return map_leaves(self._replace, operands)

    def _replace(self, value: object) -> object:
        if isinstance(value, Tensor):
            return self._tensors[self._places[id(value)]]
        if not isinstance(value, _RECORDS):
            return value
        if value not in self._made:
            cls: Any = _StaticTokens if isinstance(value, HostTokens) else type(value)
            self._made[value] = cls(**self(_fields_of(value)))
        return self._made[value]


def _fields_of(value: AttentionBatch | Packing | HostTokens) -> dict[str, Any]:
    """Return the arguments that make another like it."""
    if isinstance(value, AttentionBatch):
        if value.attend is not None:
            raise _NoGraph("its attention needs the padded batch")
        return {name: field for name in _BATCH_FIELDS if (field := getattr(value, name)) is not None}
    if isinstance(value, Packing):
        return {"tokens": value.tokens, "memory": value.memory, "has_holes": value.has_holes}
    return {
        "mask": value.mask,
        "places": value.places,
        "cu_seqlens": value.cu_seqlens,
        "max_seqlen": value.max_seqlen,
        "is_full": value.count == value.shape.numel(),
    }


class _StaticTokens(HostTokens):
    """They know on the device alone how many of their rows are real."""

    def __init__(self, mask: Tensor, places: Tensor, cu_seqlens: Tensor, max_seqlen: int, is_full: bool) -> None:
        self.shape = mask.shape
        self.mask = mask
        self.places = places
        self.cu_seqlens = cu_seqlens
        self.max_seqlen = max_seqlen
        self.count = mask.numel() if is_full else 0  # it is only compared with the size of the batch
        is_real = torch.arange(len(places), device=places.device) < cu_seqlens[-1]
        self._targets = torch.where(is_real, places, mask.numel())  # filler goes to a spare row

    def unpack(self, rows: Tensor) -> Tensor:
        padded = rows.new_zeros(self.shape.numel() + 1, *rows.shape[1:])
        return padded.index_copy_(0, self._targets, rows)[:-1].unflatten(0, self.shape)
