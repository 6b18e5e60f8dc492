"""What `fusedformer tune` does on a GPU: timing and screening. tests/ops/test_tuning.py has the tuner's logic."""

import threading
from unittest import mock

import pytest
import torch
import triton

import fusedformer as ff
from fusedformer.cli.tune import _time_in_a_graph
from fusedformer.kernels.launching import tiles, tuned
from fusedformer.kernels.launching.runtime import Tile
from fusedformer.ops.tuning import tuner
from fusedformer.ops.tuning.workloads import Workload
from fusedformer.testing.machine_code import CompiledLaunch
from fusedformer.testing.screening import screen
from tests.mock_gpu import driver
from tests.ops.inputs import norm_inputs


@pytest.mark.gpu
def test_the_timed_calls_are_replays_of_a_graph(tmp_path, monkeypatch, request):
    monkeypatch.setenv("FUSEDFORMER_TUNING_DIR", str(tmp_path))
    request.addfinalizer(tuned.load.cache_clear)
    monkeypatch.setattr(tuner, "candidates", lambda kernel, current: [Tile(8, 64, 1)])
    norm = mock.Mock(side_effect=ff.add_layer_norm)
    workload = Workload("norm", norm, lambda device: norm_inputs(4, 64))
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
    ) as replay:
        finding = next(tuner.tune([workload], torch.device("cuda"), _time_in_a_graph))
    assert not finding.rejected
    # The expected result, the candidate's, and a warm-up and a capture for each of at most four timings.
    assert norm.call_count <= 10 < replay.call_count


@pytest.mark.gpu
def test_a_step_that_cannot_be_captured_is_not_timed():
    with pytest.raises(RuntimeError, match="could not be captured"):
        _time_in_a_graph(lambda: torch.ones(1, device="cuda").item())


@pytest.mark.mock_gpu(arithmetic=False)
def test_screening_compiles_in_other_threads_launches_nothing_and_rejects_what_is_unsound():
    inputs = norm_inputs(4, 56, torch.float16)

    def step_with(tile):
        def step():
            with tiles.override(norm_backward=tile):
                torch.autograd.grad(ff.add_layer_norm(**inputs), inputs["x"], inputs["x"])

        return step

    sound, miscompiled, impossible = Tile(4, 64, 1), Tile(4, 64, 2), Tile(3, 64, 1)
    planted = property(
        lambda launch: ["planted"] * (launch.name == "norm_backward" and launch.kernel.metadata.num_warps == 2)
    )
    compiled_in = []

    def note_thread(**_):
        compiled_in.append(threading.current_thread())

    with (
        mock.patch.object(CompiledLaunch, "miscompiles", planted),
        mock.patch.object(triton.knobs.compilation, "listener", note_thread),
        driver.recording() as launches,
    ):
        rejected = screen({tile: step_with(tile) for tile in (sound, miscompiled, impossible)})
    assert rejected == {miscompiled: "miscompiled: planted", impossible: "CompilationError"}
    assert "Triton" not in {launch.kind for launch in launches}
    assert len(compiled_in) >= 2
    assert threading.current_thread() not in compiled_in
