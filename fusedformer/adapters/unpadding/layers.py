"""The adapter of a layer in an unpadded stack."""

import dataclasses
import functools
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer._torch_compat import descendants
from fusedformer.adapters.comparing import Example, find_mismatch, two_rows
from fusedformer.adapters.installing import Adapter, stock_class
from fusedformer.adapters.observing.signatures import Arguments, Signature, arguments_of, remember, signature_of
from fusedformer.adapters.observing.twins import is_recording, recorded_keys
from fusedformer.adapters.parts.describing import Described, describe
from fusedformer.adapters.parts.layer import Sources
from fusedformer.adapters.refusal import Refusal
from fusedformer.adapters.unpadding.layer_call import LayerCall, PackedBlocks, prepare_call, with_tokens
from fusedformer.adapters.unpadding.noting import NotedLayers, Precedent, precedent_of
from fusedformer.adapters.unpadding.packing import Packing, RunPadded
from fusedformer.adapters.unpadding.routes import Route
from fusedformer.adapters.unpadding.stack_plan import tokens_in
from fusedformer.ops.packing import Tokens
from fusedformer.ops.support.precision import autocast_dtype

_TURN = "fusedformer_turn"


@dataclasses.dataclass
class _Known:
    """A layer in one state and one kind of call."""

    described: Described
    precedent: Precedent | None = None


class StackLayer:
    """A layer, in one state of its stack."""

    def __init__(self, route: Route, is_guarded: bool) -> None:
        """`is_guarded`: nothing can change it between the stack's guard and its own call, so it needs no guard."""
        self.route = route
        self._known: dict[Signature, _Known] | None = {} if is_guarded else None

    def known_for(self, module: nn.Module, given: Arguments, token_shape: torch.Size) -> _Known:
        if self._known is None:
            return _Known(_describe(module, given, token_shape))
        try:
            signature = signature_of(given, 0, token_shape)
        except Refusal:
            return _Known(_describe(module, given, token_shape))
        known = self._known.get(signature)
        if known is None or not known.described.watched.holds():
            known = _Known(_describe(module, given, token_shape))
            remember(self._known, signature, known)
        return known


@dataclasses.dataclass(eq=False)
class StackCall:
    """What the layers of one unpadded call share."""

    packing: Packing
    layers: dict[nn.Module, StackLayer]
    check: bool = False
    calls_left: int | None = None  # of layers, if tokens stay packed between them
    wants_graph: bool = False
    noted: NotedLayers | None = None  # for as long as that graph is in prospect


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.call: StackCall | None = None


this_stack = _ThreadState()
"""Holds the call that is in progress."""


class Turn(NamedTuple):
    """A layer's share of an unpadded call. It travels as a keyword, so that checkpointing keeps it for backward."""

    stack: StackCall
    layer: StackLayer
    stays_packed: bool  # after this layer


@dataclasses.dataclass(frozen=True)
class PackedLayer(Adapter):
    """Runs on packed tokens if its stack says so, on any device and at any size."""

    def members(self, stock: Any) -> dict[str, Any]:
        def call(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            stack = None if torch.compiler.is_dynamo_compiling() else this_stack.call
            if stack is not None and layer in stack.layers:
                if stack.calls_left is not None:
                    stack.calls_left -= 1
                kwargs[_TURN] = Turn(stack, stack.layers[layer], bool(stack.calls_left))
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
        known = turn.layer.known_for(module, given, tokens.shape)
        blocks, _, kind, recorded = known.described
        if is_recording(recorded):
            raise RunPadded("something inside its layers is being recorded")
        if turn.stack.check and packing.has_masks:
            _compare_with_stock(module, kind, turn, given)

        sources = Sources(module, given, tokens.shape)
        blocks = None if isinstance(blocks, Refusal) else blocks
        call = prepare_call(module, turn.layer.route, packing, given, blocks, sources)
        result = _run_or_note(call, x if x.dim() == 2 else tokens.pack(x), known, turn)
        rows = tokens_in(result)
        out = rows if turn.stays_packed else tokens.unpack(rows)
        return with_tokens(result, out) if call.blocks is None else sources.get(call.blocks.layer.result, out)


def _describe(module: nn.Module, given: Arguments, token_shape: torch.Size) -> Described:
    described = describe(PackedBlocks, module, given, token_shape)
    return described if described.kind else described._replace(recorded=recorded_keys(descendants(module)))


def _run_or_note(call: LayerCall, rows: Tensor, known: _Known, turn: Turn) -> Any:
    """Return what `call.run` does. While a graph is to run the layers, all but the last get stand-ins for tokens."""
    noted = turn.stack.noted
    if noted is not None:
        reason = None
        if known.precedent is not None:
            try:
                stand_in = noted.note(call, rows, known.precedent)
            except RunPadded:
                raise
            except Refusal as refusal:
                reason = str(refusal)
            else:
                return with_tokens(known.precedent.result, stand_in if turn.stays_packed else noted.replay())
        turn.stack.noted = None
        rows = noted.catch_up(rows, reason)
    result = call.run(rows)
    if known.precedent is None and turn.stack.wants_graph:
        known.precedent = precedent_of(call, result)
    return result


def _compare_with_stock(module: nn.Module, kind: str, turn: Turn, given: Arguments) -> None:
    x = given[0]
    kind = f"{kind or stock_class(module)} {autocast_dtype(x)} {sorted(turn.layer.route.padded)}"
    mismatch = find_mismatch(module, kind, x, functools.partial(_example, turn, given))
    if mismatch is not None:
        raise RunPadded(f"{type(module).__name__} was tried on packed tokens, and {mismatch}")


def _example(turn: Turn, given: Arguments) -> Example:
    """The shortest sequence and the longest. The stock code finds noise in their padding, which must not matter."""
    packing = turn.stack.packing
    mask = packing.tokens.mask.cpu()
    lengths = mask.sum(1)
    shortest = lengths.masked_fill(lengths == 0, lengths.max()).argmin()
    chosen = sorted({int(shortest), int(lengths.argmax())})
    x = given[0] if given[0].dim() == 3 else packing.tokens.unpack(given[0].detach())
    arguments = two_rows(given | {0: x}, chosen)
    tokens = Tokens(mask[chosen], x.device)
    memory = None if packing.memory is None else Tokens(packing.memory.mask.cpu()[chosen], x.device)
    noise = torch.randn(arguments[0].shape, generator=torch.Generator().manual_seed(0), device="cpu").to(x)
    arguments[0] = torch.where(tokens.mask[..., None], arguments[0], noise)
    trial = StackCall(Packing(tokens, memory, packing.has_holes), {})
    layer = StackLayer(turn.layer.route, is_guarded=False)
    return Example(arguments, tokens.mask, {_TURN: Turn(trial, layer, stays_packed=False)})
