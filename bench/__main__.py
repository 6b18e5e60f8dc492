"""The command line of the benchmarks."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from bench import page, results, tables
from bench.case import Setting
from bench.cases import all_cases
from bench.ceilings import measure_ceilings
from bench.counts import count_everything
from bench.measure import measure
from bench.plots import plot_ratios
from fusedformer.cli.machine import default_device, describe_machine

app = typer.Typer(add_completion=False, help="With no command, `run`.")
console = Console(markup=False, highlight=False)


@app.command()
def run(
    names: Annotated[list[str] | None, typer.Argument(help="Run the cases whose names hold any of these.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Small sizes, and no compiled peers.")] = False,
    list_only: Annotated[bool, typer.Option("--list", help="Name the cases and stop.")] = False,
    minutes: Annotated[float | None, typer.Option(min=0, help="Start no case that may end after this long.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Skip the cases that the JSON file has.")] = False,
    out: Annotated[Path, typer.Option(help="The JSON file, saved after each case.")] = Path("bench.json"),
) -> None:
    """Time fusedformer beside its peers, on the GPU if there is one. Other commands: counts, docs."""
    started = time.monotonic()
    setting = Setting(default_device(), quick)
    every_case = list(all_cases(setting))
    for name in names or ():
        if not any(name in case.name for case in every_case):
            raise typer.BadParameter(f"no case's name holds {name!r}; --list shows them")
    cases = [case for case in every_case if not names or any(name in case.name for name in names)]
    if list_only:
        print(*(case.name for case in cases), sep="\n")
        return

    try:
        record = results.load_or_start(out, describe_machine(), quick)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--out") from None
    record["ceilings"] = record["ceilings"] or measure_ceilings(setting)
    console.print(tables.describe_run(record))
    finished = {result["name"] for result in record["cases"]} if resume else set()
    waiting, longest = [case for case in cases if case.name not in finished], 0.0
    while waiting:
        case, case_started = waiting.pop(0), time.monotonic()
        result = results.summarise(case, measure(case, setting), setting, record["ceilings"])
        results.add(record, result, [known.name for known in every_case])
        results.save(out, record)
        console.print(tables.of_contenders(result).for_terminal())
        longest = max(longest, time.monotonic() - case_started)
        if waiting and minutes is not None and time.monotonic() - started + longest > 60 * minutes:
            console.print(f"Out of time, with {len(waiting)} cases left: run this again with --resume.")
            break

    chosen = [result for result in record["cases"] if result["name"] in {case.name for case in cases}]
    console.print(tables.of_ratios(chosen).for_terminal())
    plot_ratios(record, out.with_suffix(".svg"))
    console.print(f"Saved {out} and {out.with_suffix('.svg')}.")
    if failed := [result["name"] for result in chosen if results.has_failed(result)]:
        console.print(f"fusedformer failed in: {'; '.join(failed)}")
        raise typer.Exit(1)


@app.command()
def counts(out: Annotated[Path, typer.Option(help="The JSON file.")] = Path("counts.json")) -> None:
    """Count bytes, FLOPs, registers, launches and host time. Needs Triton, but no GPU."""
    record = {"kind": "counts", "machine": describe_machine(), **count_everything()}
    results.save(out, record)
    console.print(tables.describe_counts(record))
    for make_table in tables.OF_COUNTS.values():
        console.print(make_table(record).for_terminal())


@app.command()
def docs() -> None:
    """Rewrite the tables of docs/benchmarks.md from bench/results/."""
    page.PAGE.write_text(page.filled(page.PAGE.read_text(), page.RESULTS))


if __name__ == "__main__":
    arguments = sys.argv[1:]
    app(arguments if arguments[:1] in (["run"], ["counts"], ["docs"]) else ["run", *arguments], "python -m bench")
