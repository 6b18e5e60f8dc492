"""The rules of fairness, on contenders whose times a fake clock dictates."""

import contextlib
import signal
import time
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from bench import agreement, results
from bench import measure as measuring
from bench.case import OURS, Case, Setting, Trial, forward_backward
from bench.ceilings import measure_ceilings
from bench.measure import Contest, Measurement
from bench.peers import on_onednn
from fusedformer import timing
from tests.helpers import graphs_captured

SETTING = Setting(torch.device("cpu"), quick=True)
CEILINGS = {"bytes": 1e9, "flops": {"torch.float32": 1e9, "torch.bfloat16": 4e9}}


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    for module in timing, measuring:
        monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(seconds, value=1.0):
        def step():
            clock.now += seconds
            return [torch.full((4,), value)]

        return lambda: Trial(step, step)

    clock.taking = taking
    return clock


def measure(case, setting=SETTING, patience=60):
    contest = Contest(case, setting, patience)
    contest.prepare()
    return contest.time()


def compared(case, measurements=None):
    return results.comparisons([results.summarise(case, measurements or measure(case), SETTING, CEILINGS)])


def reasons(measurements):
    return {name: entry.unable for name, entry in measurements.items() if entry.unable}


def test_the_ratio_is_to_the_fastest_peer_that_is_right(clock):
    def missing():
        import no_such_peer  # noqa: F401

    peers = {"missing": missing, "slow": clock.taking(8), "fast": clock.taking(3), "raises": lambda: 1 / 0}
    peers |= {"wrong": clock.taking(1, 1.5), "NaN": clock.taking(1, torch.nan), "hangs": lambda: time.sleep(60)}
    case = Case("a", {OURS: clock.taking(2)}, peers, aside={"other work": clock.taking(1, 5.0)})
    measurements = measure(case, patience=0.3)
    (row,) = compared(case, measurements)
    assert (row.ratio, row.peer, row.stock_ratio) == (1.5, "fast", None)
    assert reasons(measurements) == {
        "missing": "not installed",
        "raises": "does not run this case",
        "wrong": "its results are off by 50%",
        "NaN": "its results are off by nan%",
        "hangs": "too slow to compile",
    }
    assert (measurements["slow"].first_call_s, measurements["other work"].median_ms) == (8, 1000)


def test_slow_peers_leave_time_for_the_others():
    def quick():
        return Trial(list, lambda: [torch.ones(1)])

    def stubborn():
        with contextlib.suppress(Exception):
            time.sleep(60)
        time.sleep(60)

    peers = dict.fromkeys("abcdef", lambda: time.sleep(60)) | {"quick": quick, "stubborn": stubborn}
    contest = Contest(Case("a", {OURS: quick}, peers), SETTING, patience=0.2)
    with mock.patch.object(signal, "setitimer", wraps=signal.setitimer) as alarms:
        contest.prepare()
    assert sum(call.args[1] for call in alarms.call_args_list[2:-4]) <= 0.4
    assert reasons(contest.time()) == dict.fromkeys([*"abcdef", "stubborn"], "too slow to compile")


def test_each_variant_of_ours_is_compared_with_stock_and_with_equipped_peers(clock):
    ours = {OURS: clock.taking(4), f"{OURS}, unpad": clock.taking(1)}
    rows = compared(Case("a", ours, {"peer": clock.taking(6)}, {"peer + oneDNN": clock.taking(2)}))
    assert [(row.name, row.ratio, row.stock_ratio) for row in rows] == [("a", 0.5, 1.5), ("a (unpad)", 2, 6)]


def test_a_right_output_with_a_wrong_gradient_gets_no_ratio():
    def inputs():
        return [SETTING.randn(5), torch.ones(5), SETTING.randn(5)]

    ours = forward_backward({OURS: lambda a, b, c: a * b * (2 * c - c.detach())}, inputs)
    case = Case("a", ours, forward_backward({"peer": lambda a, b, c: a * b * c}, inputs))
    measurements = measure(case)
    assert reasons(measurements) == {OURS: "its results are off by 100%"}
    assert compared(case, measurements)[0].ratio is None


def test_a_contender_that_found_the_memory_taken_tries_again_in_its_turn(clock):
    ours = mock.Mock(side_effect=[torch.OutOfMemoryError(), clock.taking(1)()])
    assert compared(Case("a", {OURS: ours}, {"peer": clock.taking(2)}))[0].ratio == 2


def test_other_masks_agree_and_a_missing_scale_does_not():
    x = torch.randn(10_000)
    assert agreement.magnitude_error([F.dropout(x, 0.1)], [F.dropout(x, 0.1)]) < 0.02
    assert agreement.magnitude_error([F.dropout(x, 0.1) * 0.9], [F.dropout(x, 0.1)]) > 0.05


def test_a_peer_on_onednn_gets_our_matmul_inside_torchs_own_modules(monkeypatch):
    monkeypatch.setattr("bench.peers.onednn_is_faster", lambda: True)
    layer, x = torch.nn.MultiheadAttention(256, 2), torch.randn(64, 2, 256)
    (peer,) = on_onednn(SETTING, {"torch": lambda: Trial(lambda: layer(x, x, x), list)}).values()
    with mock.patch("bench.peers.linear", wraps=F.linear) as ours:
        peer().step()
    assert ours.call_count == 2


@pytest.mark.parametrize(
    ("work", "share"),
    [
        ({"bytes": 10**9, "flops": 1}, 0.25),
        ({"bytes": 10**9, "flops": 2 * 10**9}, 0.5),
        ({"flops": 2 * 10**9, "dtype": torch.bfloat16}, 0.125),
        ({}, None),
        ({"bytes": 5 * 10**9}, None),
    ],
)
def test_the_share_is_of_the_ceiling_that_binds(clock, work, share):
    (row,) = compared(Case("a", {OURS: clock.taking(4)}, {"peer": clock.taking(1)}, **work))
    assert row.share_of_ceiling == share


def test_ceilings_count_both_directions_and_both_operations():
    timings = {"one": timing.Timing([4.0, 2.0]), "other": timing.Timing([1.0, 3.0])}
    with mock.patch.object(Setting, "time", return_value=timings):
        ceilings = measure_ceilings(SETTING)
    assert ceilings["bytes"] == 2 * 4 * 2**20 * 1000
    assert set(ceilings["flops"].values()) == {2 * 256**3 * 1000}


def test_a_peer_that_is_slower_in_a_graph_competes_eagerly():
    times = {OURS: ("ours", 4, 1), "a": ("peer", 6, 3), "b": ("peer", 2, 5)}
    measurements = {name: Measurement(role, median_ms=x, graphed_ms=y) for name, (role, x, y) in times.items()}
    (row,) = compared(Case("a", {}, {}), measurements)
    assert (row.ratio, row.graphed_ratio) == (0.5, 2)


@pytest.mark.gpu
def test_peers_get_a_graph_and_one_that_cannot_be_captured_spoils_nothing():
    setting = Setting(torch.device("cuda"), quick=True)

    def contenders(**functions):
        return forward_backward(functions, lambda: [setting.randn(8)])

    peers = contenders(syncs=lambda x: x.sin() * x.isfinite().all().item(), peer=torch.sin)
    with graphs_captured() as captures:
        measured = measure(Case("a", contenders(ours=torch.sin), peers, graphable=True), setting)
    assert reasons(measured) == {}
    assert len(captures) >= 2
    assert {name for name, entry in measured.items() if entry.graphed_ms} == {"ours", "peer"}
    assert measured["syncs"].median_ms
    assert torch.rand(4, device="cuda").sum() > 0
