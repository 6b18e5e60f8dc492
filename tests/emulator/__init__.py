"""The CUDA C++ kernels under test: on the GPU if there is one, else the same source built for the CPU."""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path
from unittest import mock

import torch

import fusedformer as ff
from fusedformer.kernels.cuda import extension
from fusedformer.kernels.launching import runtime
from fusedformer.ops.support.backends import simulating
from fusedformer.testing.launches import _nan_in_fresh_buffers
from tests.helpers import DEVICE

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

# Few processors and little shared memory, so that small inputs reach every loop.
SMALL_GPU = runtime.Gpu("sm_90", sm_count=1, shared_memory=16 * 1024)


def build(sanitize="", csrc=ROOT / "csrc"):
    """The library's path. It is compiled once for each state of the sources."""
    flags = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", '-DFUSEDFORMER_BUILD="for the CPU"']
    flags += [f"-I{sysconfig.get_path('include')}", "-isystem", f"{torch.__path__[0]}/include"]  # torch has pybind11
    checks = [f"-fsanitize={sanitize}", "-fno-sanitize-recover=all", "-g1"] if sanitize else []
    kernel_flags = [*flags, *checks, "-O1", "-Wall", "-Wno-unknown-pragmas", "-include", HERE / "cuda_on_cpu.h"]
    kernels = [path for path in sorted(csrc.glob("*.cu")) if path.name != "device.cu"]
    headers = [*sorted(csrc.glob("*.h")), *sorted(csrc.glob("*.cuh")), HERE / "cuda_on_cpu.h"]
    objects = [_compile([*flags, "-c"], [csrc / "bindings.cpp"], [csrc / "launchers.h"], ".o")]
    for source in (*kernels, HERE / "cuda_on_cpu.cpp"):
        objects.append(_compile([*kernel_flags, f"-I{ROOT / 'csrc'}", "-c", "-xc++"], [source], headers, ".o"))
    return _compile([*checks, "-shared"], objects, [], ".so")


def _compile(flags, inputs, headers, suffix):
    key = repr([flags, torch.__version__, [path.read_bytes() for path in (*inputs, *headers)]])
    output = ROOT / "build/emulator" / (hashlib.sha256(key.encode()).hexdigest()[:16] + suffix)
    output.parent.mkdir(parents=True, exist_ok=True)
    with open(output.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # parallel test workers share the work
        if not output.exists():
            partial = output.with_suffix(".partial")
            subprocess.run(["g++", *flags, *inputs, "-o", partial], check=True)
            partial.rename(output)
    return output


@functools.cache
def _load():
    path = os.environ.get("FUSEDFORMER_EMULATOR") or build()  # the sanitizer tests name their own build
    spec = importlib.util.spec_from_file_location("emulated._cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def kernel_log():
    """The name of every kernel that the emulator has launched."""
    read = ctypes.CDLL(_load().__file__).launch_log
    read.restype = ctypes.c_char_p
    return read().decode().split()


@contextlib.contextmanager
def torch_path_running():
    with ff.backend("torch"), _nan_in_fresh_buffers():
        yield


@contextlib.contextmanager
def extension_running(gpu=SMALL_GPU):
    """Forces the extension, with NaN in fresh buffers. Yields the names of the bindings called."""
    calls, real_launch = [], extension.launch

    def launch(name, *arguments, **keywords):
        real_launch(name, *arguments, **keywords)
        calls.append(name)

    with contextlib.ExitStack() as stack:
        if DEVICE == "cpu":
            stack.enter_context(mock.patch.object(extension, "emulator", _load()))
            stack.enter_context(simulating(gpu))
        stack.enter_context(mock.patch.object(extension, "launch", launch))
        stack.enter_context(_nan_in_fresh_buffers())
        stack.enter_context(ff.backend("kernels"))
        yield calls
