import re

import pytest
import torch
from typer.testing import CliRunner

import fusedformer as ff
from fusedformer.cli import app, probes


def test_check_runs_every_kernel_in_every_dtype():
    result = CliRunner().invoke(app, ["check"], env={"COLUMNS": "120"})
    assert result.exit_code == 0, result.output
    assert str(torch.__version__) in result.output
    assert "Extension" in result.output
    assert len(re.findall(r" Triton(, interpreted)? .* ok", result.output)) == 7 * 3
    assert ("There is no GPU" in result.output) != torch.cuda.is_available()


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
    assert re.search(r"nn\.Transformer [\d.]+ ms", result.output)
