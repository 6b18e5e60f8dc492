import time
import types

import pytest
import torch

from fusedformer import timing

CPU = torch.device("cpu")


@pytest.fixture
def clock(monkeypatch):
    """`clock.taking(*seconds)` is a step whose calls take those times, the last one for ever."""
    clock = types.SimpleNamespace(now=0.0, turns=[])
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(*seconds):
        left = list(seconds)

        def step():
            clock.turns.append(left.pop(0) if len(left) > 1 else left[0])
            clock.now += clock.turns[-1]

        return step

    clock.taking = taking
    return clock


def test_steps_take_turns_in_changing_order(clock):
    timings = timing.time_in_turns({"a": clock.taking(1), "b": clock.taking(2)}, CPU, warm_up=1, max_rounds=2)
    assert timings == {"a": ([1000] * 2,), "b": ([2000] * 2,)}
    assert clock.turns[2:] == [1, 2, 2, 1]


def test_the_warm_up_is_not_timed_and_the_budget_sets_the_rounds(clock):
    done = []
    timings = timing.time_in_turns({"a": clock.taking(60, 2, 1, 2, 2, 3, 9)}, CPU, seconds=10, progress=done.append)
    assert (timings["a"].median_ms, timings["a"].spread) == (2000, 0.5)
    assert done == [0.2, 0.4, 0.6, 0.8, 1]


@pytest.mark.gpu
def test_a_gpu_is_busy_for_less_than_the_wall_time():
    x = torch.ones(8, device="cuda")

    def step():
        x.sin()
        time.sleep(0.1)

    busy_ms = timing.gpu_busy_ms(step, x.device)
    if torch.profiler.ProfilerActivity.CUDA in torch.profiler.supported_activities():
        assert 0 < busy_ms < 50
    else:
        assert busy_ms is None


def test_peak_memory_is_the_most_alive_at_once():
    def step():
        torch.empty(3000, dtype=torch.uint8)
        return torch.empty(4000, dtype=torch.uint8), torch.empty(1000, dtype=torch.uint8)

    assert timing.peak_memory(step, CPU) == 5000
