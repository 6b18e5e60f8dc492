"""Results as JSON and as a table."""

import dataclasses
from typing import Any

from rich.markup import escape
from rich.table import Table

from bench.case import OURS, Case
from bench.measure import Measurement

Result = dict[str, Any]


def summarise(case: Case, measurements: dict[str, Measurement]) -> Result:
    """A case's JSON record. Its ratio is the fastest peer's time over ours."""
    times = {name: entry.median_ms for name, entry in measurements.items() if entry.unable is None}
    ours = min((name for name in times if name.startswith(OURS)), key=times.__getitem__, default=None)
    peer = min((name for name in times if not name.startswith(OURS)), key=times.__getitem__, default=None)
    return {
        "name": case.name,
        "target": case.target,
        "flops": case.flops,
        "bytes": case.bytes,
        "ours": ours,
        "fastest_peer": peer,
        "ratio": times[peer] / times[ours] if ours and peer else None,
        "contenders": {name: dataclasses.asdict(entry) for name, entry in measurements.items()},
    }


def table(result: Result) -> Table:
    title = result["name"]
    if result["ratio"]:
        goal = f", target {result['target']}x" if result["target"] else ""
        title += f": {result['ratio']:.2f}x the fastest peer{goal}"
    rows = Table("contender", title=escape(title), title_justify="left", min_width=90)
    for heading in ("ms", "spread", "graphed ms", "peak MiB", "first call s"):
        rows.add_column(heading, justify="right")
    unable = []
    for name, entry in result["contenders"].items():
        if entry["unable"]:
            unable.append(f"{name}: {entry['unable']}")
            continue
        graphed = f"{entry['graphed_ms']:.3f}" if entry["graphed_ms"] else ""
        rows.add_row(
            name, f"{entry['median_ms']:.3f}", f"{entry['spread']:.0%}", graphed,
            f"{entry['peak_bytes'] / 2**20:.1f}", f"{entry['first_call_s']:.2f}",
        )  # fmt: skip
    rows.caption, rows.caption_justify = escape("\n".join(unable)), "left"
    return rows
