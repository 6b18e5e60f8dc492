"""A run's JSON record."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bench.case import OURS, Case, Setting
from bench.ceilings import least_milliseconds
from bench.measure import Measurement

Record = dict[str, Any]
Result = dict[str, Any]


def load_or_start(path: Path, machine: Mapping[str, str], quick: bool) -> Record:
    """The record to add to. Figures from different machines, versions or sizes never share a file."""
    empty = {"kind": "timings", "machine": machine, "quick": quick, "ceilings": None, "cases": []}
    if not path.exists():
        return empty
    try:
        saved = json.loads(path.read_text())
        kind, saved_machine, was_quick = saved["kind"], saved["machine"], saved["quick"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} exists, and holds no timings") from None
    if (kind, saved_machine, was_quick) == ("timings", machine, quick):
        return saved
    if was_quick:
        return empty
    raise ValueError(f"{path} holds a full run with other hardware, versions or sizes; delete it or name another file")


def save(path: Path, record: Record) -> None:
    """An interrupted save leaves the last one whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(record, indent=1) + "\n")
    partial.replace(path)


def add(record: Record, result: Result, case_names: Sequence[str]) -> None:
    """Replace any earlier result of that case, and drop those of cases that no longer exist."""
    by_name = {entry["name"]: entry for entry in (*record["cases"], result)}
    record["cases"] = [by_name[name] for name in case_names if name in by_name]


def summarise(
    case: Case, measurements: Mapping[str, Measurement], setting: Setting, ceilings: Mapping[str, Any]
) -> Result:
    """A ratio is the fastest peer's time over ours."""
    able = {name: entry for name, entry in measurements.items() if entry.unable is None}
    ours, peer, ratio = _compare({name: entry.median_ms for name, entry in able.items()})
    # A contender that cannot be captured still competes, with its eager time.
    best = {name: min(entry.median_ms, entry.graphed_ms or entry.median_ms) for name, entry in able.items()}
    least = least_milliseconds(case, setting, ceilings)
    return {
        "name": case.name,
        "target": None if setting.quick else case.target,  # targets hold for realistic sizes
        "flops": case.flops,
        "bytes": case.bytes,
        "ours": ours,
        "fastest_peer": peer,
        "ratio": ratio,
        "graphed_ratio": _compare(best)[2] if any(entry.graphed_ms for entry in able.values()) else None,
        "share_of_ceiling": least / best[ours] if ours and least else None,
        "contenders": {name: dataclasses.asdict(entry) for name, entry in measurements.items()},
    }


def _compare(times: Mapping[str, float]) -> tuple[str | None, str | None, float | None]:
    ours = min((name for name in times if name.startswith(OURS)), key=times.__getitem__, default=None)
    peer = min((name for name in times if not name.startswith(OURS)), key=times.__getitem__, default=None)
    return ours, peer, times[peer] / times[ours] if ours and peer else None


def has_failed(result: Result) -> bool:
    return any(entry["unable"] for name, entry in result["contenders"].items() if name.startswith(OURS))
