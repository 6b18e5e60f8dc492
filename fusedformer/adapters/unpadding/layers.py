"""The adapter of a layer in an unpadded stack."""

import contextlib
import dataclasses
import functools
import operator
import threading
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fusedformer._torch_compat import descendants, edit_count
from fusedformer.adapters.comparing import Example, find_mismatch, two_rows
from fusedformer.adapters.installing import Adapter, stock_class
from fusedformer.adapters.observing.signatures import Arguments, Signature, arguments_of, remember, signature_of
from fusedformer.adapters.observing.twins import is_recording, recorded_keys
from fusedformer.adapters.parts.describing import describe
from fusedformer.adapters.parts.layer import Sources
from fusedformer.adapters.refusal import Refusal
from fusedformer.adapters.unpadding.layer_call import Blocks, LayerCall, PackedBlocks, prepare_call, with_tokens
from fusedformer.adapters.unpadding.noting import NotedLayers, Precedent, precedent_of
from fusedformer.adapters.unpadding.packing import Packing, RunPadded
from fusedformer.adapters.unpadding.routes import Route
from fusedformer.adapters.unpadding.stack_plan import tokens_in
from fusedformer.ops.packing import HostTokens
from fusedformer.ops.support.precision import autocast_dtype

_TURN = "fusedformer_turn"


@dataclasses.dataclass
class _Known:
    """A layer in one state and one kind of call."""

    blocks: Blocks | None
    kind: str
    recorded: tuple[str, ...]  # see `Described`
    precedent: Precedent | None = None


KnownLayers = dict[Signature, dict[nn.Module, _Known]]
"""A stack keeps these if nothing can change a layer between the stack's guard and the layer's call.

Its observation ran the layers' code too, so it watches their globals as well.
"""


class _Lookup:
    """Finds layers among the known ones. Most are given the very arguments that the one before them was."""

    def __init__(self, known: KnownLayers) -> None:
        self._known = known
        self._facts: tuple[object, ...] = ()
        self._values: list[object] = []
        self._layers: dict[nn.Module, _Known] = {}

    def layers_for(self, given: Arguments, token_shape: torch.Size) -> dict[nn.Module, _Known]:
        x, *values = given.values()
        facts = *given, x.shape[-1], x.dtype, x.requires_grad, x.device, autocast_dtype(x), torch.is_grad_enabled()
        if facts != self._facts or not all(map(operator.is_, values, self._values)):
            self._facts = facts
            self._values = values
            self._layers = {}
            with contextlib.suppress(Refusal):  # arguments that have no signature
                signature = signature_of(given, 0, token_shape)
                self._layers = self._known.get(signature, self._layers)
                if not self._layers:
                    remember(self._known, signature, self._layers)
        return self._layers


class StackCall:
    """What the layers of one unpadded call share."""

    def __init__(
        self, packing: Packing, routes: dict[nn.Module, Route], known: KnownLayers | None = None, check: bool = False
    ) -> None:
        self.packing = packing
        self.routes = routes
        self.check = check
        self.calls_left: int | None = None  # of layers, if tokens stay packed between them
        self.noted: NotedLayers | None = None  # if a CUDA graph is to run them
        self._lookup = None if known is None else _Lookup(known)
        self._unpacked = WeakIdKeyDictionary()  # each with its count of edits

    def describe(self, module: nn.Module, given: Arguments) -> _Known:
        token_shape = self.packing.tokens.shape
        layers = {} if self._lookup is None else self._lookup.layers_for(given, token_shape)
        if module not in layers:
            blocks, _, kind, recorded = describe(PackedBlocks, module, given, token_shape)
            if not kind:
                recorded = recorded_keys(descendants(module))
            layers[module] = _Known(None if isinstance(blocks, Refusal) else blocks, kind, recorded)
        return layers[module]

    def unpack(self, rows: Tensor) -> Tensor:
        unpacked = self.packing.tokens.unpack(rows)
        self._unpacked[unpacked] = edit_count(unpacked)
        return unpacked

    def has_unpacked(self, tensor: Tensor) -> bool:
        """Whether this is a layer's result, which is known to have zeros at the padding still."""
        edits = self._unpacked.get(tensor)
        return edits is not None and edits == edit_count(tensor)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.call: StackCall | None = None


this_stack = _ThreadState()
"""Holds the call that is in progress."""


class Turn(NamedTuple):
    """A layer's share of an unpadded call. It travels as a keyword, so that checkpointing keeps it for backward."""

    stack: StackCall
    route: Route
    stays_packed: bool  # after this layer


@dataclasses.dataclass(frozen=True)
class PackedLayer(Adapter):
    """Runs on packed tokens if its stack says so, on any device and at any size."""

    def members(self, stock: Any) -> dict[str, Any]:
        def call(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            stack = None if torch.compiler.is_dynamo_compiling() else this_stack.call
            if stack is not None and layer in stack.routes:
                if stack.calls_left is not None:
                    stack.calls_left -= 1
                kwargs[_TURN] = Turn(stack, stack.routes[layer], bool(stack.calls_left))
            return stock.__call__(layer, *args, **kwargs)

        return {"__call__": call}

    def takes(self, module: nn.Module, x: Any) -> bool:
        return True

    def run(self, module: nn.Module, x: Tensor, arguments: dict[str, Any]) -> Any:
        turn: Turn | None = arguments.pop(_TURN, None)
        if turn is None:
            return None
        packing = turn.stack.packing
        tokens = packing.tokens
        if x.shape[:-1] not in (tokens.places.shape, tokens.shape):
            raise RunPadded("its layers are not given [batch, length, width]")
        given = arguments_of((x,), arguments)
        known = turn.stack.describe(module, given)
        if is_recording(known.recorded):
            raise RunPadded("something inside its layers is being recorded")
        if turn.stack.check and packing.has_masks:
            _compare_with_stock(module, known.kind, turn, given)

        sources = Sources(module, given, tokens.shape)
        call = prepare_call(module, turn.route, packing, given, known.blocks, sources)
        result = _run_or_note(call, x if x.dim() == 2 else tokens.pack(x), known, turn)
        rows = tokens_in(result)
        out = rows if turn.stays_packed else turn.stack.unpack(rows)
        return with_tokens(result, out) if call.blocks is None else sources.get(call.blocks.layer.result, out)


def _run_or_note(call: LayerCall, rows: Tensor, known: _Known, turn: Turn) -> Any:
    """Return what `call.run` does. While a graph is to run the layers, all but the last get stand-ins for tokens."""
    noted = turn.stack.noted
    if noted is None:
        return call.run(rows)
    if known.precedent is None:
        result = call.run(noted.catch_up(rows))
        known.precedent = precedent_of(call, result)
        return result
    stand_in = noted.note(call, rows, known.precedent)
    if stand_in is None:
        return call.run(noted.catch_up(rows))
    return with_tokens(known.precedent.result, stand_in if turn.stays_packed else noted.replay())


def _compare_with_stock(module: nn.Module, kind: str, turn: Turn, given: Arguments) -> None:
    x = given[0]
    kind = f"{kind or stock_class(module)} {autocast_dtype(x)} {sorted(turn.route.padded)}"
    mismatch = find_mismatch(module, kind, x, functools.partial(_example, turn, given))
    if mismatch is not None:
        raise RunPadded(f"{type(module).__name__} was tried on packed tokens, and {mismatch}")


def _example(turn: Turn, given: Arguments) -> Example:
    """The shortest sequence and the longest. The stock code finds noise in their padding, which must not matter."""
    packing = turn.stack.packing
    mask = packing.tokens.host_mask
    lengths = mask.sum(1)
    shortest = np.where(lengths == 0, lengths.max(), lengths).argmin()
    chosen = sorted({int(shortest), int(lengths.argmax())})
    x = given[0] if given[0].dim() == 3 else packing.tokens.unpack(given[0].detach())
    arguments = two_rows(given | {0: x}, chosen)
    tokens = HostTokens(mask[chosen], x.device)
    memory = None if packing.memory is None else HostTokens(packing.memory.host_mask[chosen], x.device)
    noise = torch.randn(arguments[0].shape, generator=torch.Generator().manual_seed(0), device="cpu").to(x)
    arguments[0] = torch.where(tokens.mask[..., None], arguments[0], noise)
    trial = StackCall(Packing(tokens, memory, packing.has_holes), {})
    return Example(arguments, tokens.mask, {_TURN: Turn(trial, turn.route, stays_packed=False)})
