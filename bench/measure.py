"""Timing a case fairly: results checked first, contenders interleaved, medians with their spread."""

import dataclasses
import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from bench.case import OURS, Case, Setting, Step


@dataclasses.dataclass
class Measurement:
    """One contender on one case."""

    unable: str | None = None  # why there is no time
    first_call_s: float = 0.0
    median_ms: float = 0.0
    spread: float = 0.0  # the interquartile range over the median
    graphed_ms: float | None = None
    peak_bytes: int = 0


def peak_memory(step: Callable[[], Any], device: torch.device) -> int:
    """The most bytes of tensors alive during `step`, beyond those alive before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    results: Any = profiler.profiler
    events = [event for event in results.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes, initial=0))


def _seconds_per_call(step: Callable[[], Any], calls: int, setting: Setting) -> float:
    synchronize = torch.cuda.synchronize if setting.on_gpu else torch.cpu.synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize()
    return (time.perf_counter() - start) / calls


def _time_interleaved(steps: dict[str, Callable[[], Any]], setting: Setting) -> dict[str, list[float]]:
    rounds, seconds_per_round = (3, 0.01) if setting.quick else (9, 0.03 if setting.on_gpu else 0.1)
    calls = {name: 1 + int(seconds_per_round / _seconds_per_call(step, 1, setting)) for name, step in steps.items()}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            samples[name].append(1000 * _seconds_per_call(step, calls[name], setting))
    return samples


def _graphed(step: Step) -> Callable[[], Any] | None:
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            step()
    except RuntimeError:  # the contender reads a device value
        return None
    return graph.replay


def _disagreement(case: Case, result: Tensor, expected: Tensor) -> str | None:
    if case.tolerance is None:
        return None
    if result.shape != expected.shape:
        return f"wrong result: shape {list(result.shape)}"
    result, expected = result.double(), expected.double()
    error = (result.norm() - expected.norm()).abs() if case.random else (result - expected).norm()
    relative = float(error / expected.norm())
    return None if relative <= case.tolerance else f"wrong result: off by {relative:.1%}"


def measure(case: Case, setting: Setting) -> dict[str, Measurement]:
    """Time every contender that can do the case and agrees with the first peer that can."""
    torch.compiler.reset()
    measurements = {name: Measurement() for name in case.contenders}
    steps: dict[str, Step] = {}
    expected = None
    for name in sorted(case.contenders, key=lambda name: name.startswith(OURS)):
        torch.manual_seed(0)
        start = time.perf_counter()
        try:
            step = case.contenders[name]()
            result = step().cpu()
        except Exception as error:
            if name.startswith(OURS):
                raise
            measurements[name].unable = f"{type(error).__name__}: {str(error).strip()[:70]}".splitlines()[0]
            continue
        measurements[name].first_call_s = time.perf_counter() - start
        expected = result if expected is None else expected
        measurements[name].unable = _disagreement(case, result, expected)
        if measurements[name].unable is None:
            steps[name] = step

    for name, samples in _time_interleaved(dict(steps), setting).items():
        low, median, high = statistics.quantiles(samples, method="inclusive")
        measurements[name].median_ms, measurements[name].spread = median, (high - low) / median
        measurements[name].peak_bytes = peak_memory(steps[name], setting.device)
    if case.graphable and setting.on_gpu:
        replays = {name: replay for name, step in steps.items() if (replay := _graphed(step))}
        for name, samples in _time_interleaved(replays, setting).items():
            measurements[name].graphed_ms = statistics.median(samples)
    return measurements
