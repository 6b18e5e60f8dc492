"""The files of a run."""

import contextlib
import fcntl
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fusedformer.files import replacing

Record = dict[str, Any]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoint.safetensors"
        self.metrics, self.plot = path / "metrics.jsonl", path / "loss.png"
        self.best, self.average, self.last = path / "best", path / "average", path / "last"

    @contextlib.contextmanager
    def claimed(self, resume: bool) -> Iterator[bool]:
        """Keeps other runs out, and yields whether there is a checkpoint. The lock ends with the process."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileExistsError(f"another run is training in {self.path} now; choose another --out") from None
            if not self.checkpoint.exists():
                self._check_nothing_in_the_way()
            elif not resume:
                raise FileExistsError(
                    f"{self.path} holds another run; continue it with --resume, or choose another --out"
                )
            yield self.checkpoint.exists()

    def _check_nothing_in_the_way(self) -> None:
        for path in (self.metrics, self.plot, self.best, self.average, self.last):
            if path.exists():
                raise FileExistsError(
                    f"{self.path} holds {path.name}, but no checkpoint to resume; choose another --out"
                )

    def append_metrics(self, records: Iterable[Record]) -> None:
        with self.metrics.open("a") as file:
            file.write(_as_lines(records))

    def read_metrics(self) -> list[Record]:
        """Without a last line that a crash left unfinished."""
        lines = self.metrics.read_text().split("\n")[:-1] if self.metrics.exists() else []
        return [json.loads(line) for line in lines]

    def forget_metrics_after(self, step: int) -> None:
        kept = [record for record in self.read_metrics() if record["step"] <= step]
        with replacing(self.metrics) as partial:
            partial.write_text(_as_lines(kept))


def _as_lines(records: Iterable[Record]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)
