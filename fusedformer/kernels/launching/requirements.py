"""What a machine needs for Triton kernels to run on its GPU."""

import functools
import importlib.util
import os
import shutil

import torch


@functools.cache
def why_unmet(index: int) -> str | None:
    """Returns why Triton kernels cannot run on that GPU, or None if they can. Imports Triton, if it is installed."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not torch.version.hip and torch.cuda.get_device_capability(index) < (8, 0):
        return "the kernels need compute capability 8.0 or later"
    return _why_triton_cannot_launch()


def _why_triton_cannot_launch() -> str | None:
    """Triton builds its launcher on the user's machine, with a C compiler and Python's headers."""
    import triton

    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # the compiler is missing or fails, or the driver's library cannot be found
        return f"Triton cannot build its launcher, which needs a C compiler and Python's headers ({error})"
    # Triton 3.6 builds another for each kernel, so finding the first in its cache proves nothing.
    has_compiler = triton.knobs.build.impl or os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if triton.__version__.startswith("3.6.") and not has_compiler:
        return "Triton cannot build its launcher, which needs a C compiler"
    return None
