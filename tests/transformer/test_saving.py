import contextlib
import itertools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fusedformer as ff
from tests.transformer.models import VARIANTS, build, scrambled

FIXTURES = Path(__file__).parent / "fixtures"


def assert_same(loaded, model):
    assert (type(loaded), loaded.config) == (type(model), model.config)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0, check_device=False)


def edit_description(folder, edit):
    description = json.loads((folder / "config.json").read_text())
    edit(description)
    (folder / "config.json").write_text(json.dumps(description))


@pytest.fixture
def saved(tmp_path):
    model = scrambled(build())
    model.save_pretrained(tmp_path)
    return model


@pytest.mark.parametrize("variant", VARIANTS)
def test_round_trip(variant, tmp_path):
    model = scrambled(build(variant)).bfloat16()
    model.save_pretrained(tmp_path / "new" / "folder")
    loaded = type(model).from_pretrained(str(tmp_path / "new" / "folder"))
    assert_same(loaded, model)
    assert not loaded.training
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    assert sorted(os.listdir(tmp_path / "new" / "folder")) == ["config.json", "model.safetensors"]


def test_loading_and_generating_leave_the_compiler_unimported(tmp_path):
    """Importing it takes longer than importing torch."""
    build("learned").save_pretrained(tmp_path)
    script = """
import sys, torch, fusedformer as ff
ff.Transformer.from_pretrained(sys.argv[1]).generate(ff.Packed.from_sequences([[3, 4], [5]]), num_beams=2)
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-W", "error", "-c", script, tmp_path], check=True, cwd=FIXTURES.parents[2])


def test_format_1_still_opens():
    """That model was trained to reverse its input."""
    model = ff.Transformer.from_pretrained(FIXTURES / "format_1")
    assert model.generate(torch.tensor([[3, 4, 5, 6], [9, 7, 0, 0]])).tolist() == [[6, 5, 4, 3, 2], [7, 9, 2, 0, 0]]


@pytest.mark.parametrize("changes", [{}, {"num_heads": 2}], ids=["same config", "another config"])
def test_a_save_cut_off_anywhere_leaves_one_whole_model(saved, tmp_path, changes, monkeypatch):
    new, real_fsync, outcomes = scrambled(build(**changes)), os.fsync, set()
    for allowed in range(5):
        saved.save_pretrained(tmp_path)
        calls = itertools.count()

        def fsync(descriptor, calls=calls, allowed=allowed):
            if next(calls) == allowed:
                raise OSError("No space left on device")
            real_fsync(descriptor)

        with monkeypatch.context() as patch, contextlib.suppress(OSError):
            patch.setattr(os, "fsync", fsync)
            new.save_pretrained(tmp_path)
        loaded = ff.Transformer.from_pretrained(tmp_path)
        is_new = torch.equal(loaded.embedding.weight, new.embedding.weight.cpu())
        assert_same(loaded, new if is_new else saved)
        outcomes.add(is_new)
    assert outcomes == {False, True}
    assert len(os.listdir(tmp_path)) == 2


def test_writers_of_different_models_take_turns(tmp_path):
    """Each opens the folder anew, so threads contend for its lock as processes do."""
    models = [scrambled(build(num_heads=heads)) for heads in (1, 2, 4)]
    with ThreadPoolExecutor(len(models)) as writers:
        for _ in range(10):
            list(writers.map(lambda model: model.save_pretrained(tmp_path), models))
            loaded = ff.Transformer.from_pretrained(tmp_path)
            assert_same(loaded, next(model for model in models if model.config == loaded.config))


def test_a_config_as_an_editor_saves_it(saved, tmp_path):
    path = tmp_path / "config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert_same(ff.Transformer.from_pretrained(tmp_path), saved)


def test_training_options_may_change_on_loading(saved, tmp_path):
    assert ff.Transformer.from_pretrained(tmp_path, dropout=0.3).config.dropout == 0.3
    with pytest.raises(TypeError, match="num_heads cannot be changed"):
        ff.Transformer.from_pretrained(tmp_path, num_heads=2)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("share", [0, 0.9])
def test_a_truncated_file(saved, tmp_path, name, share):
    os.truncate(tmp_path / name, int((tmp_path / name).stat().st_size * share))
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        ff.Transformer.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda description: description.update(format_version=2), "format version 2, newer"),
        (lambda description: description.pop("format_version"), "does not describe a fusedformer model"),
        (lambda description: description.update(weights="../other"), "must have the keys"),
        (lambda description: description.update(model="DecoderOnlyTransformer"), "holds a DecoderOnlyTransformer"),
        (lambda description: description["config"].update(num_heads=2), "saved with num_heads=4, not 2"),
        (lambda description: description["config"].update(colour=1), "not a valid config.*colour"),
    ],
)
def test_a_mismatched_description(saved, tmp_path, edit, message):
    edit_description(tmp_path, edit)
    with pytest.raises(ValueError, match=message):
        ff.Transformer.from_pretrained(tmp_path)


def test_missing_weights_and_folders(saved, tmp_path):
    safetensors.torch.save_file({"embedding.weight": saved.embedding.weight}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"(?s)does not match config\.json.*Missing key"):
        ff.Transformer.from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="holds no saved model"):
        ff.Transformer.from_pretrained(tmp_path / "nowhere")


def test_another_librarys_model_is_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(FileExistsError, match="will not overwrite"):
        build().save_pretrained(tmp_path)
    assert os.listdir(tmp_path) == ["config.json"]


@pytest.mark.parametrize("other", [dict, lambda: build(d_ff=8).state_dict()])
def test_another_models_weights_do_not_replace_a_save(saved, tmp_path, other):
    with pytest.raises(ValueError, match="state_dict is not this model's"):
        saved.save_pretrained(tmp_path, other())
    assert_same(ff.Transformer.from_pretrained(tmp_path), saved)


def test_a_subclass_saves_as_its_base(tmp_path):
    class Mine(ff.Transformer):
        pass

    Mine(build().config).save_pretrained(tmp_path)
    assert [type(kind.from_pretrained(tmp_path)) for kind in (Mine, ff.Transformer)] == [Mine, ff.Transformer]
