"""`fusedformer tune`."""

from typing import Annotated

import torch
import typer
from rich.console import Console

from fusedformer.kernels.launching import runtime, tiles, tuned
from fusedformer.kernels.launching.runtime import Tile
from fusedformer.ops.tuning import tuner
from fusedformer.ops.tuning.workloads import all_workloads


def tune(
    names: Annotated[list[str] | None, typer.Argument(help="Tune the workloads whose names hold any of these.")] = None,
) -> None:
    """Time candidate tiles on this GPU, and store the fastest correct ones for later runs."""
    workloads = [workload for workload in all_workloads() if not names or any(name in workload.name for name in names)]
    if not workloads:
        known = ", ".join(workload.name for workload in all_workloads())
        raise typer.BadParameter(f"no workload's name holds any of {names}; they are: {known}")
    console = Console(highlight=False, markup=False, soft_wrap=True)
    device = _gpu()
    if device is None:
        console.print("There is no GPU here, and the torch path has nothing to tune.")
        raise typer.Exit(1)

    with console.status("Compiling and timing candidates"):
        for finding in tuner.tune(workloads, device, _time_on_gpu):
            console.print(f"{finding.slot}: {_describe(finding.choice)} ({finding.gain:.2f}x)")
            for candidate, reason in finding.rejected.items():
                console.print(f"  rejected {_describe(candidate)}: {reason}", style="yellow")
    console.print(f"Stored in {tuned.path_for(runtime.gpu_of(torch.empty(0, device=device)))}")


def _gpu() -> torch.device | None:
    return torch.device("cuda") if torch.cuda.is_available() else None


def _time_on_gpu(step: tuner.Step) -> float:
    from triton.testing import do_bench

    return do_bench(step, return_mode="median")


def _describe(choice: Tile) -> str:
    if choice == tiles.ELEMENTWISE:
        return "cuBLAS, then an elementwise kernel"
    sizes = " x ".join(str(size) for size in (choice.rows, choice.cols, choice.block_k) if size)
    cap = f", at most {choice.registers} registers" if choice.registers else ""
    return f"{sizes}, {choice.warps} warps, {choice.stages} stages{cap}"
