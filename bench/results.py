"""A run's JSON record, and the ratios that follow from it."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench.case import OURS, Case, Setting
from bench.ceilings import Ceilings, least_milliseconds
from bench.measure import Measurement
from fusedformer.files import replacing

Record = dict[str, Any]
Result = dict[str, Any]


def load_or_start(path: Path, machine: Mapping[str, str], quick: bool) -> Record:
    """Returns the record to add to. Figures from different machines, versions or sizes never share a file."""
    empty = {"kind": "timings", "machine": machine, "quick": quick, "ceilings": None, "cases": []}
    if not path.exists():
        return empty
    try:
        saved = json.loads(path.read_text())
        is_same_run = all(saved[key] == empty[key] for key in ("kind", "machine", "quick"))
        was_quick = saved["quick"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} exists, and holds no timings") from None
    if is_same_run:
        return saved
    if was_quick:
        return empty
    raise ValueError(f"{path} holds a full run with other hardware, versions or sizes; delete it or name another file")


def save(path: Path, record: Record) -> None:
    """An interrupted save leaves the last one whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_text(json.dumps(record, indent=1) + "\n")


def add(record: Record, result: Result, case_names: Sequence[str]) -> None:
    """Replace any earlier result of that case. Results follow the order of `case_names`, and others come last."""
    by_name = {entry["name"]: entry for entry in (*record["cases"], result)}
    record["cases"] = [by_name[name] for name in dict.fromkeys([*case_names, *by_name]) if name in by_name]


def summarise(case: Case, measurements: Mapping[str, Measurement], setting: Setting, ceilings: Ceilings) -> Result:
    return {
        "name": case.name,
        "overhead": list(case.overhead),
        "least_ms": least_milliseconds(case, setting, ceilings),
        "contenders": {name: dataclasses.asdict(entry) for name, entry in measurements.items()},
    }


class Comparison(NamedTuple):
    """One contender of ours against a case's peers. A ratio is the fastest peer's time over ours."""

    result: Result
    ours: str
    peer: str | None = None  # the fastest, eagerly
    ratio: float | None = None
    stock_ratio: float | None = None  # leaves out the peers that were given an advantage of ours, if there are any
    graphed_ratio: float | None = None
    share_of_ceiling: float | None = None  # None also where the roofline is no bound, as for work within the cache

    @property
    def topic(self) -> str:
        return "overhead" if self.ours in self.result["overhead"] else self.result["name"].partition("/")[0]

    @property
    def variant(self) -> str:
        return self.ours.removeprefix(OURS).removeprefix(", ")

    @property
    def name(self) -> str:
        return f"{self.result['name']} ({self.variant})" if self.variant else self.result["name"]


def comparisons(results: Iterable[Result]) -> list[Comparison]:
    return [_compare(result, ours) for result in results for ours in _in_role(result, "ours")]


def _in_role(result: Result, *roles: str) -> dict[str, dict[str, Any]]:
    return {name: entry for name, entry in result["contenders"].items() if entry["role"] in roles}


def _compare(result: Result, name: str) -> Comparison:
    ours = result["contenders"][name]
    peers = {name: entry for name, entry in _in_role(result, "peer", "equipped").items() if not entry["unable"]}
    if name in result["overhead"]:
        peers = dict(list(peers.items())[:1])
    stock = [entry["median_ms"] for entry in peers.values() if entry["role"] == "peer"]
    if ours["unable"] or not stock:
        return Comparison(result, name)
    fastest = min(peers, key=lambda peer: peers[peer]["median_ms"])
    share_of_ceiling = result["least_ms"] / _best_ms(ours)
    return Comparison(
        result,
        name,
        fastest,
        ratio=peers[fastest]["median_ms"] / ours["median_ms"],
        stock_ratio=min(stock) / ours["median_ms"] if len(stock) < len(peers) else None,
        graphed_ratio=min(map(_best_ms, peers.values())) / ours["graphed_ms"] if ours["graphed_ms"] else None,
        share_of_ceiling=share_of_ceiling if 0 < share_of_ceiling <= 1 else None,
    )


def _best_ms(entry: Mapping[str, Any]) -> float:
    return min(entry["median_ms"], entry["graphed_ms"] or math.inf)
