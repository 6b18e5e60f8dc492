"""The one importer of the CUDA C++ extension, and the checks on whatever crosses over to it."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

# Set by tests to the same source built for the CPU.
emulator: ModuleType | None = None

# The extension's `Dtype` enum.
DTYPE_CODES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}

_MODULE = "fusedformer.kernels._cuda"


@functools.cache
def _load() -> ModuleType:
    return importlib.import_module(_MODULE)


def is_built() -> bool:
    """Whether the extension was built and loads. That takes no GPU and no driver."""
    return _why_not_loaded() is None


def _why_not_loaded() -> str | None:
    try:
        _load()
    except ModuleNotFoundError:
        return "the CUDA extension was not built (install g++, then reinstall fusedformer)"
    except ImportError as error:
        return f"the CUDA extension does not load ({error})"
    return None


@functools.cache
def why_unusable(index: int) -> str | None:
    """Returns why the extension cannot run on that GPU, or None if it can."""
    if torch.version.hip:
        return "the CUDA extension does not run on AMD GPUs"
    if reason := _why_not_loaded():
        return reason
    with torch.cuda.device(index):
        problem = _load().device_problem()
    return f"the CUDA extension cannot run here ({problem})" if problem else None


def status() -> str:
    """Returns one line: that the extension is built and usable, or why not."""
    if not torch.cuda.is_available():
        return _why_not_loaded() or f"built {_load().build}; unused, because there is no GPU"
    return why_unusable(torch.cuda.current_device()) or f"built {_load().build}; usable"


def module() -> ModuleType:
    return emulator or _load()


def pointer(tensor: Tensor | None, dtype: torch.dtype, device: torch.device, size: int | None = None) -> int:
    """Returns the address of `tensor`, or 0 for None. With `size`, it must be that many contiguous elements."""
    if tensor is None:
        return 0
    if tensor.dtype != dtype or tensor.device != device:
        raise TypeError(f"a kernel needs {dtype} on {device}, but was given {tensor.dtype} on {tensor.device}")
    if size is not None and not (tensor.numel() == size and tensor.is_contiguous()):
        raise ValueError(
            f"a kernel needs {size} contiguous elements, but was given shape {list(tensor.shape)} "
            f"with strides {list(tensor.stride())}"
        )
    address = tensor.data_ptr()
    if address % dtype.itemsize:
        raise ValueError(f"a kernel needs {dtype} aligned to {dtype.itemsize} bytes, but was given {address:#x}")
    return address


def launch(name: str, device: torch.device, **arguments: float) -> None:
    """Call a binding on the current stream of `device`. It raises if a launch fails."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            getattr(_load(), name)(**arguments, stream=torch.cuda.current_stream().cuda_stream)
    elif device.type == "cpu" and emulator is not None:
        getattr(emulator, name)(**arguments, stream=0)
    else:
        raise RuntimeError(f"{name}: the CUDA extension was given {device} tensors")
