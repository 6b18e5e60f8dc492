"""Running cases: one after another in this process, or a group at a time, each case in a process of its own.

Most of a run on a GPU is compilation, which a group's processes do side by side. They are then timed one at a time.
"""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from bench.case import Case, Setting
from bench.measure import Contest, Measurement, Measurements

Outcome = tuple[Case, Measurements]
_STARTUP_SECONDS = 60


class Runner(NamedTuple):
    find_cases: Callable[[Setting], Iterator[Case]]  # cases hold closures, so a process is sent this and a name
    setting: Setting
    patience: float  # the seconds that a contender may take to get ready; a whole case may take twice that
    lock: Path | None = None  # a file that is locked while a case is timed

    def run_here(self, cases: Sequence[Case]) -> Iterator[Outcome]:
        for case in cases:
            contest = Contest(case, self.setting, self.patience)
            contest.prepare()
            with self._alone():
                measurements = contest.time()
            del contest
            yield case, measurements

    def run_apart(self, cases: Sequence[Case]) -> Iterator[Outcome]:
        """A case that crashes or hangs loses no other."""
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(contextlib.closing(_Worker(self, case.name))) for case in cases]
            deadline = time.monotonic() + _STARTUP_SECONDS + 2 * self.patience
            for worker in workers:
                worker.receive(deadline - time.monotonic())
            for case, worker in zip(cases, workers, strict=True):
                with self._alone():
                    measurements = worker.time(self.patience)
                yield (
                    case,
                    measurements or {name: Measurement(role, worker.fate) for role, name, _ in case.contenders()},
                )

    def _alone(self) -> contextlib.AbstractContextManager[Any]:
        return FileLock(self.lock) if self.lock else contextlib.nullcontext()


class _Worker:
    def __init__(self, runner: Runner, name: str) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(runner, name, theirs))
        self._process.start()
        theirs.close()
        self.fate: str | None = None

    def receive(self, seconds: float) -> Any:
        try:
            if self._connection.poll(max(seconds, 0)):
                return self._connection.recv()
            self.fate = "the case ran out of time"
        except (EOFError, ConnectionError):
            self.fate = "the case crashed"
        self.close()
        return None

    def time(self, seconds: float) -> Measurements | None:
        if self.fate:
            return None
        with contextlib.suppress(ConnectionError):  # `receive` finds that out too
            self._connection.send("your turn")
        measurements = None
        while (message := self.receive(seconds)) not in (None, "done"):
            measurements = message  # each holds more than the last
        self.close()
        return measurements

    def close(self) -> None:
        self._process.kill()  # Python takes seconds to unload torch, and the next case would share them
        self._process.join()


def _work(runner: Runner, name: str, connection: Connection) -> None:
    case = next(case for case in runner.find_cases(runner.setting) if case.name == name)
    contest = Contest(case, runner.setting, runner.patience)
    contest.prepare()
    connection.send("ready")
    connection.recv()
    connection.send(contest.time(connection.send))
    connection.send("done")
