"""The command line of the benchmarks."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from bench import page, results, tables
from bench.case import Case, Setting
from bench.cases import all_cases
from bench.ceilings import measure_ceilings
from bench.counts import count_everything
from bench.plots import plot_ratios
from bench.runner import Runner
from fusedformer.cli.machine import default_device, describe_machine

app = typer.Typer(add_completion=False, help="With no command, `run`.")
console = Console(markup=False, highlight=False)


@app.command()
def run(
    names: Annotated[list[str] | None, typer.Argument(help="Run the cases whose names hold any of these.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="A smoke test: toy sizes, and no ratios.")] = False,
    list_only: Annotated[bool, typer.Option("--list", help="Name the cases and stop.")] = False,
    minutes: Annotated[float | None, typer.Option(min=0, help="Start no case that may end after this long.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Skip the cases that the JSON file has.")] = False,
    jobs: Annotated[int, typer.Option(min=1, help="Compile this many cases at once, each in a process.")] = 1,
    patience: Annotated[float, typer.Option(min=1, help="The seconds that a contender may take to compile.")] = 300,
    lock: Annotated[Path | None, typer.Option(help="Hold a lock on this file while a case is timed.")] = None,
    translator: Annotated[Path | None, typer.Option(exists=True, help="A run of `fusedformer train`.")] = None,
    lines: Annotated[Path | None, typer.Option(exists=True, help="Text for that translator.")] = None,
    out: Annotated[Path, typer.Option(help="The JSON file, saved after each case.")] = Path("bench.json"),
) -> None:
    """Time fusedformer beside its peers, on the GPU if there is one. Other commands: counts, docs."""
    started = time.monotonic()
    if (translator is None) != (lines is None):
        raise typer.BadParameter("give both --translator and --lines, or neither")
    setting = Setting(default_device(), quick, translator, lines)
    every_case = list(all_cases(setting))
    cases = _named(every_case, names)
    if list_only:
        print(*(case.name for case in cases), sep="\n")
        return

    try:
        record = results.load_or_start(out, describe_machine(), quick)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--out") from None
    record["ceilings"] = record["ceilings"] or measure_ceilings(setting)
    if not quick:
        console.print(tables.describe_run(record))
    finished = {result["name"] for result in record["cases"]} if resume else set()
    waiting = [case for case in cases if case.name not in finished]
    longest = 0.0
    runner = Runner(all_cases, setting, patience, lock)
    while waiting:
        group = waiting[:jobs]
        waiting = waiting[jobs:]
        group_started = time.monotonic()
        for case, measurements in runner.run_apart(group) if jobs > 1 else runner.run_here(group):
            result = results.summarise(case, measurements, setting, record["ceilings"])
            results.add(record, result, [known.name for known in every_case])
            results.save(out, record)
            shown = case.name if quick else tables.of_contenders(result).for_terminal()
            console.print(shown, f"At {time.monotonic() - started:.0f} s.")
        longest = max(longest, time.monotonic() - group_started)
        if waiting and minutes is not None and time.monotonic() - started + longest > 60 * minutes:
            console.print(f"Out of time, with {len(waiting)} cases left: run this again with --resume.")
            break

    chosen = {case.name for case in cases}
    of_chosen = [result for result in record["cases"] if result["name"] in chosen]
    comparisons = results.comparisons(of_chosen)
    if quick:
        console.print(tables.of_smoke_test(of_chosen).for_terminal(), f"Saved {out}.")
    else:
        plot_ratios(record, out.with_suffix(".svg"))
        console.print(tables.of_ratios(comparisons).for_terminal(), f"Saved {out} and {out.with_suffix('.svg')}.")
    _exit_if_any_failed(comparisons)


def _exit_if_any_failed(comparisons: list[results.Comparison]) -> None:
    failed = [row.name for row in comparisons if row.result["contenders"][row.ours]["unable"]]
    without_peer = [row.name for row in comparisons if row.ratio is None and row.name not in failed]
    if failed:
        console.print(f"fusedformer failed in: {'; '.join(failed)}")
    if without_peer:
        console.print(f"No peer ran in: {'; '.join(without_peer)}")
    if failed or without_peer:
        raise typer.Exit(1)


def _named(cases: list[Case], names: list[str] | None) -> list[Case]:
    for name in names or ():
        if not any(name in case.name for case in cases):
            raise typer.BadParameter(f"no case's name holds {name!r}; --list shows them")
    return [case for case in cases if not names or any(name in case.name for name in names)]


@app.command()
def counts(out: Annotated[Path, typer.Option(help="The JSON file.")] = Path("counts.json")) -> None:
    """Count launches and host time on the mock GPU, and each kernel's bytes, FLOPs and registers."""
    record = {"kind": "counts", "machine": describe_machine(), **count_everything()}
    results.save(out, record)
    console.print(tables.describe_counts(record))
    for make_table in tables.OF_COUNTS.values():
        console.print(make_table(record).for_terminal())


@app.command()
def docs() -> None:
    """Rewrite the figures in README.md and docs/benchmarks.md from bench/results/."""
    for path in page.PAGES:
        path.write_text(page.filled(path.read_text(encoding="utf-8"), page.RESULTS), encoding="utf-8")


if __name__ == "__main__":
    arguments = sys.argv[1:]
    app(arguments if arguments[:1] in (["run"], ["counts"], ["docs"]) else ["run", *arguments], "python -m bench")
