"""Replaying a step as a CUDA graph. `_warm_up` and `_capture` are the model's only lines that need a GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

Step = Callable[[], None]


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


class Replayed:
    """Calls `step`, which must work in place on tensors that stay where they are, and never read their values.

    On a GPU the first call compiles the kernels, the second records a graph, and from then on that graph runs.
    """

    def __init__(self, step: Step, device: torch.device) -> None:
        self._step, self._device = step, device
        self._warm = False
        self._replay: Step | None = None if can_capture(device) else step

    def __call__(self) -> None:
        if self._replay is None and not self._warm:
            _warm_up(self._step, self._device)
            self._warm = True
            return
        if self._replay is None:
            self._replay = _capture(self._step, self._device)
        self._replay()


def _warm_up(step: Step, device: torch.device) -> None:
    with _on_side_stream(device):
        step()


def _capture(step: Step, device: torch.device) -> Step:
    """As `torch.cuda.graph`, which would also empty the allocator's cache on every `generate`."""
    graph = torch.cuda.CUDAGraph()
    with _on_side_stream(device):
        graph.capture_begin(capture_error_mode="thread_local")  # a data loader's thread may go on pinning memory
        try:
            step()
        finally:
            graph.capture_end()
    return graph.replay


@contextlib.contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured."""
    current, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(current)
    with torch.cuda.stream(side):
        yield
    current.wait_stream(side)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
