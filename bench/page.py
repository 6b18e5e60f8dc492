"""The generated regions of the benchmarks page: `<!-- bench: NAME -->` to `<!-- end -->`."""

import itertools
import json
import re
from pathlib import Path

from bench import tables
from bench.results import Record

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"

_REGION = re.compile(r"(<!-- bench: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: str, folder: Path) -> str:
    """The page with each region made anew from the JSON files in `folder`."""
    regions: dict[str, list[str]] = {name: [] for name in ("timings", "counts", *tables.OF_COUNTS)}
    for path in sorted(folder.glob("*.json")):
        record = json.loads(path.read_text())
        if record["kind"] == "timings":
            regions["timings"] += _timings(record, path)
            continue
        regions["counts"] += [
            f"`python -m bench counts --out bench/results/{path.name}`",
            tables.describe_counts(record),
        ]
        for name, make_table in tables.OF_COUNTS.items():
            regions[name].append(make_table(record).as_markdown())

    def fill(region: re.Match[str]) -> str:
        start, name, end = region.groups()
        return "\n".join([start, *(f"{block}\n" for block in regions[name] or ["Not measured yet."]), end])

    return _REGION.sub(fill, page)


def _timings(record: Record, path: Path) -> list[str]:
    if record["quick"]:
        raise ValueError(f"{path} is from a --quick run, whose sizes are too small to publish")
    gpu = record["machine"]["GPU"]
    blocks = [
        f"### {'CPU' if gpu == 'none' else gpu}",
        f"`python -m bench --out bench/results/{path.name}`",
        tables.describe_run(record),
        f"![Ratios to the fastest peer](../bench/results/{path.stem}.svg)",
    ]
    for topic, results in itertools.groupby(record["cases"], lambda result: result["name"].split("/")[0]):
        blocks += [f"#### {topic}", tables.in_full(list(results)).as_markdown()]
    return blocks
