"""The tuner's logic, on interpreted kernels and with timers that are passed in."""

import json
import logging
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from typer.testing import CliRunner

import fusedformer as ff
from fusedformer.cli import app
from fusedformer.kernels.launching import tiles, tuned
from fusedformer.kernels.launching.runtime import Tile
from fusedformer.ops.tuning import tuner
from fusedformer.ops.tuning.workloads import Workload, all_workloads
from tests.ops.inputs import attention_inputs, decode_inputs, ffn_inputs, norm_inputs, varlen_inputs

GPU, CPU, BF16 = ff.testing.GPUS["sm_90"], torch.device("cpu"), torch.bfloat16
NORM = Workload(
    "norm", ff.add_layer_norm, lambda device: norm_inputs(16, 256, BF16, device=device) | {"dropout_p": 0.1}
)
FFN = Workload(
    "ffn", ff.feed_forward, lambda device: ffn_inputs(70, 32, 64, BF16, device=device) | {"activation": "gelu"}
)
LONG = Workload(
    "attention", ff.attention, lambda device: attention_inputs(70, 70, BF16, device=device) | {"causal": True}
)


@pytest.fixture(autouse=True)
def launched(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDFORMER_TUNING_DIR", str(tmp_path / "tuning"))
    monkeypatch.setattr(tiles, "FEW_ROWS", 0)
    tuned.load.cache_clear()
    with ff.testing.interpret() as launches:
        yield launches
    tuned.load.cache_clear()


def counting(cost, launched):
    """A timer that charges `cost(launch)` for each launch of the step."""

    def timer(step):
        launched.clear()
        step()
        return 1 + sum(map(cost, launched))

    return timer


def tune(workload, timer):
    return list(tuner.tune([workload], CPU, timer))


def test_the_fastest_tile_is_stored_and_later_calls_use_it(launched):
    forward, _ = tune(NORM, counting(lambda launch: launch.programs * (launch.name == "norm_forward"), launched))
    assert (forward.slot, forward.choice.rows, forward.gain) == ("norm_forward, 16-bit, width 256", 16, 5 / 2)
    tuned.load.cache_clear()
    launched.clear()
    for width in 256, 200, 512:
        ff.add_layer_norm(**norm_inputs(16, width, BF16, device=CPU))
    assert [launch.programs for launch in launched] == [1, 1, 8]
    assert not tuned.load(GPU._replace(name="another card"))


def test_a_gain_within_the_noise_keeps_the_shipped_tile(launched):
    shipped = tiles.for_norm("norm_forward", GPU, 2, 256)
    assert tune(NORM, counting(lambda launch: launch.programs / 1000, launched))[0].choice == shipped


def test_a_candidate_that_won_by_luck_is_not_stored(monkeypatch):
    shipped = tiles.for_norm("norm_forward", GPU, 2, 256)
    monkeypatch.setattr(tuner, "candidates", lambda kernel, current: [Tile(8, 256, 2)])
    finding = next(tuner.tune([NORM], CPU, mock.Mock(side_effect=[1.0, 0.5, 1.0, 1.0])))
    assert (finding.choice, finding.gain) == (shipped, 1)


def test_attention_is_tuned_first():
    names = [workload.name.split()[0] for workload in all_workloads()]
    assert set(names[: names.index("ffn")]) == {"ragged", "attention", "decode"}


def test_cublas_is_chosen_where_it_is_faster(launched):
    findings = tune(FFN, counting(lambda launch: launch.flops, launched))
    assert [finding.choice for finding in findings] == [tiles.ELEMENTWISE] * 2


def test_fast_candidates_that_are_wrong_or_do_not_compile_are_rejected(monkeypatch):
    wrong, broken = Tile(8, 32, 1), Tile(3, 256, 1)

    def faulty(**inputs):
        in_use = tiles.for_norm("norm_forward", GPU, 2, 256)
        return ff.add_layer_norm(**inputs) * (1.1 if in_use == wrong else 1)

    monkeypatch.setattr(tuner, "candidates", lambda kernel, current: [wrong, broken])
    forward, _ = tune(NORM._replace(function=faulty), mock.Mock(side_effect=[100, 1, 1, 1]))
    assert forward.rejected == {wrong: "wrong result", broken: "ValueError"}
    assert forward.choice not in forward.rejected


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (NORM.function, NORM.make_inputs),
        (FFN.function, FFN.make_inputs),
        (LONG.function, lambda device: LONG.make_inputs(device) | {"dropout_p": 0.1}),
        (ff.varlen_attention, lambda device: varlen_inputs([9, 40], None, BF16, device=device) | {"dropout_p": 0.1}),
        (ff.decode_attention, lambda device: decode_inputs([9, 140], 140, 1, BF16, device=device)),
    ],
    ids=["norm", "ffn", "attention", "ragged", "decode"],
)
@pytest.mark.slow
def test_every_candidate_is_correct(function, inputs):
    findings = tune(Workload("", function, inputs), lambda step: 1.0)
    assert findings
    assert not any(finding.rejected for finding in findings)


@pytest.mark.parametrize("workload", list(all_workloads()), ids=lambda workload: workload.name)
def test_the_shipped_workloads_are_valid_calls(workload, monkeypatch):
    monkeypatch.setattr("fusedformer.ops.attn.arguments.check_offsets", lambda *arguments: None)
    inputs = workload.make_inputs(torch.device("meta"))
    with FakeTensorMode():
        for name, value in inputs.items():
            if torch.is_tensor(value):
                inputs[name] = torch.empty(value.shape, dtype=value.dtype, requires_grad=value.requires_grad)
        with mock.patch("fusedformer.ops.attn.cached.check_indices"), ff.backend("kernels"):
            assert workload.function(**inputs).dtype == BF16


@pytest.mark.parametrize(
    "spoil",
    [
        lambda stored: "{",
        lambda stored: "[]",
        lambda stored: json.dumps(stored | {"kernels": "older"}),
        lambda stored: json.dumps(stored | {"tiles": {"slot": {"rows": 3, "cols": 32, "warps": 4}}}),
        lambda stored: json.dumps(stored | {"tiles": {"slot": {"rows": "4"}}}),
    ],
    ids=["cut short", "not an object", "stale", "impossible", "incomplete"],
)
def test_a_bad_file_is_ignored_with_one_warning(spoil, caplog, launched):
    tuned.save(GPU, {"norm_forward, 16-bit, width 256": Tile(32, 256, 4)})
    path = tuned.path_for(GPU)
    path.write_text(spoil(json.loads(path.read_text())))
    with caplog.at_level(logging.WARNING, "fusedformer"):
        for _ in range(2):
            ff.add_layer_norm(**NORM.make_inputs(CPU))
    assert [message.startswith(f"ignoring {path}") for message in caplog.messages] == [True]
    assert [launch.programs for launch in launched] == [4, 4]


def test_the_command(launched):
    replaced = {
        "_gpu": lambda: CPU,
        "_time_in_a_graph": counting(lambda launch: launch.flops, launched),
        "_screen": lambda steps: {},
        "all_workloads": lambda: [NORM, FFN],
    }
    with mock.patch.multiple("fusedformer.cli.tune", **replaced):
        result = CliRunner().invoke(app, ["tune", "ffn"])
    assert result.exit_code == 0
    assert "ffn_forward, 16-bit, width 32: cuBLAS, then an elementwise kernel" in result.output
    assert str(tuned.path_for(GPU)) in result.output
    assert "norm" not in "".join(tuned.load(GPU))


def test_a_run_that_is_out_of_time_keeps_its_choices_and_resumes():
    replaced = {
        "_gpu": lambda: CPU,
        "_time_in_a_graph": lambda step: 1.0,
        "_screen": lambda steps: dict.fromkeys(steps, "screened out"),
        "all_workloads": lambda: [NORM],
    }
    with mock.patch.multiple("fusedformer.cli.tune", **replaced):
        first = CliRunner().invoke(app, ["tune", "--minutes=0"]).output
        assert list(tuned.load(GPU)) == ["norm_forward, 16-bit, width 256"]
        second = CliRunner().invoke(app, ["tune", "--resume"]).output
    assert "--resume" in first
    assert "screened out" in first
    assert "norm_forward" not in second
    assert len(tuned.load(GPU)) == 2


@pytest.mark.parametrize(("arguments", "message"), [([], "There is no GPU"), (["softmax"], "no workload's name")])
def test_the_command_refuses(monkeypatch, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(app, ["tune", *arguments])
    assert result.exit_code != 0
    assert message in result.output
