"""Timing a case fairly: results checked first, contenders interleaved, medians with their spread."""

import dataclasses
import gc
import itertools
import os
import statistics
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from bench.case import OURS, Case, Setting, Step
from bench.timing import time_interleaved

_SMALL_MS = 5  # above this, the host's share of a step is too small to be worth a CUDA graph
_STEPS_PER_GRAPH = 16  # so that inputs still rotate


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


def _graphed(step: Step) -> Callable[[], Any] | None:
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph):
            for _ in range(_STEPS_PER_GRAPH):
                step()
    except RuntimeError:  # the contender reads a device value
        torch.cuda.set_stream(stream)  # a failed capture does not restore it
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


def _reason(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{(error.name or '').split('.')[0]} is not installed"
    return f"{type(error).__name__}: {str(error).strip()[:90]}".splitlines()[0]


def _prepare(case: Case, measurements: Mapping[str, Measurement]) -> dict[str, Step]:
    """The steps of the contenders that can do the case, and agree with the first peer that can."""
    steps, expected = {}, None
    for name in sorted(case.contenders, key=lambda name: name.startswith(OURS)):
        torch.manual_seed(0)
        try:
            step = case.contenders[name]()
            start = time.perf_counter()
            result = step().to("cpu", copy=True)
        except Exception as error:
            if name.startswith(OURS):
                traceback.print_exc()
            measurements[name].unable = _reason(error)
            continue
        measurements[name].first_call_s = time.perf_counter() - start
        expected = result if expected is None else expected
        measurements[name].unable = _disagreement(case, result, expected)
        if measurements[name].unable is None:
            steps[name] = step
    return steps


def measure(case: Case, setting: Setting) -> dict[str, Measurement]:
    torch.compiler.reset()
    if not setting.quick:
        gc.collect()  # the last case's models
    measurements = {name: Measurement() for name in case.contenders}
    steps = _prepare(case, measurements)
    for name, samples in time_interleaved(steps, setting).items():
        low, median, high = statistics.quantiles(samples, method="inclusive")
        measurements[name].median_ms, measurements[name].spread = median, (high - low) / median
        measurements[name].peak_bytes = peak_memory(steps[name], setting.device)
    if case.graphable and setting.on_gpu and any(measurements[name].median_ms < _SMALL_MS for name in steps):
        replays = {name: replay for name, step in steps.items() if (replay := _graphed(step))}
        for name, samples in time_interleaved(replays, setting).items():
            measurements[name].graphed_ms = statistics.median(samples) / _STEPS_PER_GRAPH
    return measurements
