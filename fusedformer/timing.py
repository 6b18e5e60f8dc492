"""Measuring steps fairly: time, GPU busy time and peak memory. `fusedformer try`, the swap and `bench/` share this."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Step = Callable[[], object]

_SECONDS_PER_TURN = 0.03  # a shorter step is repeated, so that the clock and the final wait do not count


class Timing(NamedTuple):
    """The milliseconds that one call of a step took, in each round."""

    samples_ms: list[float]

    @property
    def median_ms(self) -> float:
        return statistics.median(self.samples_ms)

    @property
    def spread(self) -> float:
        """The interquartile range over the median; 0 for a single round."""
        if len(self.samples_ms) < 2:
            return 0.0
        low, median, high = statistics.quantiles(self.samples_ms, method="inclusive")
        return (high - low) / median


def time_in_turns(
    steps: Mapping[str, Step],
    device: torch.device,
    *,
    warm_up: int = 2,
    seconds: float = 2.0,
    min_rounds: int = 3,
    max_rounds: int = 15,
    progress: Callable[[float], object] = lambda fraction_done: None,
) -> dict[str, Timing]:
    """Returns each step's timing. Steps take turns, so that a drifting clock or a busy neighbour slows all alike.

    Each step is first called `warm_up` times, and the last of those calls shows how many rounds fit into `seconds`,
    within the two limits. Every other round runs backwards, so that no step always follows the same one.
    """
    calls = dict.fromkeys(steps, 1)
    rounds = min_rounds
    for _ in range(warm_up if steps else 0):
        estimates = {name: _seconds_per_call(step, 1, device) for name, step in steps.items()}
        calls = {name: 1 + int(_SECONDS_PER_TURN / estimate) for name, estimate in estimates.items()}
        seconds_per_round = sum(calls[name] * estimates[name] for name in steps)
        rounds = min(max(int(seconds / seconds_per_round), min_rounds), max_rounds)

    timings = {name: Timing([]) for name in steps}
    for index in range(rounds):
        order = reversed(list(steps)) if index % 2 else steps
        for name in order:
            timings[name].samples_ms.append(1000 * _seconds_per_call(steps[name], calls[name], device))
        progress((index + 1) / rounds)
    return timings


def _seconds_per_call(step: Step, calls: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def peak_memory(step: Step, device: torch.device) -> int:
    """Returns the most bytes of tensors alive during `step`, beyond those alive before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    _silence_profiler()
    # torch.profiler's own wrapper would build a tree of all ops, which takes far longer than the step.
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        step()
    events = profiler.kineto_results.events()
    changes = sorted((event for event in events if event.name() == "[memory]"), key=lambda event: event.start_ns())
    return max(itertools.accumulate((change.nbytes() for change in changes), initial=0))


def gpu_busy_ms(step: Step, device: torch.device) -> float | None:
    """Returns the summed time of the step's kernels and copies, or None if no profiler can see a GPU.

    Where this is well below the wall time, the GPU waits for the host.
    """
    if device.type != "cuda" or ProfilerActivity.CUDA not in torch.profiler.supported_activities():
        return None
    torch.cuda.synchronize(device)
    _silence_profiler()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        step()
        torch.cuda.synchronize(device)
    on_gpu = [event for event in profiler.events() or () if event.device_type == DeviceType.CUDA]
    return sum(event.time_range.elapsed_us() for event in on_gpu if not event.is_user_annotation) / 1000 or None


def _silence_profiler() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each start and stop
