"""The rules of fairness, on contenders whose times a fake clock dictates."""

import contextlib
import types
from unittest import mock

import pytest
import torch

from bench import measure as measuring
from bench import results, timing
from bench.case import OURS, Case, Setting, forward_backward
from bench.ceilings import measure_ceilings
from bench.measure import Measurement, measure, peak_memory

SETTING = Setting(torch.device("cpu"), quick=True)
CEILINGS = {"bytes": 1e9, "flops": {"torch.float32": 1e9, "torch.bfloat16": 4e9}}


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, turns=[])
    for module in timing, measuring:
        monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(seconds, value=1.0):
        def step():
            clock.now += seconds
            clock.turns.append(seconds)
            return torch.full((4,), value)

        return lambda: step

    clock.taking = taking
    return clock


def summary_of(case):
    return results.summarise(case, measure(case, SETTING), SETTING, CEILINGS)


def test_the_ratio_is_to_the_fastest_peer_that_is_right(clock):
    def missing():
        import no_such_peer  # noqa: F401

    def refusing():
        raise NotImplementedError("no dropout\nat all")

    peers = {"missing": missing, "slow": clock.taking(8), "fast": clock.taking(3), "refusing": refusing}
    peers |= {"wrong": clock.taking(1, 1.5), "NaN": clock.taking(1, torch.nan)}
    result = summary_of(Case("a", {OURS: clock.taking(2), **peers}))
    assert (result["ratio"], result["fastest_peer"]) == (1.5, "fast")
    assert {name: entry["unable"] for name, entry in result["contenders"].items() if entry["unable"]} == {
        "missing": "no_such_peer is not installed",
        "refusing": "NotImplementedError: no dropout",
        "wrong": "wrong result: off by 50.0%",
        "NaN": "wrong result: off by nan%",
    }
    assert result["contenders"]["slow"]["first_call_s"] == 8
    assert not results.has_failed(result)


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_fault_of_ours_gets_no_ratio(clock, fault):
    ours = clock.taking(1, 2.0) if fault == "wrong" else lambda: 1 / 0
    result = summary_of(Case("a", {OURS: ours, "peer": clock.taking(2)}))
    assert result["ratio"] is None
    assert results.has_failed(result)


def test_contenders_take_turns_in_changing_order(clock):
    samples = timing.time_interleaved({"a": clock.taking(1)(), "b": clock.taking(2)()}, SETTING)
    assert samples == {"a": [1000] * 3, "b": [2000] * 3}
    assert clock.turns[2:] == [1, 2, 2, 1, 1, 2]


@pytest.mark.parametrize(
    ("work", "share"),
    [
        ({"bytes": 10**9, "flops": 1}, 0.25),
        ({"bytes": 10**9, "flops": 2 * 10**9}, 0.5),
        ({"flops": 2 * 10**9, "dtype": torch.bfloat16}, 0.125),
        ({}, None),
    ],
)
def test_the_share_is_of_the_ceiling_that_binds(clock, work, share):
    assert summary_of(Case("a", {OURS: clock.taking(4)}, **work))["share_of_ceiling"] == share


def test_ceilings_count_both_directions_and_both_operations():
    with mock.patch("bench.ceilings.time_interleaved", return_value={"one": [4.0, 2.0], "other": [1.0, 3.0]}):
        ceilings = measure_ceilings(SETTING)
    assert ceilings["bytes"] == 2 * 4 * 2**24 * 1000
    assert set(ceilings["flops"].values()) == {2 * 512**3 * 1000}


def test_a_peer_that_cannot_be_graphed_competes_eagerly():
    times = {OURS: Measurement(median_ms=4, graphed_ms=1), "a": Measurement(median_ms=6, graphed_ms=3)}
    result = results.summarise(Case("a", {}), times | {"b": Measurement(median_ms=2)}, SETTING, CEILINGS)
    assert (result["ratio"], result["graphed_ratio"]) == (0.5, 2)


def test_a_replay_is_timed_per_step(clock):
    """With stand-ins for the lines that need a GPU."""

    class Graph:
        def replay(self):
            clock.now += self.seconds / 4

    @contextlib.contextmanager
    def capturing(graph):
        start = clock.now
        yield
        graph.seconds = clock.now - start
        if clock.turns[-1] == 0.002:
            raise RuntimeError("operation not permitted when stream is capturing")

    case = Case("a", {OURS: clock.taking(0.001), "syncs": clock.taking(0.002)}, graphable=True)
    streams = dict.fromkeys(["synchronize", "current_stream", "set_stream"], mock.Mock())
    with (
        mock.patch.multiple(torch.cuda, CUDAGraph=Graph, graph=capturing, **streams),
        mock.patch.object(measuring, "peak_memory", return_value=0),
    ):
        measured = measure(case, Setting(torch.device("cuda"), quick=True))
    assert (measured[OURS].graphed_ms, measured["syncs"].graphed_ms) == (pytest.approx(0.25), None)


def test_peak_memory_is_the_most_alive_at_once():
    def step():
        torch.empty(3000, dtype=torch.uint8)
        return torch.empty(4000, dtype=torch.uint8), torch.empty(1000, dtype=torch.uint8)

    assert peak_memory(step, SETTING.device) == 5000


def test_forward_backward_reaches_every_trainable_input():
    reached = []
    inputs = [SETTING.randn(3), SETTING.randn(3), torch.ones(3)]
    for index in 0, 1:
        inputs[index].register_hook(lambda grad, index=index: reached.append(index))
    step = forward_backward({"peer": lambda a, b, c: a * b * c}, lambda: inputs)["peer"]()
    assert torch.equal(step(), inputs[0] * inputs[1])
    assert sorted(reached) == [0, 1]
