"""Proof without a GPU: run the real kernels on CPU tensors, compile them for any GPU, and judge accuracy.

This is the only code that patches Triton, and it does so only inside its `with` blocks.
"""

from fusedformer.testing.accuracy import Error, assert_accurate, measure_errors
from fusedformer.testing.launches import GPUS, CompiledLaunch, Launch, compile_for, interpret, record_launches

__all__ = [
    "GPUS",
    "CompiledLaunch",
    "Error",
    "Launch",
    "assert_accurate",
    "compile_for",
    "interpret",
    "measure_errors",
    "record_launches",
]
