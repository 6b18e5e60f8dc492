"""Records as tables, for the terminal and for Markdown."""

import dataclasses
from collections.abc import Callable, Sequence

import rich.box
import rich.table

from bench.results import Record, Result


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
            title=self.title, caption="\n".join(self.notes), title_justify="left", caption_justify="left",
            box=rich.box.SIMPLE_HEAD, min_width=78,
        )  # fmt: skip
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
    """Three significant digits, and no exponent."""
    return _text(value, "{:,.0f}" if value and value >= 99.95 else "{:#.3g}")


def _mebibytes(entry: Result) -> str:
    return f"{entry['peak_bytes'] / 2**20:,.1f}"


def _machine(record: Record) -> str:
    return ", ".join(f"{name} {value}" for name, value in record["machine"].items())


def describe_run(record: Record) -> str:
    ceilings = record["ceilings"]
    products = [
        f"{_figure(rate / 1e12)} in {dtype.removeprefix('torch.')}" for dtype, rate in ceilings["flops"].items()
    ]
    no_gpu = " No GPU: these are times of the torch path on the CPU, and say nothing of the kernels."
    return (
        f"{_machine(record)}. Ceilings: {_figure(ceilings['bytes'] / 1e9)} GB/s copying; TFLOP/s of "
        f"{' and '.join(products)}.{no_gpu * (record['machine']['GPU'] == 'none')}"
    )


def _unable(results: Sequence[Result]) -> list[str]:
    cases: dict[str, list[str]] = {}
    for result in results:
        for name, entry in result["contenders"].items():
            if entry["unable"]:
                cases.setdefault(f"{name} ({entry['unable']})", []).append(result["name"])
    return [
        f"Not timed in {names[0] if len(names) == 1 else f'{len(names)} cases'}: {who}." for who, names in cases.items()
    ]


def of_contenders(result: Result) -> Table:
    rows = [
        [name, _figure(entry["median_ms"]), f"{entry['spread']:.0%}", _figure(entry["graphed_ms"]),
         _mebibytes(entry), f"{entry['first_call_s']:.2f}"]
        for name, entry in result["contenders"].items()
        if not entry["unable"]
    ]  # fmt: skip
    headings = "Contender", "ms", "Spread", "Graphed ms", "Peak MiB", "First call s"
    return Table(result["name"], headings, rows, _unable([result]))


def _verdict(result: Result) -> str:
    if result["target"] is None or result["ratio"] is None:
        return ""
    return f"{result['target']}x {'met' if result['ratio'] >= result['target'] else 'missed'}"


def of_ratios(results: Sequence[Result]) -> Table:
    rows = [
        [result["name"], _text(result["ratio"], "{:.2f}x"), _text(result["graphed_ratio"], "{:.2f}x"),
         _verdict(result), _text(result["share_of_ceiling"], "{:.0%}")]
        for result in results
    ]  # fmt: skip
    headings = "Case", "Ratio", "Graphed", "Target", "Of ceiling"
    return Table("The fastest peer's time over ours", headings, rows)


def in_full(results: Sequence[Result]) -> Table:
    """`of_ratios`, with the times and memory behind each ratio."""

    def details(result: Result) -> list[str]:
        able = {name: entry for name, entry in result["contenders"].items() if not entry["unable"]}
        times = {name: f"{_figure(entry['median_ms'])} ({entry['spread']:.0%})" for name, entry in able.items()}
        ours, peer = result["ours"], result["fastest_peer"]
        return [
            times.get(ours, "failed") + (f" {ours.partition(', ')[2]}" if ours and ", " in ours else ""),
            f"{times[peer]} {peer}" if peer else "",
            " / ".join(_mebibytes(able[name]) for name in (ours, peer) if name),
            "; ".join(f"{_figure(able[name]['median_ms'])} {name}" for name in able if name not in (ours, peer)),
        ]

    ratios = of_ratios(results)
    headings = *ratios.headings, "Ours, ms", "Fastest peer, ms", "Peak MiB, ours / peer", "Others, ms"
    rows = [[*row, *details(result)] for row, result in zip(ratios.rows, results, strict=True)]
    return Table(ratios.title, headings, rows, _unable(results))


def describe_counts(record: Record) -> str:
    return f"Counts for {record['arch']}, made without running on a GPU. They are not speeds. {_machine(record)}."


def of_kernels(record: Record) -> Table:
    def against_least(row: Result, what: str) -> str:
        return f"{row[what] / row[f'least_{what}']:.2f}" if row.get(what) and row[f"least_{what}"] else ""

    rows = [
        [row["work"], row["kernel"], against_least(row, "bytes"), against_least(row, "flops"),
         str(row["registers"]), str(row["spilled_bytes"]), f"{row['shared_memory'] / 1024:.1f}"]
        for row in record["kernels"]
    ]  # fmt: skip
    headings = "Work", "Kernel", "Bytes / least", "FLOPs / least", "Registers", "Spilled bytes", "Shared KiB"
    return Table("Counts: kernels", headings, rows)


def of_host_times(record: Record) -> Table:
    rows = [[f"`{row['op']}`", _figure(row["inference_us"]), _figure(row["training_us"])] for row in record["ops"]]
    note = f"`import fusedformer` adds {record['import_ms']:.0f} ms to `import torch`."
    return Table("Host time of a forward call", ("Op", "No gradient, us", "With gradient, us"), rows, [note])


def of_steps(record: Record) -> Table:
    def listed(launches: dict[str, int]) -> str:
        return ", ".join(f"{count} {name}" for name, count in launches.items())

    rows = [
        [step["name"], str(sum(sum(group.values()) for group in step["launches"].values())), str(step["syncs"]),
         _figure(step["host_ms"]), *map(listed, step["launches"].values())]
        for step in record["steps"]
    ]  # fmt: skip
    headings = "Step", "Launches", "Host syncs", "Host ms", *record["steps"][0]["launches"]
    return Table("Counts: launches", headings, rows)


OF_COUNTS: dict[str, Callable[[Record], Table]] = {"kernels": of_kernels, "host": of_host_times, "steps": of_steps}
