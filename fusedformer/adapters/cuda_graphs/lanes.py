"""The memory that graphs share, and their replay as one autograd node."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fusedformer import graphs
from fusedformer._torch_compat import edit_counts
from fusedformer.adapters.cuda_graphs.capture import Capture, Gradients, random_state_kept

Key = TypeVar("Key")


class Ticket:
    """Stands for one forward pass. If that is dropped, so is its ticket."""


class Lane(Generic[Key]):
    """One memory pool, for the captures of every shape. A forward pass holds it until its backward."""

    def __init__(self, device: torch.device) -> None:
        self.pool = graphs.Pool(device)
        self.captures: dict[Key, Capture] = {}
        self.lock = threading.Lock()  # for the length of a replay, with its copies in and out
        self._holder: Callable[[], Ticket | None] = lambda: None

    def is_held_by(self, ticket: Ticket | None) -> bool:
        return self._holder() is ticket

    def hand_to(self, ticket: Ticket | None) -> None:
        self._holder = (lambda: None) if ticket is None else weakref.ref(ticket)

    def try_to_take(self, ticket: Ticket) -> bool:
        with self.lock:
            if self.is_held_by(None):
                self.hand_to(ticket)
            return self.is_held_by(ticket)


class Replayed(NamedTuple):
    """One forward pass."""

    lane: Lane[Any]  # which the ticket holds
    ticket: Ticket
    capture: Capture  # one of the lane's
    trained: Sequence[Tensor]


class Replay(torch.autograd.Function):
    """Takes a `Replayed`, the capture's inputs, and then the trained parameters."""

    @staticmethod
    def forward(ctx: Any, replayed: Replayed, *tensors: Tensor) -> Tensor:
        lane, _, capture, trained = replayed
        inputs = tensors[: len(tensors) - len(trained)]
        ctx.replayed = replayed
        ctx.random_state = torch.cuda.get_rng_state(inputs[0].device)
        ctx.edit_counts = edit_counts(trained)
        ctx.save_for_backward(*inputs)
        with lane.lock:
            lane.hand_to(replayed.ticket)
            return capture.forward(inputs)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        lane, ticket, capture, trained = ctx.replayed
        inputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            raise RuntimeError("swap: a CUDA graph has no second derivative; for create_graph=True, drop cuda_graph")
        if edit_counts(trained) != ctx.edit_counts:
            raise RuntimeError("swap: a weight was modified by an inplace operation between forward and backward")
        with lane.lock:
            if not lane.is_held_by(ticket):
                # The activations are gone: a backward overwrites them, this one's under `retain_graph` or another's.
                with random_state_kept(grad_out.device):
                    torch.cuda.set_rng_state(ctx.random_state, grad_out.device)
                    capture.forward(inputs)
            gradients: Gradients = capture.backward(grad_out)
            lane.hand_to(None)
        return None, *gradients
