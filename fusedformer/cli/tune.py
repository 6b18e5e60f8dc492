"""`fusedformer tune`."""

import functools
import time
from collections.abc import Mapping
from typing import Annotated

import torch
import typer
from rich.console import Console

from fusedformer.graphs import Graph
from fusedformer.kernels.launching import runtime, tiles, tuned
from fusedformer.kernels.launching.runtime import Tile
from fusedformer.ops.tuning import tuner
from fusedformer.ops.tuning.workloads import all_workloads
from fusedformer.timing import time_in_turns

_SECONDS_PER_TIMING = 0.1


def tune(
    names: Annotated[list[str] | None, typer.Argument(help="Tune the workloads whose names hold any of these.")] = None,
    minutes: Annotated[float | None, typer.Option(min=0, help="Start on no further kernel after this long.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Skip what is already stored for this GPU.")] = False,
) -> None:
    """Time candidate tiles on this GPU, and store the fastest correct ones for later runs."""
    started = time.monotonic()
    workloads = [workload for workload in all_workloads() if not names or any(name in workload.name for name in names)]
    if not workloads:
        known = ", ".join(workload.name for workload in all_workloads())
        raise typer.BadParameter(f"no workload's name holds any of {names}; they are: {known}")
    console = Console(highlight=False, markup=False, soft_wrap=True)
    device = _gpu()
    if device is None:
        console.print("There is no GPU here, and the torch path has nothing to tune.")
        raise typer.Exit(1)

    gpu = runtime.gpu_of(torch.empty(0, device=device))
    stored = list(tuned.load(gpu)) if resume else []
    with console.status("Compiling and timing candidates"):
        for finding in tuner.tune(workloads, device, _time_in_a_graph, _screen, skip=stored):
            console.print(f"{finding.slot}: {_describe(finding.slot, finding.choice)} ({finding.gain:.2f}x)")
            for candidate, reason in finding.rejected.items():
                console.print(f"  rejected {_describe(finding.slot, candidate)}: {reason}", style="yellow")
            if minutes is not None and time.monotonic() - started > 60 * minutes:
                console.print("Out of time: run this again with --resume.")
                break
    console.print(f"Stored in {tuned.path_for(gpu)}")


def _gpu() -> torch.device | None:
    return torch.device("cuda") if torch.cuda.is_available() else None


def _screen(steps: Mapping[Tile, tuner.Step]) -> dict[Tile, str]:
    from fusedformer.testing.screening import screen  # which imports Triton

    return screen(steps)


def _time_in_a_graph(step: tuner.Step) -> float:
    """Returns the step's milliseconds on the GPU. Called eagerly, many steps would take longer on the host."""
    device = torch.device("cuda")
    graph = Graph(device)
    for _ in range(2):  # the second call captures
        graph.run(step)
    if not graph.is_captured:
        raise RuntimeError("tune: a workload could not be captured in a CUDA graph, so its kernels cannot be timed")
    replay = functools.partial(graph.run, step)
    return time_in_turns({"step": replay}, device, seconds=_SECONDS_PER_TIMING)["step"].median_ms


def _describe(slot: str, choice: Tile) -> str:
    if slot.startswith("ffn") and choice == tiles.ELEMENTWISE:
        return "cuBLAS, then an elementwise kernel"
    sizes = " x ".join(str(size) for size in (choice.rows, choice.cols, choice.block_k) if size)
    cap = f", at most {choice.registers} registers" if choice.registers else ""
    return f"{sizes}, {choice.warps} warps, {choice.stages} stages{cap}"
