"""The choice of backend for the ops whose kernels are CUDA C++."""

from torch import Tensor

from fusedformer.kernels import extension, runtime
from fusedformer.ops.backends import forced_backend, use_kernels
from fusedformer.ops.library import run_at_trace_time


def use_extension(op: str, tensor: Tensor, obstacle: str | None = None) -> bool:
    """As `use_kernels`. Triton's interpreter cannot run CUDA C++, so inside it these ops take the torch path."""
    if tensor.is_cpu and runtime.simulated_gpu is not None and extension.emulator is None:
        return False
    if obstacle is None and tensor.is_cuda and forced_backend() != "torch":
        obstacle = _extension_obstacle(tensor.device.index)
    return use_kernels(op, tensor, obstacle)


@run_at_trace_time
def _extension_obstacle(index: int) -> str | None:
    return extension.obstacle(index)
