"""Which graph serves a stack's call, and when its layers run eagerly."""

import dataclasses
import math
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fusedformer import _torch_compat, graphs
from fusedformer.adapters.cuda_graphs.capture import Capture, Rehearsal, RunLayers, Work
from fusedformer.adapters.cuda_graphs.lanes import Lane, Replay, Replayed, Ticket
from fusedformer.adapters.cuda_graphs.weights import Weights
from fusedformer.adapters.refusal import Refusal
from fusedformer.log import log_once
from fusedformer.ops.support.backends import forced_backend

MEMORY_SHARE = 0.25  # of a card's memory, for the graphs of all stacks on it
MOST_LANES = 4  # forward passes that wait for their backward: a triplet loss has three
MOST_CAPTURES = 128  # in one lane
_MOST_KEYS_SEEN = 4096

_stacks: weakref.WeakKeyDictionary[nn.Module, "StackGraphs"] = weakref.WeakKeyDictionary()


def graphs_of(stack: nn.Module) -> "StackGraphs":
    """They are no attribute of the stack, so that its copies, replicas and pickles start with none."""
    if stack not in _stacks:
        _stacks[stack] = StackGraphs(type(stack).__name__)
    return _stacks[stack]


def free_graphs(stack: nn.Module) -> None:
    _stacks.pop(stack, None)


@dataclasses.dataclass(eq=False)
class _State:
    """The layers, for as long as the guard finds them unchanged."""

    trained: list[Tensor]
    failure: str | None = None
    fewest_rows_too_many: float = math.inf  # for the memory budget


class _Key(NamedTuple):
    """All that a graph depends on."""

    state: _State
    constants: Hashable
    settings: Hashable
    inputs: tuple[tuple[torch.Size, torch.dtype, bool], ...]


class StackGraphs:
    """A call runs eagerly when its kind is first seen. The second time it is captured, and from then on replayed."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._forget(Weights(()))

    def _forget(self, weights: Weights) -> None:
        self.lanes: list[Lane[_Key]] = []
        self._weights = weights
        self._states: dict[tuple[weakref.ref[object], ...], _State] = {}  # by their descriptions
        self._seen: set[_Key] = set()
        self._stream: int | None = None

    def replay(
        self,
        run: RunLayers,
        layers: Sequence[nn.Module],
        descriptions: Sequence[object],
        inputs: Sequence[Tensor],
        constants: Hashable,
        check: bool,
    ) -> Tensor | None:
        """Return `run(layers, inputs)` from a graph, or None if the caller must run it.

        Args:
            descriptions: what the guard holds for each layer. Another object means that the layer has changed.
            inputs: the first is the packed tokens.
            constants: all else that `run` depends on.
            check: compare a new graph's first replay with eager code.
        """
        try:
            state = self._state_of(layers, descriptions)
            self._check_call(state, inputs)
            key = _Key(state, constants, _settings(), tuple([(x.shape, x.dtype, x.requires_grad) for x in inputs]))
            if self._is_new(key):
                return None
            ticket = Ticket()
            lane = self._take_lane(ticket, inputs[0].device)
            trained = state.trained if torch.is_grad_enabled() else []
            capture = lane.captures.get(key)
            if capture is None:
                capture = lane.captures[key] = self._capture(lane, state, Work(run, layers, trained, inputs), check)
        except Refusal as refusal:
            self.log_eager(str(refusal))
            return None
        if capture.has_backward:
            return Replay.apply(Replayed(lane, ticket, capture, trained), *inputs, *trained)
        with lane.lock:
            return capture.forward(inputs)

    def log_eager(self, reason: str) -> None:
        log_once(f"swap: {self._name} runs some calls without a CUDA graph, because {reason}")

    def _state_of(self, layers: Sequence[nn.Module], descriptions: Sequence[object]) -> _State:
        """Return the layers' present state. Drops all graphs if any tensor of theirs was replaced or has moved."""
        key = tuple(map(weakref.ref, descriptions))
        state = self._states.get(key)
        if state is None:
            self._drop_past_states()
        if state is None or not self._weights.are_in_place():
            failure = None
            try:
                weights = Weights(layers)
            except Refusal as refusal:
                weights = Weights(())
                failure = str(refusal)
            if not weights.are_same_as(self._weights):
                self._forget(weights)
            state = self._states[key] = _State([x for x in weights.tensors if x.requires_grad], failure)
        return state

    def _drop_past_states(self) -> None:
        """Those that the guard has let go cannot come back."""
        self._states = {key: state for key, state in self._states.items() if all(ref() is not None for ref in key)}
        for lane in self.lanes:
            lane.captures = {key: each for key, each in lane.captures.items() if key.state in self._states.values()}
        self.lanes = [lane for lane in self.lanes if lane.captures]  # a pool ends with its last graph

    def _check_call(self, state: _State, inputs: Sequence[Tensor]) -> None:
        if state.failure is not None:
            raise Refusal(state.failure)
        if not _torch_compat.can_graph_layers():
            raise Refusal("this release of torch lacks what it takes")
        if _torch_compat.saved_tensors_hooks() is not None:
            raise Refusal("it is checkpointed, or its activations are offloaded")
        if _torch_compat.running_node_number() is not None:
            raise Refusal("it is called from inside a backward pass")
        if _torch_compat.dispatcher_has_listeners() or _torch_compat.in_forward_mode():
            raise Refusal("a dispatch mode or a transform expects to see each op")
        device = inputs[0].device
        if any(x.device != device for x in (*inputs, *self._weights.tensors[:1])):
            raise Refusal("its inputs lie on several devices")
        stream = _torch_compat.current_stream(device.index)
        if self._stream not in (None, stream):
            raise Refusal("it is called on several streams")
        self._stream = stream

    def _is_new(self, key: _Key) -> bool:
        if key in self._seen:
            return False
        if len(self._seen) == _MOST_KEYS_SEEN:
            self._seen.clear()
        self._seen.add(key)
        return True

    def _take_lane(self, ticket: Ticket, device: torch.device) -> Lane[_Key]:
        for lane in self.lanes:
            if lane.try_to_take(ticket):
                return lane
        if len(self.lanes) >= MOST_LANES:
            raise Refusal(f"{MOST_LANES} forward passes are waiting for their backward already")
        lane = Lane[_Key](device)
        lane.hand_to(ticket)
        self.lanes.append(lane)
        return lane

    def _capture(self, lane: Lane[_Key], state: _State, work: Work, check: bool) -> Capture:
        rows = work.inputs[0]
        if len(lane.captures) == MOST_CAPTURES:
            raise Refusal(f"it has {MOST_CAPTURES} graphs already")
        if len(rows) < state.fewest_rows_too_many:
            try:
                return _checked_capture(work, lane.pool, check)
            except torch.OutOfMemoryError:
                state.fewest_rows_too_many = len(rows)
            except Exception as error:  # eager code raises it again if it is no fault of the capture
                state.failure = f"a capture failed: {graphs.cause_of(error)}"
            self.lanes.remove(lane)  # a pool gives its memory back only as a whole
        raise Refusal(state.failure or f"graphs may take only {MEMORY_SHARE:.0%} of the card's memory")


def _checked_capture(work: Work, pool: graphs.Pool, check: bool) -> Capture:
    rehearsal = Rehearsal(work)
    capture = Capture(work, pool)
    pools = [lane.pool for stack in list(_stacks.values()) for lane in stack.lanes]
    reserved_bytes = sum(each.reserved_bytes for each in pools if each.device == pool.device)
    if reserved_bytes > MEMORY_SHARE * torch.cuda.get_device_properties(pool.device).total_memory:
        raise torch.OutOfMemoryError
    if check and not rehearsal.is_repeated_by(capture):
        raise RuntimeError("its first replay differed from eager code")
    return capture


def _settings() -> Hashable:
    """What chooses the kernels, outside the layers."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.are_deterministic_algorithms_enabled(),
        _torch_compat.fp32_matmul_precision(),
        forced_backend(),
    )
