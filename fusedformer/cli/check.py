"""`fusedformer check`"""

from collections.abc import Sequence
from typing import Annotated, Literal

import torch
import typer
from rich.console import Console
from rich.table import Table

from fusedformer.cli.machine import default_device, describe_machine
from fusedformer.kernels.cuda import extension
from fusedformer.ops.support.backends import KERNEL_DTYPES

Dtype = Literal["float16", "bfloat16", "float32"]


def check(dtype: Annotated[Dtype | None, typer.Option(help="Check only this one.")] = None) -> None:
    """Show versions and devices, and test each kernel on this machine: launched, replayed and in a CUDA graph."""
    console = Console(highlight=False, markup=False)
    for name, value in (describe_machine() | {"Extension": extension.status()}).items():
        console.print(f"{name:12} {value}")
    if not check_kernels(console, [getattr(torch, dtype)] if dtype else KERNEL_DTYPES):
        raise typer.Exit(1)


def check_kernels(console: Console, dtypes: Sequence[torch.dtype]) -> bool:
    """Print a table of errors, and return whether every check passed."""
    from fusedformer.cli import probe_runner, probes

    device = default_device()
    headings = ["Op", "Backend", "dtype", "Error", "Allowed"]
    if device.type == "cpu":
        console.print("There is no GPU: Triton's kernels are interpreted on the CPU, if Triton is installed.")
    else:
        headings += ["Replayed", "Graphed"]
    table = Table(*headings, "", box=None)
    failures = []
    with console.status("Checking, forward and backward"):
        for dtype in dtypes:
            dtype_name = str(dtype).removeprefix("torch.")
            for probe in probes.probes(dtype, device):
                try:
                    outcome = probe_runner.run(probe)
                except Exception as error:  # a kernel that does not compile must not hide the others' results
                    faults = [f"it raised {type(error).__name__}: {error}"]
                    cells = [probe.name, "", dtype_name, "", "", "", ""]
                else:
                    faults = outcome.faults
                    errors = f"{outcome.worst.error:.1e}", f"{outcome.worst.allowed:.1e}"
                    cells = [probe.name, outcome.backend, dtype_name, *errors, outcome.replayed, outcome.graphed]
                table.add_row(*cells[: len(headings)], "FAILED" if faults else "ok")
                failures += [f"{probe.name} in {dtype_name}: {fault}" for fault in faults]
    console.print(table)
    console.print("\n".join(failures) or f"All {table.row_count} checks passed.")
    return not failures
