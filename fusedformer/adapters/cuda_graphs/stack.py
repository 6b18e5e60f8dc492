"""Which graph serves a stack's call, and when its layers run eagerly."""

import weakref
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from fusedformer import _torch_compat, graphs
from fusedformer.adapters.cuda_graphs.capture import Capture, Rehearsal, RunLayers, random_state_kept
from fusedformer.adapters.cuda_graphs.lanes import Lane, Replay, Ticket
from fusedformer.log import log_once
from fusedformer.ops.support.backends import forced_backend

MEMORY_SHARE = 0.25  # of a card's memory, for the graphs of all stacks on it
MOST_LANES = 4  # forward passes that wait for their backward: a triplet loss has three
MOST_CAPTURES = 128  # in one lane
_MOST_STATES = 8  # of the layers: training and eval, each with its adapters on and off
_MOST_KEYS_SEEN = 4096

_stacks: weakref.WeakKeyDictionary[nn.Module, "StackGraphs"] = weakref.WeakKeyDictionary()


def graphs_of(stack: nn.Module) -> "StackGraphs":
    """They are no attribute of the stack, so that its copies, replicas and pickles start with none."""
    if stack not in _stacks:
        _stacks[stack] = StackGraphs(type(stack).__name__)
    return _stacks[stack]


def free_graphs(stack: nn.Module) -> None:
    _stacks.pop(stack, None)


def log_eager(name: str, reason: str) -> None:
    log_once(f"swap: {name} runs some calls without a CUDA graph, because {reason}")


class StackGraphs:
    """A call runs eagerly when its kind is first seen. The second time it is captured, and from then on replayed."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._forget(())

    def _forget(self, tensors: Sequence[Tensor]) -> None:
        self.lanes: list[Lane] = []
        self._tensors = tensors  # the layers' parameters and buffers
        self._addresses = list(map(Tensor.data_ptr, tensors))
        self._states: dict[Hashable, Sequence[object]] = {}  # holds the descriptions, so that their ids stay theirs
        self._refusals: dict[Hashable, str] = {}  # by state
        self._seen: set[Hashable] = set()
        self._stream: int | None = None
        self._fewest_rows_too_many = float("inf")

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
        state = self._state_of(layers, descriptions)
        reason = self._refusals.get(state) or self._why_not_now(inputs)
        if reason is not None:
            return self._run_eagerly(reason)
        key = state, constants, _settings(), tuple([(x.shape, x.dtype, x.requires_grad) for x in inputs])
        if key not in self._seen:
            if len(self._seen) == _MOST_KEYS_SEEN:
                self._seen.clear()
            self._seen.add(key)
            return None

        ticket = Ticket()
        lane = self._take_lane(ticket, inputs[0].device)
        if lane is None:
            return self._run_eagerly(f"{MOST_LANES} forward passes are waiting for their backward already")
        trained = [x for x in self._tensors if x.requires_grad] if torch.is_grad_enabled() else []
        if key not in lane.captures:
            if len(inputs[0]) >= self._fewest_rows_too_many or len(lane.captures) == MOST_CAPTURES:
                return self._run_eagerly(_OVER_BUDGET)
            reason = self._capture(lane, key, run, layers, trained, inputs, check)
            if reason is not None:
                self.lanes.remove(lane)  # a pool gives its memory back only as a whole
                if reason is _OVER_BUDGET:
                    self._fewest_rows_too_many = len(inputs[0])
                else:
                    self._refusals[state] = reason
                return self._run_eagerly(reason)
        capture = lane.captures[key]
        if capture.has_backward:
            return Replay.apply(lane, ticket, capture, len(inputs), *inputs, *trained)
        with lane.lock:
            return capture.forward(inputs)

    def _run_eagerly(self, reason: str) -> None:
        log_eager(self._name, reason)

    def _state_of(self, layers: Sequence[nn.Module], descriptions: Sequence[object]) -> Hashable:
        """Return a key for the layers as they are now. Drops all graphs if any tensor of theirs has moved."""
        state = tuple(map(id, descriptions))
        tensors = self._tensors
        if state not in self._states:
            modules = [module for layer in layers for module in layer.modules()]
            tensors = list({id(x): x for module in modules for x in _torch_compat.own_tensors(module)}.values())
            is_full = len(self._states) == _MOST_STATES
            if is_full or list(map(id, tensors)) != list(map(id, self._tensors)):
                self._forget(tensors if all(map(_is_dense, tensors)) else ())
        if list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            self._forget(self._tensors)
        if state not in self._states:
            self._states[state] = descriptions
            if any(_torch_compat.is_managed_by_fsdp(layer) for layer in layers) or not all(map(_is_dense, tensors)):
                self._refusals[state] = "its weights are sharded or quantised"
            elif len({x.device for x in tensors}) > 1:
                self._refusals[state] = "its layers lie on several devices"
        return state

    def _why_not_now(self, inputs: Sequence[Tensor]) -> str | None:
        device = inputs[0].device
        if not _torch_compat.can_graph_layers():
            return "this release of torch lacks what it takes"
        if _torch_compat.saved_tensors_hooks() is not None or _torch_compat.running_node_number() is not None:
            return "it is checkpointed, or its activations are offloaded"
        if _torch_compat.dispatcher_has_listeners() or _torch_compat.in_forward_mode():
            return "a dispatch mode or a transform expects to see each op"
        if any(x.device != device for x in inputs):
            return "its inputs lie on several devices"
        stream = _torch_compat.current_stream(device.index)
        if self._stream is None:
            self._stream = stream
        return None if stream == self._stream else "it is called on several streams"

    def _take_lane(self, ticket: Ticket, device: torch.device) -> Lane | None:
        for lane in self.lanes:
            if lane.try_to_take(ticket):
                return lane
        if len(self.lanes) >= MOST_LANES:
            return None
        lane = Lane(device)
        lane.hand_to(ticket)
        self.lanes.append(lane)
        return lane

    def _capture(
        self,
        lane: Lane,
        key: Hashable,
        run: RunLayers,
        layers: Sequence[nn.Module],
        trained: Sequence[Tensor],
        inputs: Sequence[Tensor],
        check: bool,
    ) -> str | None:
        """Add a capture to the lane, or return why that failed."""
        device = inputs[0].device
        try:
            rehearsal = Rehearsal(run, layers, trained, inputs)
            with random_state_kept(device):
                capture = Capture(run, layers, trained, inputs, lane.pool)
            if _reserved_bytes(device) > MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory:
                return _OVER_BUDGET
            if check and not rehearsal.is_repeated_by(capture):
                return "a graph's first replay differed from eager code"
        except torch.OutOfMemoryError:
            return _OVER_BUDGET
        except RuntimeError as error:
            return f"the capture failed: {graphs.cause_of(error)}"
        lane.captures[key] = capture
        return None


_OVER_BUDGET = f"graphs may take {MEMORY_SHARE:.0%} of the card's memory, and number {MOST_CAPTURES}"


def _reserved_bytes(device: torch.device) -> int:
    pools = [lane.pool for stack in list(_stacks.values()) for lane in stack.lanes]
    return sum(pool.reserved_bytes for pool in pools if pool.device == device)


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter)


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
