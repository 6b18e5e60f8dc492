import re
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

import fusedformer as ff
from fusedformer.cli import app, probes, race
from fusedformer.kernels.launching.bound import BoundLaunch
from fusedformer.ops.support.backends import KERNEL_DTYPES
from tests.helpers import graphs_captured


@pytest.mark.parametrize("options", [["--dtype=bfloat16"], pytest.param([], marks=pytest.mark.slow)], ids=str)
def test_check_runs_each_probe_on_its_kernels(options):
    result = CliRunner().invoke(app, ["check", *options], env={"COLUMNS": "120"})
    assert result.exit_code == 0, result.output
    assert str(torch.__version__) in result.output
    assert "Extension" in result.output
    dtypes = [torch.bfloat16] if options else KERNEL_DTYPES
    in_triton = sum(probe.in_triton for dtype in dtypes for probe in probes.probes(dtype, torch.device("cpu")))
    assert len(re.findall(r" Triton(, interpreted)? .* ok", result.output)) == in_triton
    assert ("There is no GPU" in result.output) != torch.cuda.is_available()


def checked_on_the_gpu(monkeypatch, *names):
    """The command's exit code, and its output on one line. With `names`, only those probes run."""
    chosen = [
        probe for probe in probes.probes(torch.bfloat16, torch.device("cuda")) if probe.name in (names or [probe.name])
    ]
    monkeypatch.setattr(probes, "probes", lambda *args: chosen)
    result = CliRunner().invoke(app, ["check", "--dtype=bfloat16"], env={"COLUMNS": "150"})
    return result.exit_code, " ".join(result.output.split())


@pytest.mark.gpu
def test_check_replays_and_graphs_dropout_and_a_block_under_autocast(monkeypatch):
    code, output = checked_on_the_gpu(monkeypatch, "dropout + add + norm", "block under autocast")
    assert code == 0, output
    assert len(re.findall(r"same bits \S+ ok", output)) == 2


@pytest.mark.slow
@pytest.mark.gpu
def test_check_replays_every_triton_probe(monkeypatch):
    in_triton = sum(probe.in_triton for probe in probes.probes(torch.bfloat16, torch.device("cpu")))
    code, output = checked_on_the_gpu(monkeypatch)
    assert code == 0, output
    assert len(re.findall(r"same bits \S+ ok", output)) == in_triton


@pytest.mark.gpu
def test_check_fails_on_a_replay_that_launches_nothing(monkeypatch):
    monkeypatch.setattr(BoundLaunch, "run", lambda *arguments: None)
    code, output = checked_on_the_gpu(monkeypatch, "add + RMSNorm")
    assert code == 1
    assert "replayed, output 0 differs from the ordinary launch's" in output
    assert "in a CUDA graph, " in output


@pytest.mark.gpu
def test_check_fails_on_a_call_that_cannot_be_captured(monkeypatch):
    real_norm = ff.add_rms_norm
    monkeypatch.setattr(ff, "add_rms_norm", lambda x, **rest: real_norm(x * x.isfinite().all().item(), **rest))
    code, output = checked_on_the_gpu(monkeypatch, "add + RMSNorm")
    assert code == 1
    assert "it could not be captured in a CUDA graph" in output


def test_the_probes_reach_what_a_training_step_launches():
    tiles = set()

    def note(kernel, programs, arguments, options):
        named = dict(zip(kernel.arg_names, arguments, strict=True))
        tiles.add((kernel.__name__, named.get("ROWS"), named.get("dropout") is not None))

    with ff.testing.interpret(), mock.patch("fusedformer.kernels.launching.launch.run_kernel", note):
        for probe in probes.probes(torch.bfloat16, torch.device("cpu")):
            if probe.in_triton:
                probe.ours(**probe.inputs)
    assert {("cast_together", None, False), ("ffn_forward", 128, False), ("norm_forward", 8, True)} <= tiles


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
