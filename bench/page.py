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

# The README's rows beside fine-tuning, by topic: the work, and the peers.
_HEADLINES = {
    "training step": ("A training step of `ff.Transformer`", "`nn.Transformer`"),
    "ragged attention": ("Attention on short, ragged sequences", "torch's kernels"),
    "attention": ("Dense and causal attention", "SDPA"),
    "generation": ("Generation, batch 1 and 64", "CTranslate2, transformers"),
}
_AGAINST = "Against the best peer", "Against stock peers"


def filled(page: str, folder: Path) -> str:
    """Returns the page with each region made anew from the JSON files in `folder`."""
    regions: dict[str, list[str]] = {name: [] for name in ("headline", "timings", "counts", *tables.OF_COUNTS)}
    for path in sorted(folder.glob("*.json")):
        record = json.loads(path.read_text())
        if record["kind"] == "timings":
            regions["timings"] += _timings(record, path)
            regions["headline"] += _headline(record)
            continue
        regions["counts"].append(tables.describe_counts(record))
        for name, make_table in tables.OF_COUNTS.items():
            regions[name].append(make_table(record).as_markdown())

    def fill(region: re.Match[str]) -> str:
        start, name, end = region.groups()
        return "\n".join([start, *(f"{block}\n" for block in regions[name] or ["Not measured yet."]), end])

    return _REGION.sub(fill, page)


def _device(record: Record) -> str:
    machine = record["machine"]
    hardware = f"CPU: {machine['CPU']}" if machine["GPU"] == "none" else machine["GPU"]
    return f"{hardware}; fusedformer {machine['fusedformer']}, torch {machine['torch'].partition('+')[0]}"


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
        if topic != "overhead":
            results = [result for result in record["cases"] if any(row.result is result for row in rows)]
            everyone = tables.of_every_contender(results)
            blocks += [f"<details><summary>{everyone.title}</summary>", everyone.as_markdown(), "</details>"]
    return blocks


def _headline(record: Record) -> list[str]:
    """Returns the README's blocks for one run. They cover all the rows of their topics, so that none is picked."""
    rows = comparisons(record["cases"])
    both = _of_fine_tuning(rows), _of_other_topics(rows)
    filled_tables = [table.as_markdown() for table in both if table.rows]
    return [f"**{_device(record)}**", *filled_tables] if filled_tables else []


def _of_fine_tuning(every_row: Sequence[Comparison]) -> tables.Table:
    rows = []
    for row in every_row:
        if row.topic == "fine-tuning" and row.variant.startswith("unpad"):
            _, model, batches, dtype = row.result["name"].split("/")
            if "cuda_graph" in row.variant:
                model += ", `cuda_graph=True`"
            rows.append([model, batches, dtype, *_spans([row])])
    return tables.Table("", ["Fine-tuning with `unpad=True`", "Batches", "Dtype", *_AGAINST], rows)


def _of_other_topics(every_row: Sequence[Comparison]) -> tables.Table:
    rows = []
    for topic, labels in _HEADLINES.items():
        if of_topic := [row for row in every_row if row.topic == topic]:
            rows.append([*labels, *_spans(of_topic)])
    return tables.Table("", ["Other work, worst to best case", "Peers", *_AGAINST], rows)


def _spans(rows: Sequence[Comparison]) -> list[str]:
    """Returns the range of the ratios against the best peer, and against stock peers."""

    def span(ratios: list[float]) -> str:
        return " to ".join(dict.fromkeys(f"{end(ratios):.2f}x" for end in (min, max)))

    if not all(row.ratio for row in rows):
        return ["failed", ""]
    best = span([row.graphed_ratio or row.ratio or 0 for row in rows])
    if any(row.graphed_ratio for row in rows):
        return [f"{best}, both in CUDA graphs", ""]
    return [best, span([row.stock_ratio or row.ratio or 0 for row in rows])]
