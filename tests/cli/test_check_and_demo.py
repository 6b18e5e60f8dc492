import re
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

import fusedformer as ff
from fusedformer.cli import app, probes, race
from tests.helpers import graphs_captured


@pytest.mark.parametrize("options", [["--dtype=bfloat16"], pytest.param([], marks=pytest.mark.slow)], ids=str)
def test_check_runs_each_probe_on_its_kernels(options):
    result = CliRunner().invoke(app, ["check", *options], env={"COLUMNS": "120"})
    assert result.exit_code == 0, result.output
    assert str(torch.__version__) in result.output
    assert "Extension" in result.output
    in_triton = sum(probe.in_triton for probe in probes.probes(torch.float32, torch.device("cpu")))
    assert len(re.findall(r" Triton(, interpreted)? .* ok", result.output)) == in_triton * (1 if options else 3)
    assert ("There is no GPU" in result.output) != torch.cuda.is_available()


def test_every_op_has_a_probe(monkeypatch):
    ops = {name for name in ff.__all__ if getattr(getattr(ff, name), "__module__", "").startswith("fusedformer.ops.")}
    for name in ops:
        monkeypatch.setattr(ff, name, mock.MagicMock())
    for probe in probes.probes(torch.float32, torch.device("cpu")):
        probe.ours(**probe.inputs)
    with_no_kernel_of_their_own = {"backend", "scaled_dot_product_attention", "cross_entropy"}
    assert {name for name in ops if not getattr(ff, name).called} == with_no_kernel_of_their_own


@pytest.mark.parametrize("fault", [lambda out: out * 1.1, lambda out: out * torch.nan, lambda out: 1 / 0])
def test_check_fails_on_a_faulty_op(fault, monkeypatch):
    real_probes, real_norm = probes.probes, ff.add_layer_norm
    monkeypatch.setattr(probes, "probes", lambda *args: [next(real_probes(*args))])
    monkeypatch.setattr(ff, "add_layer_norm", lambda **inputs: fault(real_norm(**inputs)))
    result = CliRunner().invoke(app, ["check"])
    assert result.exit_code == 1
    assert "add + LayerNorm in float32" in result.output


@pytest.mark.slow
def test_the_demo_learns_its_task():
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 0, result.output
    assert int(re.search(r"(\d+) of 200 right", result.output)[1]) >= 190
    assert "backend on" in result.output
    assert re.search(r"[\d.]+x as fast as the best of them", result.output)


@pytest.mark.slow
@pytest.mark.gpu
def test_on_a_gpu_the_demo_times_both_sides_in_graphs(monkeypatch):
    monkeypatch.setattr(race, "CONFIG", ff.TransformerConfig(50, 16, 1, 1, 1, 16))
    monkeypatch.setattr(race, "SENTENCES", 2)
    with graphs_captured() as captures:
        times = race.time_steps(torch.device("cuda"))
    assert len(captures) >= len(times) == 3
