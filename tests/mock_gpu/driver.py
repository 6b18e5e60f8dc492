"""What reached the mock driver. Import it anywhere; call it only on the mock."""

import contextlib
import ctypes
import functools
import sys
import types
from ctypes import POINTER, c_char_p, c_int, c_long, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import NamedTuple

import torch

from fusedformer.kernels.cuda import extension

KINDS = "torch", "cuBLAS", "Triton", "extension", "copy", "graph"
PINNED = -1
PAGEABLE = -2


class Counts(NamedTuple):
    """Totals since the process began."""

    launches: int  # kernels, matmuls, copies and graph replays, also while they are captured
    syncs: int
    captures: int
    replays: int
    streams: int  # torch makes 32 at once, so `Launch.stream` says more
    allocations: int  # calls of cudaMalloc
    allocated_bytes: int

    def __sub__(self, earlier):
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


class Launch(NamedTuple):
    kind: str  # one of KINDS
    name: str  # mangled, for torch's kernels
    stream: int
    grid: tuple[int, int, int]
    threads: int
    shared_memory: int
    parameters: list[bytes]  # of a compiled Triton kernel, cut to the sizes that its cubin declares


class _Launch(ctypes.Structure):
    _fields_ = (
        ("kind", c_int),
        ("name", c_char_p),
        ("stream", c_size_t),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_size_t),
        ("parameter_count", c_int),
        ("parameter_sizes", POINTER(c_int)),
        ("parameters", POINTER(c_void_p)),
    )


@functools.cache
def library():
    mock = ctypes.CDLL("libcuda.so.1")
    mock.mock_counts.restype = POINTER(c_long * len(Counts._fields))
    mock.mock_take_complaints.restype = c_char_p
    mock.mock_host_reads.restype = c_long
    mock.mock_capture_id.restype = c_ulonglong
    mock.mock_capture_id.argtypes = mock.mock_place_of.argtypes = mock.mock_on_launch.argtypes = [c_void_p]
    mock.mock_triton_launch.argtypes = [c_char_p, c_uint, c_void_p]
    return mock


def counts():
    """Subtract two of these to count what lies between them."""
    return Counts(*library().mock_counts().contents)


def take_complaints():
    """The broken rules of capture since the last call, whether or not they raised, and work that escaped one."""
    return library().mock_take_complaints().decode().splitlines()


@contextlib.contextmanager
def recording():
    """Yields the list of `Launch`es, from any thread. It slows each launch, so time nothing in it."""
    launches = []

    @ctypes.CFUNCTYPE(None, POINTER(_Launch))
    def record(pointer):
        launch = pointer.contents
        sizes = launch.parameter_sizes[: launch.parameter_count] if launch.parameter_count else []
        parameters = [ctypes.string_at(launch.parameters[index], size) for index, size in enumerate(sizes)]
        shape = tuple(launch.grid), launch.block[0], launch.shared_bytes
        launches.append(Launch(KINDS[launch.kind], launch.name.decode(), launch.stream, *shape, parameters))

    library().mock_on_launch(ctypes.cast(record, c_void_p))
    try:
        yield launches
    finally:
        library().mock_on_launch(None)


def current_stream():
    return torch._C._cuda_getCurrentRawStream(torch.cuda.current_device())


def current_capture():
    """The number of the capture on the current stream, or 0."""
    return library().mock_capture_id(current_stream())


def place_of(address):
    """A device's index, PINNED or PAGEABLE. Freed memory is PAGEABLE."""
    return library().mock_place_of(address)


@functools.cache
def emulated_extension():
    """The extension's real bindings, built for the CPU, and the variable that sends their launches to the mock."""
    from tests import emulator

    module = emulator._load()
    diversion = c_void_p.in_dll(ctypes.CDLL(module.__file__), "divert_launch")
    diversion.value = ctypes.cast(library().mock_extension_launch, c_void_p).value
    return module, diversion


def binding(name):
    """What the package gets for a name in the extension. `arithmetic` replaces this."""
    return getattr(emulated_extension()[0], name)


def install():
    """Stand in for the libraries that no preload can reach: cuDNN, the profiler's CUPTI and our extension."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.enabled = False
    torch.profiler.supported_activities = lambda: {torch.profiler.ProfilerActivity.CPU}

    def attribute(name):
        if name.startswith("__"):
            raise AttributeError(name)
        return binding(name)

    module = sys.modules[extension._MODULE] = types.ModuleType(extension._MODULE)
    module.build = "for the mock GPU"
    module.device_problem = lambda: ""
    module.__getattr__ = attribute
