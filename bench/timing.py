"""The stopwatch: contenders take turns, so that a drifting clock or a busy neighbour slows all alike."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from bench.case import Setting

_SECONDS_PER_CASE = 2  # slow cases get fewer rounds, but never under 3


def time_interleaved(steps: Mapping[str, Callable[[], Any]], setting: Setting) -> dict[str, list[float]]:
    """Each step's milliseconds per call, in each of several rounds."""
    if not steps:
        return {}
    most_rounds, seconds_per_turn = (2, 0.01) if setting.quick else (15, 0.03)
    estimates = {name: _seconds_per_call(step, 1, setting) for name, step in steps.items()}
    calls = {name: 1 + int(seconds_per_turn / seconds) for name, seconds in estimates.items()}
    rounds = min(max(int(_SECONDS_PER_CASE / sum(estimates.values())), 3), most_rounds)
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for index in range(rounds):
        for name in reversed(list(steps)) if index % 2 else steps:
            samples[name].append(1000 * _seconds_per_call(steps[name], calls[name], setting))
    return samples


def _seconds_per_call(step: Callable[[], Any], calls: int, setting: Setting) -> float:
    synchronize = torch.cuda.synchronize if setting.on_gpu else torch.cpu.synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize()
    return (time.perf_counter() - start) / calls
