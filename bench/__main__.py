"""The command line of the benchmarks."""

import json
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console

from bench import report
from bench.case import OURS, Setting
from bench.cases import all_cases
from bench.measure import measure
from fusedformer.cli.machine import describe_machine


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Run the cases whose names hold any of these.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Small sizes, and no compiled peers.")] = False,
    list_only: Annotated[bool, typer.Option("--list", help="Name the cases and stop.")] = False,
    out: Annotated[Path, typer.Option(help="The JSON file, rewritten after each case.")] = Path("bench.json"),
) -> None:
    """Time fusedformer beside its peers, on the GPU if there is one."""
    setting = Setting(torch.device("cuda" if torch.cuda.is_available() else "cpu"), quick)
    cases = [case for case in all_cases(setting) if not names or any(name in case.name for name in names)]
    if not cases:
        raise typer.BadParameter(f"no case's name holds any of {names}; --list shows them")
    if list_only:
        print(*(case.name for case in cases), sep="\n")
        return

    console = Console()
    machine = describe_machine()
    console.print(", ".join(f"{key} {value}" for key, value in machine.items()), highlight=False)
    if not setting.on_gpu:
        console.print("No GPU: these are times of the torch path on the CPU, and say nothing of the kernels.")
    results = []
    out.parent.mkdir(parents=True, exist_ok=True)
    for case in cases:
        results.append(report.summarise(case, measure(case, setting)))
        console.print(report.table(results[-1]))
        out.write_text(json.dumps({"machine": machine, "quick": quick, "cases": results}, indent=1) + "\n")
    if any(entry["unable"] for r in results for name, entry in r["contenders"].items() if name.startswith(OURS)):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
