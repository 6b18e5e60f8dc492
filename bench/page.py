"""The generated regions of the docs: `<!-- bench: NAME -->` to `<!-- end -->`."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench import tables
from bench.results import Comparison, Record, comparisons

RESULTS = Path(__file__).parent / "results"
PAGES = [Path(__file__).parents[1] / name for name in ("README.md", "docs/benchmarks.md")]

_REGION = re.compile(r"(<!-- bench: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

# The README's rows, by topic and by variant of ours: the work, and the peers.
_HEADLINES = {
    ("fine-tuning", "unpad"): ("Fine-tuning a Hugging Face model, `unpad=True`", "transformers"),
    ("fine-tuning", ""): ("The same, still padded, where a part is fused", "transformers"),
    ("training step", ""): ("A training step of `ff.Transformer`", "`nn.Transformer`"),
    ("ragged attention", ""): ("Attention on short, ragged sequences", "torch's kernels"),
    ("attention", ""): ("Dense and causal attention", "SDPA"),
    ("generation", ""): ("Generation, batch 1 and 64", "CTranslate2, transformers"),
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
    for row in sorted(comparisons(record["cases"]), key=lambda row: row.topic == "overhead"):
        topics.setdefault(row.topic, []).append(row)
    for topic, rows in topics.items():
        blocks += [f"#### {topic[0].upper()}{topic[1:]}", tables.in_full(rows).as_markdown()]
    return blocks


def _headline(runs: Sequence[Record]) -> tables.Table:
    """Each cell spans all the rows of its topic, so that none is picked."""

    def span(ratios: Sequence[Any]) -> str:
        return " to ".join(dict.fromkeys(f"{end(ratios):.2f}x" for end in (min, max) if ratios))

    def cell(record: Record, key: tuple[str, str]) -> str:
        rows = [row for row in comparisons(record["cases"]) if (row.topic, row.variant) == key]
        if not all(row.ratio for row in rows):
            return "failed in a case"
        best = span([row.graphed_ratio or row.ratio for row in rows])
        if any(row.graphed_ratio for row in rows):
            return f"{best}, in CUDA graphs"
        stock = span([row.stock_ratio or row.ratio for row in rows])
        return best + f" ({stock})" * (stock != best)

    rows = [[*labels, *(cell(record, key) for record in runs)] for key, labels in _HEADLINES.items()]
    note = (
        "The fastest peer's time over ours, from the worst case to the best. Peers run eagerly and compiled, and are "
        "also given our matmul library and our loss; in parentheses, they are not."
    )
    return tables.Table("", ["Work", "Peers", *map(_device, runs)], [row for row in rows if any(row[2:])], [note])
