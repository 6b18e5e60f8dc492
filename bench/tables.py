"""Records as tables, for the terminal and for Markdown."""

import dataclasses
from collections.abc import Sequence

import rich.box
import rich.table

from bench.results import Comparison, Record, Result


@dataclasses.dataclass
class Table:
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def for_terminal(self) -> rich.table.Table:
        headings, rows = self._filled_columns()
        table = rich.table.Table(
            *(rich.table.Column(heading, overflow="fold") for heading in headings),
            title=self.title,
            caption="\n".join(self.notes),
            title_justify="left",
            caption_justify="left",
            box=rich.box.SIMPLE_HEAD,
            min_width=78,
        )
        for row in rows:
            table.add_row(*row)
        return table

    def as_markdown(self) -> str:
        headings, rows = self._filled_columns()
        lines = [f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)]
        return "\n\n".join(["\n".join(lines), *self.notes])

    def _filled_columns(self) -> tuple[list[str], list[list[str]]]:
        kept = [index for index in range(len(self.headings)) if any(row[index] for row in self.rows)]
        return [self.headings[index] for index in kept], [[row[index] for index in kept] for row in self.rows]


def _text(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def _figure(value: float | None) -> str:
    """Returns three significant digits, and no exponent."""
    return _text(value, "{:,.0f}" if value and value >= 99.95 else "{:#.3g}")


def _mebibytes(entry: Result) -> str:
    return _text(entry["peak_bytes"] and entry["peak_bytes"] / 2**20, "{:,.1f}")


def _machine(record: Record) -> str:
    return ", ".join(f"{name} {value}" for name, value in record["machine"].items())


def describe_run(record: Record) -> str:
    ceilings = record["ceilings"]
    matmuls = [f"{_figure(rate / 1e12)} in {dtype.removeprefix('torch.')}" for dtype, rate in ceilings["flops"].items()]
    description = (
        f"{_machine(record)}. Ceilings: {_figure(ceilings['bytes'] / 1e9)} GB/s copying; TFLOP/s of "
        f"{' and '.join(matmuls)}."
    )
    if record["machine"]["GPU"] == "none":
        description += " No GPU: these are times of the torch path on the CPU, and say nothing of the kernels."
    return description


def _unable(results: Sequence[Result]) -> list[str]:
    entries = [item for result in results for item in result["contenders"].items()]
    reasons = dict.fromkeys(f"{name} ({entry['unable']})" for name, entry in entries if entry["unable"])
    return [f"Left out of at least one case: {'; '.join(reasons)}."] if reasons else []


def of_contenders(result: Result) -> Table:
    rows = [
        [
            name,
            _figure(entry["median_ms"]),
            _text(entry["spread"], "{:.0%}"),
            _figure(entry.get("gpu_busy_ms")),
            _figure(entry["graphed_ms"]),
            _mebibytes(entry),
            _text(entry["error"], "{:.1%}"),
            _text(entry["first_call_s"], "{:.1f}"),
        ]
        for name, entry in result["contenders"].items()
        if entry["median_ms"]
    ]
    headings = "Contender", "ms", "Spread", "GPU busy ms", "Graphed ms", "Peak MiB", "Off by", "First call s"
    return Table(result["name"], headings, rows, _unable([result]))


def of_smoke_test(results: Sequence[Result]) -> Table:
    """Returns who ran and agreed. A quick run's sizes are too small for its times to mean anything."""
    rows = [
        [
            result["name"],
            "; ".join(name for name, entry in result["contenders"].items() if not entry["unable"]),
        ]
        for result in results
    ]
    return Table("A smoke test at toy sizes, which says nothing of speed", ("Case", "Ran"), rows, _unable(results))


def of_ratios(comparisons: Sequence[Comparison]) -> Table:
    rows = [
        [
            row.name,
            _text(row.ratio, "{:.2f}x") or "failed",
            _text(row.stock_ratio, "{:.2f}x"),
            _text(row.graphed_ratio, "{:.2f}x"),
            _text(row.share_of_ceiling, "{:.0%}"),
        ]
        for row in comparisons
    ]
    headings = "Case", "Against the best peer", "Against stock peers", "Both graphed", "Of ceiling"
    return Table("Our speed: a peer's time over ours", headings, rows)


def _times(entry: Result) -> str:
    times = _figure(entry["median_ms"])
    if entry["graphed_ms"]:
        times += f" [{_figure(entry['graphed_ms'])}]"
    return f"{times} ±{entry['spread'] / 2:.0%}"


def in_full(comparisons: Sequence[Comparison]) -> Table:
    """Returns `of_ratios`, with the two times behind each ratio."""

    def details(row: Comparison) -> list[str]:
        if row.peer is None:
            return [""] * 3
        entries = row.result["contenders"]
        return [_times(entries[row.ours]), _times(entries[row.peer]), row.peer]

    ratios = of_ratios(comparisons)
    headings = *ratios.headings, "Ours, ms", "Best peer, ms", "Best peer"
    rows = [[*cells, *details(row)] for cells, row in zip(ratios.rows, comparisons, strict=True)]
    return Table(ratios.title, headings, rows, _unable([row.result for row in comparisons]))


def of_every_contender(results: Sequence[Result]) -> Table:
    rows = []
    for result in results:
        case = result["name"].partition("/")[2]
        for name, entry in result["contenders"].items():
            if not entry["unable"]:
                rows.append([case, name, _times(entry), _figure(entry.get("gpu_busy_ms")), _mebibytes(entry)])
                case = ""
    return Table("Every contender", ("Case", "Contender", "ms", "GPU busy ms", "Peak MiB"), rows)


def describe_counts(record: Record) -> str:
    return f"Counts for {record['arch']}, made without running on a GPU. They are not speeds. {_machine(record)}."


def of_kernels(record: Record) -> Table:
    def against_least(row: Result, what: str) -> str:
        return f"{row[what] / row[f'least_{what}']:.2f}" if row.get(what) and row[f"least_{what}"] else ""

    rows = [
        [
            row["work"],
            row["kernel"],
            against_least(row, "bytes"),
            against_least(row, "flops"),
            str(row["registers"]),
            str(row["spilled_bytes"]),
            f"{row['shared_memory'] / 1024:.1f}",
        ]
        for row in record["kernels"]
    ]
    headings = "Work", "Kernel", "Bytes / bound", "FLOPs / bound", "Registers", "Spilled bytes", "Shared KiB"
    return Table("Counts: kernels", headings, rows)


def of_host_work(record: Record) -> Table:
    def both(row: Result, what: str, form: str, unit: float = 1) -> str:
        return " / ".join(form.format(row[side][what] / unit) for side in ("ours", "stock") if what in row[side])

    rows = [
        [
            row["work"],
            row["peer"],
            both(row, "launches", "{:,.0f}"),
            both(row, "syncs", "{:.2g}"),
            both(row, "host_us", "{:,.0f}"),
            both(row, "peak_bytes", "{:,.0f}", 2**20),
        ]
        for row in record["host"]
    ]
    headings = "Work", "Stock", "Launches", "Host syncs", "Host time, us", "Peak MiB"
    note = f"Each pair is ours / stock. `import fusedformer` adds {record['import_ms']:.0f} ms to `import torch`."
    return Table("Counts: the host's work", headings, rows, [note])


OF_COUNTS = {"host": of_host_work, "kernels": of_kernels}
