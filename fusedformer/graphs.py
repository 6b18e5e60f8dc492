"""Replaying a step as a CUDA graph. `Recorder` holds the model's only lines that need a GPU."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import torch

Step = Callable[[], None]


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


class Replayed:
    """Calls `step`, which must work in place on tensors that stay where they are, and never read their values.

    On a GPU the first call compiles the kernels, the second records a graph, and from then on that graph runs.
    A `brief` graph is small, must be quick to record, and is dropped before this thread makes another.
    """

    def __init__(self, step: Step, device: torch.device, brief: bool = False) -> None:
        self._step, self._warm = step, False
        self._recorder = recorder_for(device, brief) if can_capture(device) else None
        self._replay: Step | None = None

    def __call__(self) -> None:
        if self._recorder is None:
            self._step()
        elif not self._warm:
            self._recorder.warm_up(self._step)
            self._warm = True
        else:
            self._replay = self._replay or self._recorder.capture(self._step)
            self._replay()


class Recorder:
    """Records graphs that will replay on `stream`. It works on a side stream, as the default one cannot be captured.

    Its graphs share one memory pool, which the first keeps alive: a pool for each would stay reserved until the
    allocator's cache is emptied, and that is slow. Only its newest graph may be replayed, and none may be dropped
    meanwhile, since dropping a graph frees its stream's cuBLAS workspace.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream, self._side = stream, torch.cuda.Stream(stream.device)
        self._first: torch.cuda.CUDAGraph | None = None

    def warm_up(self, step: Step) -> None:
        with self._on_side_stream():
            step()

    def capture(self, step: Step) -> Step:
        graph, pool = torch.cuda.CUDAGraph(), None
        if self._first is None:
            torch.cuda.empty_cache()  # a new pool cannot use what the warm-up left cached
        else:
            pool = self._first.pool()
        with self._on_side_stream():
            graph.capture_begin(pool, capture_error_mode="thread_local")  # a loader's thread may go on pinning memory
            try:
                step()
            finally:
                graph.capture_end()
        self._first = self._first or graph
        return graph.replay

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        self._side.wait_stream(self._stream)
        with torch.cuda.stream(self._side):
            yield
        self._stream.wait_stream(self._side)


def recorder_for(device: torch.device, brief: bool) -> Recorder:
    stream = torch.cuda.current_stream(device)
    return _shared_recorder(stream, threading.get_ident()) if brief else Recorder(stream)


@functools.cache
def _shared_recorder(stream: torch.cuda.Stream, _thread: int) -> Recorder:
    return Recorder(stream)
