"""Nothing is lost, however a run ends."""

import errno
import functools
import hashlib
import itertools
import json
import os
import resource
import shutil
import signal
import types
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

import fusedformer as ff
from fusedformer.training.text.vocabulary import EOS_ID, Vocabulary
from fusedformer.training.trainer.checkpoint import RunFolder, State
from fusedformer.training.trainer.update import Update
from tests.training import toy

pytestmark = pytest.mark.usefixtures("no_plot")


@pytest.fixture
def unbroken(files, valid, tmp_path):
    toy.train(files, tmp_path / "unbroken", valid=valid, save_every=3)
    return tmp_path / "unbroken"


@pytest.fixture
def at_call(monkeypatch):
    """Makes one call of a method run `action` on its object first."""

    def install(owner, method, number, action):
        original, calls = getattr(owner, method), itertools.count(1)

        def wrapped(self, *arguments):
            if next(calls) == number:
                action(self)
            return original(self, *arguments)

        monkeypatch.setattr(owner, method, wrapped)

    return install


def saved_step(out):
    return State.load(RunFolder(out).checkpoint, RunFolder(out).read_recipe(), torch.device("cpu")).step


@pytest.mark.parametrize("accumulate", [1, 2])
def test_resuming_after_every_step_changes_nothing(accumulate, files, out, tmp_path):
    toy.train(files, tmp_path / "unbroken", max_steps=8, accumulate=accumulate)
    for step in range(1, 9):
        toy.train(files, out, "--resume", max_steps=step, accumulate=accumulate)
    assert toy.history(out, "epoch")[-1][1] >= 3
    toy.assert_same_run(out, tmp_path / "unbroken")


def test_a_time_limit_validates_saves_and_resumes(files, valid, out, unbroken, at_call, monkeypatch):
    clock = types.SimpleNamespace(monotonic=itertools.count(0.0, 0.001).__next__)
    for module in ("start", "loop"):
        monkeypatch.setattr(f"fusedformer.training.trainer.{module}.time", clock)
    at_call(Update, "__call__", 3, lambda _: setattr(clock, "monotonic", itertools.count(120.0).__next__))
    assert "Stopped and saved at step 3" in toy.train(files, out, valid=valid, max_minutes=2)
    toy.train(files, out, "--resume", valid=valid)
    toy.assert_same_run(out, unbroken)


@pytest.fixture
def on_hangup():
    previous = signal.getsignal(signal.SIGHUP)
    yield functools.partial(signal.signal, signal.SIGHUP)
    signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize("step", [2, 3, 6])  # between saves, at one, and at the end
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_save_and_stop(number, step, files, valid, out, unbroken, at_call):
    handler = signal.getsignal(number)
    at_call(Update, "__call__", step, lambda _: signal.raise_signal(number))
    toy.train(files, out, valid=valid, save_every=3, status=128 + number)
    assert saved_step(out) == step
    assert signal.getsignal(number) is handler
    toy.train(files, out, "--resume", valid=valid)
    toy.assert_same_run(out, unbroken)


@pytest.mark.parametrize(("handler", "status", "step"), [(signal.SIG_DFL, 129, 2), (signal.SIG_IGN, 0, 6)])
def test_a_hangup_saves_with_no_terminal_left_but_not_under_nohup(
    handler, status, step, files, out, at_call, on_hangup, monkeypatch
):
    def hang_up(_):
        monkeypatch.setattr("rich.console.Console.out", mock.Mock(side_effect=OSError(errno.EIO, "no terminal")))
        signal.raise_signal(signal.SIGHUP)

    on_hangup(handler)
    at_call(Update, "__call__", 2, hang_up)
    toy.train(files, out, status=status)
    assert saved_step(out) == step


@pytest.mark.parametrize("flags", [[], ["--resume"]])
@pytest.mark.parametrize("step", [1, 2])
def test_a_run_that_dies_before_its_first_save_starts_again(flags, step, files, out, tmp_path, at_call):
    toy.train(files, tmp_path / "unbroken")
    at_call(Update, "__call__", step, lambda _: torch.empty(2**60, dtype=torch.uint8))
    said = toy.train(files, out, batch_tokens=9999, status=1).splitlines()[-1]
    assert said.startswith("error: out of memory. Split each batch with --accumulate")
    toy.train(files, out, *flags, batch_tokens=100)
    toy.assert_same_run(out, tmp_path / "unbroken")


def test_validation_files_are_remembered_from_any_folder(files, valid, out, unbroken, monkeypatch):
    monkeypatch.chdir(valid[0].parent)
    toy.train(files, out, valid=[path.name for path in valid], max_steps=3)
    monkeypatch.chdir(out)
    toy.train(files, out, "--resume", max_steps=6)
    toy.assert_same_run(out, unbroken)
    valid[1].unlink()
    assert f"validates on {valid[1]}, which is gone" in toy.train(files, out, "--resume", max_steps=7, status=1)


def test_spoilt_lines_in_the_log_stop_nothing(files, valid, out, unbroken):
    toy.train(files, out, valid=valid, max_steps=3)
    with RunFolder(out).metrics.open("ab") as metrics:
        metrics.write(b'\n\0\0\n\xff\n[1]\n{}\n{"step": 1, "loss": "x"}\n')
    toy.train(files, out, "--resume", max_steps=6)
    toy.assert_same_run(out, unbroken)


def test_a_second_ctrl_c_does_not_wait(files, out, at_call):
    at_call(Update, "__call__", 3, lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    toy.train(files, out, save_every=2, status=130)
    assert saved_step(out) == 2


def test_a_kill_during_any_write_loses_nothing(files, valid, out, tmp_path, monkeypatch):
    """A copy of the folder as each file is about to take its place, with that file and the metrics half written."""
    remains, replace = [], Path.replace

    def copy_and_replace(partial, path):
        copy = shutil.copytree(out, tmp_path / f"killed{len(remains)}")
        os.truncate(copy / partial.relative_to(out), partial.stat().st_size // 2)
        if (copy / "metrics.jsonl").exists():
            with (copy / "metrics.jsonl").open("a") as metrics:
                metrics.write('{"step": 1, "lo')
        remains.append(copy)
        return replace(partial, path)

    options = {"valid": valid, "save_every": 2, "max_steps": 4}
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_and_replace)
        toy.train(files, out, **options)
    assert len(remains) > 20
    for copy in remains:
        if saved_step(copy) if RunFolder(copy).checkpoint.exists() else 0:
            assert len(ff.Translator.from_pretrained(copy).translate(["red"], beam=1, warn=lambda _: None)) == 1
        toy.train(files, copy, "--resume", **options)
        toy.assert_same_run(copy, out)


@pytest.mark.parametrize("room", [0.1, 0.9], ids=["for no model", "for the models but not the checkpoint"])
def test_a_write_that_runs_out_of_room_keeps_the_checkpoint(room, files, valid, out, unbroken):
    toy.train(files, out, valid=valid, max_steps=3)
    before, limits = RunFolder(out).checkpoint.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(room * len(before)), limits[1]))
    try:
        said = toy.train(files, out, "--resume", valid=valid, max_steps=6, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot save in {out}" in said
    assert "checkpoint of step 3 is whole" in said
    assert RunFolder(out).checkpoint.read_bytes() == before
    assert not list(out.rglob("*.partial"))
    toy.train(files, out, "--resume", valid=valid, max_steps=6)
    toy.assert_same_run(out, unbroken)


def test_a_disk_too_full_for_the_metrics(files, valid, out, unbroken, at_call):
    def fail(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    at_call(RunFolder, "append_metrics", 2, fail)
    assert "No space left on device" in toy.train(files, out, valid=valid, save_every=3, status=1)
    toy.train(files, out, "--resume", valid=valid)
    toy.assert_same_run(out, unbroken)


@pytest.mark.parametrize(("step", "problem"), [(4, "the loss is nan at step 5"), (6, "not finite after step 6")])
def test_nan_overwrites_nothing(step, problem, files, valid, out, unbroken, at_call):
    toy.train(files, out, valid=valid, max_steps=3)
    before = toy.files_in(out)
    at_call(State, "update_average", step - 3, lambda state: state.model.embedding.weight.data.fill_(torch.nan))
    assert problem in toy.train(files, out, "--resume", valid=valid, max_steps=6, status=1)
    assert {path.name for path, content in toy.files_in(out).items() if content != before[path]} <= {"metrics.jsonl"}
    toy.train(files, out, "--resume", valid=valid, max_steps=6)
    toy.assert_same_run(out, unbroken)


def test_a_diverged_run_goes_on_with_a_lower_rate(files, out):
    assert "a lower --learning-rate" in toy.train(files, out, learning_rate=1e30, status=1)
    toy.train(files, out, "--resume", learning_rate=0.001)
    assert dict(toy.history(out, "learning_rate"))[4] == 0.001


def test_another_run_is_refused(files, valid, unbroken):
    before = toy.files_in(unbroken)
    assert "holds another run; continue it with --resume" in toy.train(files, unbroken, status=1)
    for other in (valid, files[::-1]):
        assert f"not trained on {other[0]}" in toy.train(other, unbroken, "--resume", status=1)
    assert "began with --preset tiny" in toy.train(files, unbroken, "--resume", preset="base", status=1)
    assert "began with --batch-tokens 100" in toy.train(files, unbroken, "--resume", batch_tokens=50, status=1)
    with RunFolder(unbroken).claimed(resume=True):
        assert "another run is training" in toy.train(files, unbroken, "--resume", status=1)
    assert "Finished at step 6" in toy.train(files, unbroken, "--resume")
    assert toy.files_in(unbroken) == before


@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_models_without_their_checkpoint_are_not_overwritten(flags, files, unbroken):
    RunFolder(unbroken).checkpoint.unlink()
    before = toy.files_in(unbroken)
    assert "no checkpoint to resume" in toy.train(files, unbroken, *flags, status=1)
    assert toy.files_in(unbroken) == before


def test_unreadable_checkpoints_are_named(files, unbroken):
    path, tensors = RunFolder(unbroken).checkpoint, toy.checkpoint(unbroken)
    for content, problem in [
        (path.read_bytes()[:-1], "is truncated"),
        (safetensors.torch.save(tensors), "is not a training checkpoint"),
        (safetensors.torch.save(tensors, {"training": '{"format_version": 3}'}), "upgrade fusedformer"),
        (safetensors.torch.save(tensors, {"training": '{"format_'}), "is not a training checkpoint"),
    ]:
        path.write_bytes(content)
        said = toy.train(files, unbroken, "--resume", status=1)
        assert str(path) in said
        assert problem in said


def test_the_layout_of_format_2(unbroken):
    """Users store checkpoints: a change here needs a new version, and a reader for this one."""
    with safetensors.safe_open(RunFolder(unbroken).checkpoint, "pt") as file:
        description, names = json.loads(file.metadata()["training"]), set(file.keys())
    assert description.keys() == {"format_version", "recipe", "step", "position", "best_bleu", "corpus_fingerprint"}
    assert description["format_version"] == 2
    assert description["position"].keys() == {"epoch", "batch"}
    assert description["recipe"].keys() == {
        "preset",
        "d_model",
        "num_heads",
        "num_layers",
        "d_ff",
        "vocab_size",
        "batch_tokens",
        "learning_rate",
        "warmup_steps",
        "dropout",
        "max_steps",
        "save_every",
        "label_smoothing",
        "max_length",
        "seed",
        "source_language",
        "bleu_tokenizer",
        "validation",
        "group_by_length",
        "raw_text",
    }
    weights = ff.Transformer.from_pretrained(unbroken / "last").state_dict()
    groups = "model", "average", "exp_avg", "exp_avg_sq"
    assert names == {"vocabulary"} | {f"{group}/{name}" for group in groups for name in weights}


def test_a_run_stored_in_format_1_translates_and_resumes(tmp_path, out):
    shutil.copytree(Path(__file__).parent / "fixtures" / "format_1", out)
    assert ff.Translator.from_pretrained(out).translate(["old red door"]) == ["alt rot Tür"]
    shutil.copytree(out / "average", out / "best")  # format 1 did not store the validation files that chose it
    said = toy.train(toy.write_pair(tmp_path / "train", toy.sentences(200)), out, "--resume", max_steps=902)
    assert f"would go stale, so it is now {out / 'best-until-step-900'}" in said
    assert not (out / "best").exists()
    steps, losses = zip(*toy.history(out), strict=True)
    assert steps == (901, 902)
    assert max(losses) < 1.2  # a new model starts above 4


def test_a_run_that_began_in_format_1_goes_on_reading_its_invisible_characters(tmp_path, out):
    shutil.copytree(Path(__file__).parent / "fixtures" / "format_1", out)
    files, path = toy.write_pair(tmp_path / "train", ["red dog"]), RunFolder(out).checkpoint
    toy.write(files[0], ["red d\xadog"])
    with safetensors.safe_open(path, "pt") as file:
        description, tensors = json.loads(file.metadata()["training"]), toy.checkpoint(out)
    vocabulary = Vocabulary((out / "average" / "vocabulary.model").read_bytes())
    ids = [*vocabulary.encode("red d\xadog"), EOS_ID, *vocabulary.encode("rot Hund"), EOS_ID]
    description["corpus_fingerprint"] = hashlib.sha256(bytes(ids)).hexdigest()
    path.write_bytes(safetensors.torch.save(tensors, {"training": json.dumps(description)}))
    for step in (901, 902):
        assert f"Finished at step {step}" in toy.train(files, out, "--resume", max_steps=step)
