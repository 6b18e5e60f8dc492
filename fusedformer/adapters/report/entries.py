"""What `swap` did."""

import collections
import dataclasses
from typing import NamedTuple

UNPADDING = "unpadding"


class Entry(NamedTuple):
    """One part of one module."""

    path: str  # as in `named_modules`
    module: str  # the class's name
    part: str
    reason: str | None = None  # why it was left; None if it is fused
    runs: str = "fused"  # where and from what size, if it is


@dataclasses.dataclass(frozen=True)
class SwapReport:
    """Prints as a verdict and a table, with one row for each kind of module, part and outcome."""

    entries: tuple[Entry, ...]
    notes: tuple[str, ...] = ()  # what `verify` found
    speedup: float | None = None  # stock time over swapped time, if they were timed
    verdict: str = ""  # what the model gains on its device, and the one thing that would gain more

    @property
    def fused(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.reason is None]

    @property
    def left(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.reason is not None]

    def __repr__(self) -> str:
        counts = collections.Counter(entry[1:] for entry in self.fused + self.left)
        rows = [("Module", "Count", "Part", "Outcome")]
        for (module, part, reason, runs), count in counts.items():
            rows.append((module, str(count), part, runs if reason is None else f"left: {reason}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([self.verdict, "", *table, *self.notes])
