"""A mock H100, for machines with no GPU: docs/testing.md says how to use it, and what it cannot show.

`cuda.cpp` is preloaded in the place of the CUDA runtime, cuBLAS and the driver, so that unmodified torch and Triton
take their CUDA paths. `driver.py` reads what reached it, `arithmetic.py` computes on the CPU what its kernels do not,
and `plugin.py` sends marked tests there. This module imports no torch, since it runs before the preload.
"""

import functools
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

ACTIVE = "MOCK_GPU" in os.environ
"""Whether this process runs on the mock."""


def _site_packages(package):
    spec = importlib.util.find_spec(package)
    return spec and Path(spec.origin).parents[1]


def _headers():
    """CUDA's own, from the wheels that torch brings. Only Triton's copy has the crt/ folder that they include."""
    return _site_packages("torch") / "nvidia/cu13/include", _site_packages("triton") / "triton/backends/nvidia/include"


def why_unavailable():
    """Returns why the mock cannot run here, or None if it can."""
    if platform.system() != "Linux" or not shutil.which("g++"):
        return "the mock GPU needs Linux and g++"
    if not _site_packages("triton") or not all(folder.is_dir() for folder in _headers()):
        return "the mock GPU needs Triton, and torch's build for CUDA 13"
    if any(Path("/dev").glob("nvidia*")) or Path("/dev/dxg").exists():
        return "the mock GPU stands aside for a real driver"
    return None


@functools.cache
def _build():
    source = HERE / "cuda.cpp"
    folder = ROOT / "build/mock_gpu" / hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / "libcuda.so.1"
    link = folder / "libcuda.so"
    with FileLock(folder / "lock"):
        if not link.exists():
            includes = [f"-isystem{headers}" for headers in _headers()]
            linking = ["-shared", "-fPIC", "-Wl,-soname=libcuda.so.1,-Bsymbolic"]
            subprocess.run(
                ["g++", "-std=c++20", "-O1", "-Wall", *includes, *linking, source, "-o", library], check=True
            )
            link.symlink_to(library.name)
    return library


def environment(arithmetic=True):
    """The variables under which a process, and every process that it starts, sees the mock."""
    library = _build()
    return os.environ | {
        "MOCK_GPU": "arithmetic" if arithmetic else "launches",
        "LD_PRELOAD": str(library),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE / "startup"), str(ROOT), os.environ.get("PYTHONPATH")])),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "PYTORCH_KERNEL_CACHE_PATH": str(library.parent),
    }
