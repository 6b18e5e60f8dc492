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
    A `brief` graph is small and soon dropped, so it must be quick to record.
    """

    def __init__(self, step: Step, device: torch.device, brief: bool = False) -> None:
        self._step, self._device, self._brief = step, device, brief
        self._warm = False
        self._replay: Step | None = None if can_capture(device) else step

    def __call__(self) -> None:
        if self._replay is None:
            recorder = recorder_for(self._device)
            if not self._warm:
                recorder.warm_up(self._step)
                self._warm = True
                return
            self._replay = recorder.capture(self._step, self._brief)
        self._replay()


class Recorder:
    """Records graphs that will replay on `stream`. It works on a side stream, as the default one cannot be captured."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream, self._side = stream, torch.cuda.Stream(stream.device)
        self._last_brief: torch.cuda.CUDAGraph | None = None

    def warm_up(self, step: Step) -> None:
        with self._on_side_stream():
            step()

    def capture(self, step: Step, brief: bool) -> Step:
        """A dropped graph's memory comes back only when the allocator's cache is emptied, which is slow.

        So brief graphs all use one pool, which the last of them keeps alive. That is safe because they replay
        one at a time, and keep nothing in it.
        """
        graph, pool = torch.cuda.CUDAGraph(), None
        if not brief:
            torch.cuda.empty_cache()
        elif self._last_brief is not None:
            pool = self._last_brief.pool()
        with self._on_side_stream():
            graph.capture_begin(pool, capture_error_mode="thread_local")  # a loader's thread may go on pinning memory
            try:
                step()
            finally:
                graph.capture_end()
        if brief:
            self._last_brief = graph
        return graph.replay

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        self._side.wait_stream(self._stream)
        with torch.cuda.stream(self._side):
            yield
        self._stream.wait_stream(self._side)


def recorder_for(device: torch.device) -> Recorder:
    return _recorder(torch.cuda.current_stream(device), threading.get_ident())


@functools.cache
def _recorder(stream: torch.cuda.Stream, _thread: int) -> Recorder:
    return Recorder(stream)
