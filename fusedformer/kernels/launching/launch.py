"""The one place where a Triton kernel is launched."""

from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources

from fusedformer.kernels.launching import runtime
from fusedformer.kernels.launching.runtime import Tile


def launch(kernel: triton.JITFunction, programs: int, tile: Tile, on: Tensor, *args: Any, **options: Any) -> None:
    """Run `programs` programs on the device of the tensor `on`, in that device's current stream.

    The grid has one axis, because the other two stop at 65,535.
    """
    if programs == 0:
        return
    gpu = runtime.gpu_of(on)
    options["enable_fp_fusion"] = True  # fused multiply-adds, which are off by default from Triton 3.10
    if tile.registers and gpu.arch.startswith("sm_"):
        options["maxnreg"] = tile.registers
    with torch.cuda.device(on.get_device()):  # -1, for an interpreted CPU tensor, switches nothing
        for stages in range(tile.stages, 0, -1):
            try:
                run_kernel(kernel, programs, args, {"num_warps": tile.warps, "num_stages": stages, **options})
                return
            except OutOfResources:  # a shallower pipeline needs less shared memory
                if stages == 1:
                    raise


def run_kernel(kernel: triton.JITFunction, programs: int, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    """Hand one launch to Triton. `fusedformer.testing` replaces this step."""
    compiled = kernel.run(*args, grid=(programs,), warmup=False, **options)
    if runtime.current.trace is not None:
        runtime.current.trace.steps.append(runtime.TracedLaunch(compiled, programs, args))


def dot_precision(dtype: torch.dtype) -> str:
    """Returns how `tl.dot` is to multiply: fp32 follows torch's TF32 setting, which Triton's default would ignore."""
    allows_tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allows_tf32 and not torch.version.hip else "ieee"
