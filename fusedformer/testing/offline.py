"""Triton's compiler with no GPU behind it."""

from typing import Any
from unittest import mock

from triton import JITFunction
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver
from triton.runtime.errors import OutOfResources

from fusedformer.kernels.launching.runtime import Gpu

_TENSOR_MEMORY_COLUMNS = 512  # on sm_100


class _AbsentDriver:
    """Answers what Triton asks before it compiles."""

    def __init__(self, arch: str) -> None:
        self._arch = arch

    def get_current_target(self) -> GPUTarget:
        if self._arch.startswith("gfx"):
            return GPUTarget("hip", self._arch, 64)
        return GPUTarget("cuda", int(self._arch.removeprefix("sm_")), 32)

    def get_current_device(self) -> str:
        return self._arch  # Triton keys its cache of kernels by device

    def get_current_stream(self, device: object) -> int:
        return 0


def compile_kernel(kernel: JITFunction, gpu: Gpu, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CompiledKernel:
    """Compile one launch, and refuse it as a real GPU would if it needs too much shared or tensor memory."""
    with mock.patch.object(driver, "_active", _AbsentDriver(gpu.arch)):
        compiled = kernel.run(*args, grid=None, warmup=True, **kwargs)
    if compiled.metadata.shared > gpu.shared_memory:
        raise OutOfResources(compiled.metadata.shared, gpu.shared_memory, "shared memory")
    tensor_memory = getattr(compiled.metadata, "tmem_size", None) or 0
    if tensor_memory > _TENSOR_MEMORY_COLUMNS:
        raise OutOfResources(tensor_memory, _TENSOR_MEMORY_COLUMNS, "tensor memory")
    return compiled
