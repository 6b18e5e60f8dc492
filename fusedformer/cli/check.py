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
    """Show versions and devices, and measure each kernel's error against the reference on this machine."""
    console = Console(highlight=False, markup=False)
    for name, value in (describe_machine() | {"Extension": extension.status()}).items():
        console.print(f"{name:12} {value}")
    if not check_kernels(console, [getattr(torch, dtype)] if dtype else KERNEL_DTYPES):
        raise typer.Exit(1)


def check_kernels(console: Console, dtypes: Sequence[torch.dtype]) -> bool:
    """Print a table of errors, and return whether all are within the accuracy rule."""
    from fusedformer.cli import probes

    device, failures = default_device(), []
    if device.type == "cpu":
        console.print("There is no GPU: Triton's kernels are interpreted on the CPU, if Triton is installed.")
    table = Table("Op", "Backend", "dtype", "Error", "Allowed", "", box=None)
    with console.status("Checking, forward and backward"):
        for dtype in dtypes:
            for probe in probes.probes(dtype, device):
                dtype_name = str(dtype).removeprefix("torch.")
                try:
                    backend, worst = probes.run(probe)
                except Exception as error:  # a kernel that does not compile must not hide the others' results
                    failures.append(f"{probe.name} in {dtype_name} raised {type(error).__name__}: {error}")
                    table.add_row(probe.name, "", dtype_name, "", "", "FAILED")
                    continue
                if not worst.passed:
                    failures.append(f"{probe.name} in {dtype_name}: {worst.name} is off by {worst.error:.2g}")
                verdict = "ok" if worst.passed else "FAILED"
                table.add_row(probe.name, backend, dtype_name, f"{worst.error:.1e}", f"{worst.allowed:.1e}", verdict)
    console.print(table)
    console.print("\n".join(failures) or f"All {table.row_count} checks passed.")
    return not failures
