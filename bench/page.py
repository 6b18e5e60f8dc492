"""The generated regions of the docs: `<!-- bench: NAME -->` to `<!-- end -->`."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from bench import tables
from bench.results import Comparison, Record, comparisons

RESULTS = Path(__file__).parent / "results"
PAGES = [Path(__file__).parents[1] / name for name in ("README.md", "docs/benchmarks.md")]

_REGION = re.compile(r"(<!-- bench: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

# The README's rows, by topic and by variant of ours.
_HEADLINES = {
    ("fine-tuning", "unpad"): "Fine-tuning Hugging Face models, with `unpad=True`",
    ("fine-tuning", ""): "The same, without it",
    ("training step", ""): "A training step of `ff.Transformer`",
    ("ragged attention", ""): "Attention on short, ragged sequences",
    ("attention", ""): "Dense and causal attention",
    ("generation", ""): "Generation, greedy and with beams",
}


def filled(page: str, folder: Path) -> str:
    """The page with each region made anew from the JSON files in `folder`."""
    regions: dict[str, list[str]] = {name: [] for name in ("headline", "timings", "counts", *tables.OF_COUNTS)}
    runs = []
    for path in sorted(folder.glob("*.json")):
        record = json.loads(path.read_text())
        if record["kind"] == "timings":
            regions["timings"] += _timings(record, path)
            runs.append(record)
            continue
        regions["counts"].append(tables.describe_counts(record))
        for name, make_table in tables.OF_COUNTS.items():
            regions[name].append(make_table(record).as_markdown())
    if runs:
        regions["headline"].append(_headline(runs).as_markdown())

    def fill(region: re.Match[str]) -> str:
        start, name, end = region.groups()
        return "\n".join([start, *(f"{block}\n" for block in regions[name] or ["Not measured yet."]), end])

    return _REGION.sub(fill, page)


def _device(record: Record) -> str:
    machine = record["machine"]
    return f"CPU: {machine['CPU']}" if machine["GPU"] == "none" else machine["GPU"]


def _timings(record: Record, path: Path) -> list[str]:
    if record["quick"]:
        raise ValueError(f"{path} is from a --quick run, whose sizes are too small to publish")
    blocks = [
        f"### {_device(record)}",
        tables.describe_run(record),
        f"![Ratios to the fastest peer](../bench/results/{path.stem}.svg)",
    ]
    topics: dict[str, list[Comparison]] = {}
    for row in sorted(comparisons(record["cases"]), key=lambda row: row.result["overhead"]):
        topics.setdefault("overhead" if row.result["overhead"] else row.topic, []).append(row)
    for topic, rows in topics.items():
        blocks += [f"#### {topic[0].upper()}{topic[1:]}", tables.in_full(rows).as_markdown()]
    return blocks


def _headline(runs: Sequence[Record]) -> tables.Table:
    """Each cell spans all the rows of its topic, so that none is picked."""

    def span(record: Record, key: tuple[str, str]) -> str:
        rows = [row for row in comparisons(record["cases"]) if (row.topic, row.variant) == key]
        ratios = [row.graphed_ratio or row.ratio for row in rows if not row.result["overhead"]]
        if None in ratios:
            return "failed in a case"
        ends = [f"{end(filter(None, ratios)):.1f}x" for end in (min, max) if ratios]
        return " to ".join(dict.fromkeys(ends))

    rows = [[title, *(span(record, key) for record in runs)] for key, title in _HEADLINES.items()]
    headings = ["The fastest peer's time over ours, worst case to best", *map(_device, runs)]
    return tables.Table("", headings, [row for row in rows if any(row[1:])])
