"""The main job, through the CUDA path: graphed training, a stop, a resume, and translation."""

import numpy as np
import pytest

import fusedformer as ff
from tests.helpers import graphs_captured
from tests.training import toy


@pytest.mark.gpu
def test_graphed_steps_follow_the_torch_path_across_a_resume_and_translate_alike(tmp_path):
    files = toy.write_pair(tmp_path / "train", toy.sentences(50))
    options = {"device": "cuda", "dropout": 0, "precision": "fp32", "batch_tokens": 24}
    with ff.backend("torch"):  # two passes a step are never graphed
        toy.train(files, tmp_path / "eager", max_steps=5, accumulate=2, **options)
        expected = toy.command("translate", tmp_path / "eager", "--beam=1", "--device=cpu", input="dog").stdout

    with graphs_captured() as captures, ff.testing.record_launches() as launches:
        toy.train(files, tmp_path / "graphed", max_steps=3, **options)
        before_the_stop = len(captures)
        toy.train(files, tmp_path / "graphed", "--resume", max_steps=5, **options)
        assert len(captures) > before_the_stop > 0
    np.testing.assert_allclose(toy.history(tmp_path / "graphed"), toy.history(tmp_path / "eager"), rtol=1e-4)
    assert any(launch.name.startswith("attention") for launch in launches)
    assert toy.command("translate", tmp_path / "graphed", "--beam=1", "--device=cuda", input="dog").stdout == expected
