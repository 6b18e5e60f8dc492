"""The memory that graphs share, and their replay as one autograd node."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from fusedformer import graphs
from fusedformer.adapters.cuda_graphs.capture import Capture, Gradients, random_state_kept


class Ticket:
    """Stands for one forward pass. If that is dropped, so is its ticket."""


class Lane:
    """One memory pool, for the captures of every shape. A forward pass holds it until its backward."""

    def __init__(self, device: torch.device) -> None:
        self.pool = graphs.Pool(device)
        self.captures: dict[Hashable, Capture] = {}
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


class Replay(torch.autograd.Function):
    """Takes a lane that the ticket holds, one of its captures, the number of inputs, the inputs and the parameters."""

    @staticmethod
    def forward(ctx: Any, lane: Lane, ticket: Ticket, capture: Capture, input_count: int, *tensors: Tensor) -> Tensor:
        ctx.replay = lane, ticket, capture, input_count
        ctx.random_state = torch.cuda.get_rng_state(tensors[0].device)
        ctx.save_for_backward(*tensors)
        with lane.lock:
            lane.hand_to(ticket)
            return capture.forward(tensors[:input_count])

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("swap: a CUDA graph has no second derivative; for create_graph=True, drop cuda_graph")
        lane, ticket, capture, input_count = ctx.replay
        inputs = ctx.saved_tensors[:input_count]  # which raises if a parameter has changed, as eager code would
        with lane.lock:
            if not lane.is_held_by(ticket):
                # The activations are gone: a backward overwrites them, this one's under `retain_graph` or another's.
                with random_state_kept(grad_out.device):
                    torch.cuda.set_rng_state(ctx.random_state, grad_out.device)
                    capture.forward(inputs)
            gradients: Gradients = capture.backward(grad_out)
            lane.hand_to(None)
        return None, None, None, None, *gradients
