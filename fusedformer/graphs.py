"""Recording steps as CUDA graphs, and replaying them."""

import contextlib
import functools
import gc
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.cuda import CUDAGraph

from fusedformer import _torch_compat

Step = Callable[[], object]
PoolHandle = Any  # torch gives its type no public name

_one_capture_at_a_time = threading.Lock()


class Graph:
    """Runs a step eagerly at the first call, which compiles its kernels, records it at the second, and then replays.

    The step must work in place on tensors that stay where they are, and never read their values. One that cannot
    be recorded goes on eagerly. It is given at each call, so that a graph keeps neither a model nor its owner alive.
    """

    def __init__(self, device: torch.device) -> None:
        self._pool = Pool(device)
        self._calls = 0
        self._graph: CUDAGraph | None = None

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    @property
    def reserved_bytes(self) -> int:
        """For the step's intermediate tensors."""
        return self._pool.reserved_bytes

    def run(self, step: Step) -> None:
        self._calls += 1
        if self._calls == 2:
            try:
                (self._graph,) = self._pool.record([step])
            except RuntimeError as error:
                message = f"running eagerly, because CUDA graph capture failed: {cause_of(error)}"
                logging.getLogger("fusedformer").warning(message)
        if self._graph is None:
            step()
        else:
            self._graph.replay()


class Pool:
    """Memory that graphs share, so they must not run at the same time. It is freed with the last of them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.reserved_bytes = 0
        self._handle: PoolHandle | None = None

    def record(self, steps: Sequence[Step]) -> list[CUDAGraph]:
        """Return a graph of each step, without running any. After an error the pool is of no more use."""
        with _one_capture_at_a_time, _no_garbage_collection(), torch.cuda.device(self.device):
            recorder = _recorder_for(torch.cuda.current_stream())
            _use_cublas()  # a thread's handle cannot be created during a capture
            recorder.place_workspaces()
            torch.cuda.empty_cache()  # a pool cannot use what eager calls left cached
            if self._handle is None:
                self._handle = torch.cuda.graph_pool_handle()
            try:
                graphs = [recorder.capture(step, self._handle) for step in steps]
            except Exception:
                recorder.place_workspaces()  # torch 2.11 refuses random ops until a capture succeeds
                raise
            segments = torch.cuda.memory_snapshot(self._handle, include_traces=False)
            self.reserved_bytes = sum(segment["total_size"] for segment in segments)
        return graphs


def cause_of(error: Exception) -> str:
    """Return the first line of the error that spoilt a capture."""
    return str(error.__context__ or error).partition("\n")[0]


class _Recorder:
    """Records the graphs that will replay on one stream, and so never at the same time.

    They share cuBLAS's workspaces, whose addresses they hold, but which torch may free when any graph is dropped.
    So the workspaces are allocated just before each capture, in a memory pool that lasts and serves nothing else.
    Torch 2.16 keeps none: there each graph has one in its own pool.
    """

    def __init__(self) -> None:
        # The default stream cannot be captured. Of high priority, because torch hands the others to everyone in turn.
        self._stream = torch.cuda.Stream(priority=-1)
        self._workspace_pool = torch.cuda.graph_pool_handle()
        self._pool_owner: CUDAGraph | None = None

    def place_workspaces(self) -> None:
        workspaces = self.capture(_use_cublas, self._workspace_pool)
        self._pool_owner = self._pool_owner or workspaces

    def capture(self, step: Step, pool: PoolHandle) -> CUDAGraph:
        graph = CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")  # a loader's thread may go on pinning memory
            try:
                step()
            finally:
                _torch_compat.end_capture(graph, pool)
        return graph


@functools.cache
def _recorder_for(_replay_stream: torch.cuda.Stream) -> _Recorder:
    return _Recorder()


def _use_cublas() -> None:
    """Call cuBLAS and cuBLASLt on this thread and, unless gradients are off, on autograd's."""

    def matmuls(square: Tensor) -> None:
        with torch.autocast("cuda", enabled=False):
            F.linear(square @ square, square, square[0])

    ones = torch.ones(16, 16, dtype=torch.float32, device="cuda")
    matmuls(ones)
    if torch.is_grad_enabled():
        leaf = ones.clone().requires_grad_()
        leaf.register_hook(matmuls)
        leaf.backward(ones)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Destroying a dead graph during a capture makes the capture fail."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
