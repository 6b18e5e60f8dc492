"""Launch replay: record what a function of tensors does on the GPU, and replay that for later calls of the same kind.

Choosing tiles, building arguments and Triton's binder cost several times what a launch itself does, and give the
same answer whenever shapes, strides, dtypes, alignment and options are the same. A recording holds that answer: the
buffers to allocate, each compiled kernel with its arguments, and each matmul's operands. A replay allocates, puts in
the new addresses, and calls Triton's launcher. Unlike a CUDA graph, it holds no memory on the GPU.

So a recorded function must depend on nothing else, allocate through `runtime`, and use torch only for views or
through `runtime.call`. One that copies an operand is noticed, and runs the ordinary way. Imports no Triton.
"""

import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer import _torch_compat
from fusedformer.kernels.launching import runtime
from fusedformer.kernels.launching.bound import BoundLaunch, CannotReplay, launches_are_unwatched

NOT_RECORDED: Any = object()
_MOST_RECORDINGS = 256  # for each function and thread; each takes a few kB of host memory
_PLAIN_TENSORS = Tensor, torch.nn.Parameter
_SCALARS = {type(None), bool, int, float, str, tuple, torch.dtype}


class _View(NamedTuple):
    """A tensor, by the place of its memory in a list: the arguments, then the buffers, then what torch returned."""

    place: int
    layout: tuple[tuple[int, ...], tuple[int, ...], int] | None  # (shape, strides, offset), or None for the whole


class _Template:
    """A list of values, whose tensors each replay fills in. `make_view(base, *layout)` gives those that are views."""

    def __init__(self, values: Sequence[object], make_view: Callable[..., Tensor]) -> None:
        self._values = list(values)
        self._views = [(index, *value) for index, value in enumerate(values) if isinstance(value, _View)]
        self._make_view = make_view

    def filled(self, memory: list[Tensor]) -> list[Any]:
        values = self._values.copy()
        for index, place, layout in self._views:
            values[index] = memory[place] if layout is None else self._make_view(memory[place], *layout)
        return values


class _TorchCall(NamedTuple):
    function: Callable[..., Tensor]
    arguments: _Template
    allocates: bool

    def run(self, memory: list[Tensor], addresses: list[int], _stream: int) -> None:
        result = self.function(*self.arguments.filled(memory))
        if self.allocates:
            memory.append(result)
            addresses.append(result.data_ptr())


class _Recording(NamedTuple):
    buffers: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    steps: list[BoundLaunch | _TorchCall]
    distances: list[tuple[int, int, int]]  # (place, other place, bytes between them), where the recording needs that
    outputs: _Template
    pack_outputs: Callable[[list[Any]], Any]


class Recordings(threading.local):
    """One function's recordings. Each thread has its own, since a replay writes to them."""

    def __init__(self, function: Callable[[Sequence[Any]], Any]) -> None:
        self._function = function
        self._recordings: dict[Hashable, _Recording | None] = {}  # None where recording failed

    def replay(self, arguments: Sequence[Any]) -> Any:
        """Returns the function's result, or NOT_RECORDED if no recording serves this call."""
        if not self._recordings or not _may_replay():
            return NOT_RECORDED
        memory: list[Tensor] = []
        addresses: list[int] = []
        recording = self._recordings.get(key_of(arguments, memory, addresses))
        if recording is None:
            return NOT_RECORDED
        buffers, steps, distances, outputs, pack_outputs = recording
        for place, other, distance in distances:
            if addresses[other] - addresses[place] != distance:
                return NOT_RECORDED
        device = memory[0].get_device()
        if device != _torch_compat.current_device():
            with torch.cuda.device(device):
                return self.replay(arguments)

        stream = _torch_compat.current_stream(device)
        allocated = list(itertools.starmap(_torch_compat.gpu_allocator(), buffers))
        memory += allocated
        addresses += map(Tensor.data_ptr, allocated)
        for step in steps:
            step.run(memory, addresses, stream)
        return pack_outputs(outputs.filled(memory))

    def run(self, arguments: Sequence[Any]) -> Any:
        """Replay the call, or else run it the ordinary way and record it."""
        outputs = self.replay(arguments)
        return self.record(arguments) if outputs is NOT_RECORDED else outputs

    def record(self, arguments: Sequence[Any]) -> Any:
        """Run the call the ordinary way, and record it if that is possible."""
        tensors: list[Tensor] = []
        key = key_of(arguments, tensors, []) if _may_replay() else None
        failed_before = key in self._recordings and self._recordings[key] is None
        if failed_before or not tensors or not tensors[0].is_cuda:
            return self._function(arguments)
        with runtime.tracing() as trace:
            outputs = self._function(arguments)
        if launches_are_unwatched():  # which only the first launch, by importing Triton, can settle
            if len(self._recordings) >= _MOST_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
            self._recordings[key] = _recording_of(trace, tensors, outputs)
        return outputs


def _may_replay() -> bool:
    """Inside another function's trace, a call runs the ordinary way and becomes part of that recording."""
    return runtime.current.trace is None and not _torch_compat.dispatcher_has_listeners() and launches_are_unwatched()


def key_of(arguments: Sequence[Any], tensors: list[Tensor], addresses: list[int]) -> Hashable:
    """Returns all that a launch can depend on. Appends the arguments' tensors and their addresses to the two lists."""
    key: list[object] = [runtime.tile_generation, _torch_compat.fp32_matmul_precision()]
    _describe(arguments, key, tensors, addresses)
    device = tensors[0].get_device() if tensors else None
    return *key, device


def _describe(values: Sequence[Any], key: list[object], tensors: list[Tensor], addresses: list[int]) -> None:
    for value in values:
        kind = type(value)
        if kind in _SCALARS:
            key.append(value)
        elif kind in _PLAIN_TENSORS:
            try:
                address = value.data_ptr()
            except RuntimeError:  # a wrapper that outlived its `torch.func` transform, for the dispatcher to unwrap
                key.append(kind)
                continue
            tensors.append(value)
            addresses.append(address)
            # Torch resolves a lazy negation, or zeros that have no memory, only on the way through its dispatcher.
            key += value.shape, value.stride(), value.dtype, address % 16 if address else None, value.is_neg()
        elif kind is list:
            key.append(len(value))
            _describe(value, key, tensors, addresses)
        else:
            key.append(kind if isinstance(value, Tensor) else value)


def _recording_of(trace: runtime.Trace, tensors: list[Tensor], outputs: Any) -> _Recording | None:
    """Returns None for a call that cannot be replayed."""
    memory = _Memory([*tensors, *trace.buffers])
    listed, pack_outputs = _unpack(outputs)
    steps: list[BoundLaunch | _TorchCall] = []
    try:
        for step in trace.steps:
            if isinstance(step, runtime.TracedLaunch):
                steps.append(BoundLaunch(step.compiled, step.programs, step.arguments, memory.locate))
            else:
                arguments = _Template(memory.views(step.arguments), _torch_compat.untracked_viewer())
                allocates = not any(step.result is argument for argument in step.arguments)
                steps.append(_TorchCall(step.function, arguments, allocates))
                if allocates:
                    memory.add(step.result)
        # Autograd must know what these are views of, to notice a change to a tensor that was saved for backward.
        template = _Template(memory.views(listed), _torch_compat.strided_view)
    except CannotReplay:
        return None
    buffers = [(tuple(buffer.shape), buffer.stride(), buffer.dtype) for buffer in trace.buffers]
    return _Recording(buffers, steps, list(memory.distances), template, pack_outputs)


class _Memory:
    """Tells which of a call's tensors another one is a view of."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors: list[Tensor] = []
        self._places: dict[int, list[int]] = {}  # by a tensor's id
        self._spans: list[range] = []  # of addresses, from each tensor's first element to its last
        self.distances: set[tuple[int, int, int]] = set()
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: Tensor) -> None:
        self._places.setdefault(id(tensor), []).append(len(self._tensors))
        self._tensors.append(tensor)
        start = tensor.data_ptr()
        self._spans.append(range(start, start + _extent_in_bytes(tensor)))

    def locate(self, view: Tensor) -> tuple[int, int]:
        """Returns (place, offset in bytes). Raises CannotReplay for memory from elsewhere."""
        try:
            address = view.data_ptr() if type(view) in _PLAIN_TENSORS else 0
        except RuntimeError as error:
            raise CannotReplay from error
        places = self._places.get(id(view)) or [place for place, span in enumerate(self._spans) if address in span]
        if not places:
            raise CannotReplay
        start = self._spans[places[0]].start
        # It could have come from any of these. That makes no difference while they lie as far apart as now.
        for other in places[1:]:
            self.distances.add((places[0], other, self._spans[other].start - start))
        return places[0], address - start

    def views(self, values: Sequence[object]) -> list[object]:
        return [self._view(value) if isinstance(value, Tensor) else value for value in values]

    def _view(self, tensor: Tensor) -> _View:
        place, offset = self.locate(tensor)
        if self._tensors[place] is tensor:
            return _View(place, None)
        if self._tensors[place].dtype != tensor.dtype:
            raise CannotReplay
        return _View(place, (tuple(tensor.shape), tensor.stride(), offset // tensor.element_size()))


def _extent_in_bytes(tensor: Tensor) -> int:
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor.nbytes
    last = sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    return (last + 1) * tensor.element_size()


def _unpack(outputs: Any) -> tuple[Sequence[Any], Callable[[list[Any]], Any]]:
    """Returns a function's outputs as a sequence, and what turns one back into their type."""
    if isinstance(outputs, tuple | list):
        return outputs, getattr(outputs, "_make", type(outputs))
    return [outputs], lambda listed: listed[0]
