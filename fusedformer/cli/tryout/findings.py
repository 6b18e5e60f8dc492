"""What the measurements say: whether to swap, and with which line."""

import dataclasses
from typing import NamedTuple

from fusedformer.cli.machine import describe_machine
from fusedformer.cli.tryout.contest import Side
from fusedformer.cli.tryout.texts import MOST_EXAMPLES
from fusedformer.cli.tryout.workload import Summary

_NOISE = 0.05  # the least gain that counts, however steady the times


class Findings(NamedTuple):
    summary: Summary
    sides: list[Side]  # stock first

    def advice(self) -> tuple[Side | None, str]:
        """Returns the swap to use, if any, and a sentence that says why."""
        timed = [side for side in self.sides if side.failure is None]
        swaps = [side for side in timed if side.is_swap and side.agrees]
        if not swaps:
            return None, "Do not swap: no swap both ran and agreed with stock."
        best = swaps[0]
        for side in swaps[1:]:  # each has more options than the last, and has to earn them
            if _is_clearly_faster(side, best):
                best = side
        peer = min((side for side in timed if not side.is_swap), key=_milliseconds)
        ratio = f"{_speedup(best, peer):.2f}x as fast as {peer.name}"
        if _is_clearly_faster(best, peer):
            return best, f"Swap: it is {ratio}."
        noise = ", which is within the noise" if _speedup(best, peer) >= 1 else ""
        return None, f"Do not swap: at best it is {ratio}{noise}."

    def as_json(self) -> dict[str, object]:
        best, verdict = self.advice()
        sides = [
            dataclasses.asdict(side) | {"speedup": None if side.failure else _speedup(side, self.sides[0])}
            for side in self.sides
        ]
        found = {"machine": describe_machine(), "sides": sides, "verdict": verdict, "code": best and best.name}
        return self.summary._asdict() | found

    def __str__(self) -> str:
        best, verdict = self.advice()
        if best:
            verdict += f" Add this after loading the model:\n\n    import fusedformer as ff\n    {best.name}"
        paragraphs = [self._heading(), self._table(), "\n".join(self._notes()), verdict]
        return "\n" + "\n\n".join(paragraphs)

    def _heading(self) -> str:
        summary = self.summary
        hardware = describe_machine()["CPU" if summary.device == "cpu" else "GPU"]
        work = "inference" if summary.inference else "fine-tuning"
        if summary.lora:
            work += " with LoRA"
        examples = f"{summary.examples:,} examples"
        if summary.examples == MOST_EXAMPLES:
            examples = f"The first {examples}"
        return (
            f"{summary.model}: {summary.task}, {work}, {summary.dtype} on {hardware}\n"
            f"{examples}, of {summary.mean_length:.1f} tokens on average and at most {summary.max_length}. "
            f"Shuffled batches of {summary.batch_size} are {summary.padding:.0%} padding."
        )

    def _table(self) -> str:
        rows = [self._row(side) for side in self.sides if side.failure is None]
        headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
        cells = [headings, *([row[heading] for heading in headings] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

    def _row(self, side: Side) -> dict[str, str]:
        results = ""
        if side.errors:
            errors = ", ".join(f"{name} {error:.0e}" for name, error in side.errors.items())
            results = f"{'agree' if side.agrees else 'DIFFER'}: {errors}"
        return {
            "Side": side.name,
            "ms a step": f"{side.median_ms:,.1f}",
            "Spread": "" if side.spread is None else f"{side.spread:.0%}",
            "Speed": f"{_speedup(side, self.sides[0]):.2f}x",
            "GPU busy ms": f"{side.gpu_busy_ms:,.1f}" if side.gpu_busy_ms else "",
            "Peak MiB": f"{side.peak_bytes / 2**20:,.0f}" if side.peak_bytes else "",
            "Results (relative error)": results,
        }

    def _notes(self) -> list[str]:
        notes = [f"{side.name} failed: {side.failure}" for side in self.sides if side.failure]
        if self.sides[0].spread is None:
            notes.append("There was time for only one round. Raise --seconds to see the spread.")
        else:
            notes.append("Times are medians; the spread is the interquartile range.")
        if self.summary.device == "cpu":
            notes.append("These are a CPU's times, and say nothing of a GPU.")
        return notes


def _milliseconds(side: Side) -> float:
    assert side.median_ms is not None
    return side.median_ms


def _speedup(side: Side, peer: Side) -> float:
    return _milliseconds(peer) / _milliseconds(side)


def _is_clearly_faster(side: Side, peer: Side) -> bool:
    spread = ((side.spread or 0) + (peer.spread or 0)) / 2
    return _speedup(side, peer) > 1 + max(_NOISE, spread)
