"""Replaying a step as a CUDA graph."""

import contextlib
import functools
import gc
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.cuda import CUDAGraph

from fusedformer import _torch_compat

Step = Callable[[], object]

_one_capture_at_a_time = threading.Lock()


class Graph:
    """Runs a step eagerly at the first call, which compiles its kernels, records it at the second, and then replays.

    The step must work in place on tensors that stay where they are, and never read their values. One that cannot
    be recorded goes on eagerly. It is given at each call, so that a graph keeps neither a model nor its owner alive.
    """

    def __init__(self, device: torch.device) -> None:
        self.reserved_bytes = 0  # for the step's intermediate tensors
        self._device, self._calls = device, 0
        self._graph: CUDAGraph | None = None

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def run(self, step: Step) -> None:
        self._calls += 1
        if self._calls == 2:
            self._try_to_record(step)
        if self._graph is None:
            step()
        else:
            self._graph.replay()

    def _try_to_record(self, step: Step) -> None:
        with _one_capture_at_a_time, _no_garbage_collection(), torch.cuda.device(self._device):
            try:
                self._graph, self.reserved_bytes = _recorder_for(torch.cuda.current_stream()).record(step)
            except RuntimeError as error:
                cause = str(error.__context__ or error).partition("\n")[0]
                logging.getLogger("fusedformer").warning(f"running eagerly, because CUDA graph capture failed: {cause}")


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

    def record(self, step: Step) -> tuple[CUDAGraph, int]:
        """The graph, and the bytes that its own pool has reserved."""
        _use_cublas()  # a thread's handle cannot be created during a capture
        workspaces = self._capture(_use_cublas, self._workspace_pool)
        self._pool_owner = self._pool_owner or workspaces
        torch.cuda.empty_cache()  # a new pool cannot use what eager calls left cached
        pool = torch.cuda.graph_pool_handle()
        try:
            graph = self._capture(step, pool)
        except RuntimeError:
            self._capture(_use_cublas, self._workspace_pool)  # torch 2.11 refuses random ops until a capture succeeds
            raise
        return graph, sum(segment["total_size"] for segment in torch.cuda.memory_snapshot(pool, include_traces=False))

    def _capture(self, step: Step, pool: Any) -> CUDAGraph:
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
