"""Compiles calls for the current GPU, side by side, and finds those that must not be run."""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
import triton
from triton.compiler import CompiledKernel

from fusedformer.kernels.launching import runtime
from fusedformer.testing.launches import launching_with
from fusedformer.testing.machine_code import CompiledLaunch

Key = TypeVar("Key", bound=Hashable)
Call = Callable[[], object]


def screen(calls: Mapping[Key, Call]) -> dict[Key, str]:
    """Returns why, for each call whose kernels do not compile, do not fit, or hold one of ptxas's known mistakes.

    No Triton kernel runs meanwhile. The others' are in Triton's cache afterwards.
    """
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        with triton.AsyncCompileMode(threads, ignore_errors=True):
            for call in calls.values():
                with contextlib.suppress(Exception):  # the second pass reports it
                    _kernels_of(call)

        rejected: dict[Key, str] = {}
        kernels: dict[Key, list[CompiledKernel]] = {}
        for key, call in calls.items():
            try:
                kernels[key] = _kernels_of(call)
            except Exception as error:  # whatever Triton or its assembler raises for a shape that it cannot do
                rejected[key] = type(error).__name__

        distinct = list({kernel for of_one_call in kernels.values() for kernel in of_one_call})
        gpu = runtime.gpu_at(torch.cuda.current_device())
        faults = dict(zip(distinct, threads.map(functools.partial(_fault_in, gpu=gpu), distinct), strict=True))
    for key, of_one_call in kernels.items():
        if fault := next(filter(None, map(faults.get, of_one_call)), None):
            rejected[key] = fault
    return rejected


def _kernels_of(call: Call) -> list[CompiledKernel]:
    kernels = []

    def compile_only(kernel: triton.JITFunction, programs: int, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        kernels.append(kernel.run(*args, grid=(programs,), warmup=True, **options))

    # Backward stays in this thread, which is the one that `AsyncCompileMode` applies to.
    with launching_with(compile_only), torch.autograd.set_multithreading_enabled(False):
        call()
    return kernels


def _fault_in(kernel: CompiledKernel, gpu: runtime.Gpu) -> str | None:
    launch = CompiledLaunch(kernel.name, 0, kernel)
    if launch.shared_memory > gpu.shared_memory:
        return "too much shared memory"
    if gpu.arch == "sm_90" and (miscompiles := launch.miscompiles):
        return f"miscompiled: {miscompiles[0]}"
    return None
