"""The lean launch: record what an op's launcher does, and replay that for later calls of the same kind.

Choosing tiles, building arguments and Triton's binder cost several times what the launch itself does, and give the
same answer whenever shapes, strides, dtypes, alignment and options are the same. A recording holds that answer: the
buffers to allocate, and each kernel's parameters as bytes. A replay allocates, writes the new addresses into those
bytes, and calls the CUDA driver.

So a launcher must depend on nothing else, allocate through `runtime`, and use torch only for views. One that
copies an operand is noticed, and runs the ordinary way each time. Imports no Triton.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer import _torch_compat
from fusedformer.kernels import runtime
from fusedformer.kernels.driver import DirectLaunch, launches_are_unwatched

NOT_RECORDED: Any = object()
_MOST_RECORDINGS = 256  # for each op and thread; each takes a few kB of host memory
_PLAIN_TENSORS = Tensor, torch.nn.Parameter


class _Recording(NamedTuple):
    """Memory is named by its place in a list: the call's tensors, then its buffers."""

    buffers: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    launches: list[DirectLaunch]
    distances: list[tuple[int, int, int]]  # (place, other place, bytes between them), where the recording needs that
    outputs: list[int | None]  # each an index into `buffers`
    pack_outputs: Callable[[list[Tensor | None]], Any]


class Recordings(threading.local):
    """One op's recordings. Each thread has its own, since a replay writes to them."""

    def __init__(self, allocate_and_launch: Callable[[Sequence[Any]], Any]) -> None:
        self._allocate_and_launch = allocate_and_launch
        self._recordings: dict[Hashable, _Recording] = {}

    def replay(self, arguments: Sequence[Any]) -> Any:
        """The op's outputs, or NOT_RECORDED."""
        if not self._recordings or not launches_are_unwatched():
            return NOT_RECORDED
        tensors: list[Tensor] = []
        addresses: list[int] = []
        recording = self._recordings.get(describe(arguments, tensors, addresses))
        if recording is None:
            return NOT_RECORDED
        for place, other, distance in recording.distances:
            if addresses[other] - addresses[place] != distance:
                return NOT_RECORDED
        device = tensors[0].get_device()
        if device != _torch_compat.current_device():
            return NOT_RECORDED

        buffers = [_torch_compat.empty_on_current_gpu(*layout) for layout in recording.buffers]
        addresses += [buffer.data_ptr() for buffer in buffers]
        stream = _torch_compat.current_stream(device)
        for launch in recording.launches:
            launch.run(addresses, stream)
        return recording.pack_outputs([None if index is None else buffers[index] for index in recording.outputs])

    def run(self, arguments: Sequence[Any]) -> Any:
        """Replay the call, or else run it the ordinary way and record it."""
        outputs = self.replay(arguments)
        if outputs is not NOT_RECORDED:
            return outputs
        with runtime.tracing() as trace:
            outputs = self._allocate_and_launch(arguments)
        if trace.launches and trace.is_complete and launches_are_unwatched():
            self._record(arguments, trace, outputs)
        return outputs

    def _record(self, arguments: Sequence[Any], trace: runtime.Trace, outputs: Any) -> None:
        tensors: list[Tensor] = []
        key = describe(arguments, tensors, [])
        memory = _Memory([*tensors, *trace.buffers])
        listed, pack_outputs = _unpack(outputs)
        index_of = {id(buffer): index for index, buffer in enumerate(trace.buffers)}
        try:
            launches = [DirectLaunch(*launch, memory.locate) for launch in trace.launches]
            indices = [None if output is None else index_of[id(output)] for output in listed]
        except LookupError:  # memory or a kind of parameter that a replay could not supply
            return
        if len(self._recordings) >= _MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        layouts = [(tuple(buffer.shape), buffer.stride(), buffer.dtype) for buffer in trace.buffers]
        self._recordings[key] = _Recording(layouts, launches, list(memory.distances), indices, pack_outputs)


def describe(arguments: Sequence[Any], tensors: list[Tensor], addresses: list[int]) -> Hashable:
    """All that a launcher or Triton's specialisation can depend on. Also lists the tensors, and their addresses."""
    key: list[Any] = []
    for value in arguments:
        if value is None:
            key.append(None)
        elif type(value) in _PLAIN_TENSORS:
            address = value.data_ptr()
            tensors.append(value)
            addresses.append(address)
            # Torch resolves a lazy negation, or zeros that have no memory, only on the way through its dispatcher.
            key += value.shape, value.stride(), value.dtype, address % 16 if address else None, value.is_neg()
        elif type(value) is list or type(value) is tuple:
            key.append(describe(value, tensors, addresses))
        else:
            key.append(value)
    if tensors:
        first = tensors[0]
        key += first.get_device(), runtime.allows_tf32(first.dtype), runtime.tile_generation
    return tuple(key)


class _Memory:
    """Tells which of a call's tensors and buffers a kernel argument is a view of."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self.distances: set[tuple[int, int, int]] = set()

    def locate(self, view: Tensor) -> tuple[int, int]:
        """(place, offset in bytes)"""
        places = [place for place, tensor in enumerate(self._tensors) if tensor is view]
        if not places:
            storage = view.untyped_storage()
            places = [place for place, other in enumerate(self._storages) if other is storage]
        place, *others = places or [len(self._tensors)]
        start = self._tensors[place].data_ptr()
        # It could have come from any of these. That makes no difference while they lie as far apart as now.
        self.distances.update((place, other, self._tensors[other].data_ptr() - start) for other in others)
        return place, view.data_ptr() - start


def _unpack(outputs: Any) -> tuple[Sequence[Tensor | None], Callable[[list[Any]], Any]]:
    """An op's outputs as a sequence, and the function that turns one back into their type."""
    if isinstance(outputs, tuple | list):
        return outputs, getattr(outputs, "_make", type(outputs))
    return [outputs], lambda listed: listed[0]
