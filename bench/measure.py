"""Timing a case fairly: results checked first, contenders interleaved, medians with their spread."""

import contextlib
import dataclasses
import gc
import math
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.cuda import CUDAGraph

from bench import agreement
from bench.case import Case, Contender, Setting, Step, Trial
from fusedformer import graphs
from fusedformer.timing import gpu_busy_ms, peak_memory

_LEAST_PATIENCE_FOR_A_STEP = 10  # seconds
_SHORT_MS = 5
_SHORT_STEPS_PER_GRAPH = 16  # so that inputs still rotate, and one replay's launch does not count


@dataclasses.dataclass
class Measurement:
    """One contender on one case."""

    role: str  # see `Case.contenders`
    unable: str | None = None  # why it is in no ratio
    error: float | None = None  # against the first peer
    first_call_s: float | None = None  # with compilation
    median_ms: float | None = None
    spread: float | None = None  # the interquartile range over the median
    graphed_ms: float | None = None  # only of a step that was captured
    gpu_busy_ms: float | None = None
    peak_bytes: int | None = None


Measurements = dict[str, Measurement]


class Contest:
    """One case. `prepare` compiles, and may run beside other work; `time` needs the machine to itself."""

    def __init__(self, case: Case, setting: Setting, patience: float) -> None:
        self._case = case
        self._setting = setting
        self._patience = patience
        self._slowest_step = max(patience / 10, _LEAST_PATIENCE_FOR_A_STEP)
        self._measurements = {name: Measurement(role) for role, name, _ in case.contenders()}
        self._trials: dict[str, Trial] = {}
        self._results: dict[str, list[Tensor]] = {}

    def prepare(self) -> None:
        """Takes at most twice the patience, of which the slow contenders must leave some for each of the others."""
        torch.compiler.reset()
        gc.collect()  # the last case's models
        contenders = list(self._case.contenders())
        deadline = time.perf_counter() + 2 * self._patience
        least = self._patience / len(contenders)
        with self._threads():
            for index, (_, name, contender) in enumerate(contenders):
                still_waiting = len(contenders) - index - 1
                seconds = deadline - time.perf_counter() - least * still_waiting
                self._prepare(name, contender, min(max(seconds, least), self._patience))

    def time(self, report: Callable[[Measurements], object] = lambda so_far: None) -> Measurements:
        """`report` gets the eager timings before the graphs are captured, in case that crashes or hangs."""
        with self._threads():
            for _, name, contender in self._case.contenders():
                if self._measurements[name].unable == "out of memory":  # other cases may have held it
                    self._prepare(name, contender, self._patience)
            self._compare()
            self._time_eagerly()
            if self._case.graphable and self._setting.on_gpu:
                report(self._measurements)
                self._time_in_graphs()
        return self._measurements

    def _prepare(self, name: str, contender: Contender, seconds: float) -> None:
        self._measurements[name].unable = None
        with self._excusing(name), _limited_to(seconds, "too slow to compile"):
            torch.manual_seed(0)
            trial = contender()
            start = time.perf_counter()
            self._results[name] = [agreement.sample(result) for result in trial.results()]
            self._measurements[name].first_call_s = time.perf_counter() - start
            self._trials[name] = trial
        if self._setting.on_gpu:
            torch.cuda.empty_cache()

    def _compare(self) -> None:
        """A contender that disagrees is still timed, for whoever looks into it."""
        entries = {name: self._measurements[name] for name in self._trials if self._measurements[name].role != "aside"}
        expected = next((self._results[name] for name, entry in entries.items() if entry.role == "peer"), None)
        if expected is None:
            return
        for name, entry in entries.items():
            if [result.shape for result in self._results[name]] != [result.shape for result in expected]:
                entry.unable = "its results have other shapes"
                continue
            error = self._case.error(self._results[name], expected)
            entry.error = None if math.isnan(error) else error  # JSON has no NaN
            if not error <= self._case.tolerance:
                entry.unable = f"its results are off by {error:.0%}"

    def _time_eagerly(self) -> None:
        steps = {}
        for name, trial in self._trials.items():
            with self._excusing(name), _limited_to(self._slowest_step, "too slow to time"):
                if self._measurements[name].role == "ours":
                    trial.step()  # after any later swap, a swapped model compares itself with stock code once more
                peak_bytes = peak_memory(trial.step, self._setting.device)
                self._measurements[name].peak_bytes = peak_bytes if trial.memory_is_visible else None
                steps[name] = trial.step
        for name, timing in self._setting.time(steps).items():
            self._measurements[name].median_ms = timing.median_ms
            self._measurements[name].spread = timing.spread
        for name, step in steps.items():  # last, since a profiler that has run can slow later launches
            self._measurements[name].gpu_busy_ms = gpu_busy_ms(step, self._setting.device)

    def _time_in_graphs(self) -> None:
        eager = {name: entry.median_ms for name, entry in self._measurements.items() if entry.median_ms}
        has_own_graph = any(trial.graphed for trial in self._trials.values())
        is_short = min(eager.values(), default=0) < _SHORT_MS and not (has_own_graph or self._setting.quick)
        repeats = _SHORT_STEPS_PER_GRAPH if is_short else 1
        replays = {}
        for name in eager:
            if self._measurements[name].role != "aside":
                with self._excusing(name), _limited_to(3 * self._slowest_step, "too slow to time"):
                    trial = self._trials[name]
                    replay = trial.graphed() if trial.graphed else _replayed(trial.step, repeats, self._setting.device)
                    replay()  # warms up
                    replay()  # captures
                    if _replays_a_graph(replay):
                        replays[name] = replay
        for name, timing in self._setting.time(replays).items():
            self._measurements[name].graphed_ms = timing.median_ms / repeats

    @contextlib.contextmanager
    def _excusing(self, name: str) -> Iterator[None]:
        """An error ends only this contender's part in the case."""
        try:
            yield
        except Exception as error:
            entry = self._measurements[name]
            entry.unable = _reason(error)
            if entry.role == "ours":
                traceback.print_exc()
            elif not isinstance(error, ModuleNotFoundError | NotImplementedError):
                print(f"{self._case.name}: {name}: {error!r:.500}", file=sys.stderr)

    @contextlib.contextmanager
    def _threads(self) -> Iterator[None]:
        usual = torch.get_num_threads()
        torch.set_num_threads(self._case.threads or usual)
        try:
            yield
        finally:
            torch.set_num_threads(usual)


def _reason(error: BaseException) -> str:
    """Returns a few words for the tables. The error itself goes to the log."""
    if isinstance(error, ModuleNotFoundError):
        return "not installed"
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory"
    if isinstance(error, _OutOfPatience):
        return str(error)
    return _reason(error.__context__) if error.__context__ else "does not run this case"


class _OutOfPatience(Exception):
    pass


@contextlib.contextmanager
def _limited_to(seconds: float, reason: str) -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise _OutOfPatience(reason)

    previous = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds, 1)  # and again each second, since a compiler may swallow the error
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def _replayed(step: Step, repeats: int, device: torch.device) -> Step:
    """A step that cannot be captured goes on eagerly."""

    def steps() -> None:
        for _ in range(repeats):
            step()

    return partial(graphs.Graph(device).run, steps)


def _replays_a_graph(step: Step) -> bool:
    with mock.patch.object(CUDAGraph, "replay", autospec=True, side_effect=CUDAGraph.replay) as replay:
        step()
    return replay.called
