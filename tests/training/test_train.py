import concurrent.futures
import io
import subprocess
import sys

import matplotlib.image
import numpy as np
import pytest
import torch
from rich.console import Console

import fusedformer as ff
from fusedformer.training.devices import is_fast_at_bf16
from fusedformer.training.scores import Scorer, Scores
from fusedformer.training.trainer.checkpoint import RunFolder
from fusedformer.training.trainer.recipe import PRESETS
from fusedformer.training.trainer.update import Update
from tests.training import toy


def weights(folder):
    return ff.Transformer.from_pretrained(folder).state_dict()


def test_a_run_learns_and_leaves_its_models_metrics_and_plot(trained):
    assert [step for step, _ in toy.history(trained)] == list(range(1, 601))
    assert [step for step, _ in toy.history(trained, "bleu")] == [200, 400, 600]
    assert toy.history(trained, "bleu")[-1][1] > 90
    rates = dict(toy.history(trained, "learning_rate"))
    assert [rates[25], rates[50], rates[200]] == pytest.approx([0.005, 0.01, 0.005])
    assert matplotlib.image.imread(trained / "loss.png").std() > 0
    for name in ("last", "average", "best"):
        assert ff.Translator.from_pretrained(trained / name).translate(["big red dog"]) == ["groß rot Hund"]


def test_the_average_weighs_every_step(files, out, no_plot):
    expected = None
    for step in (1, 2, 3):
        toy.train(files, out, "--resume", max_steps=step)
        last = weights(out / "last")
        expected = {name: (expected or last)[name].lerp(last[name], 16 / (15 + step)) for name in last}
    torch.testing.assert_close(weights(out / "average"), expected)
    assert not torch.allclose(expected["embedding.weight"], last["embedding.weight"])


def test_the_best_model_outlives_worse_scores_and_a_resume(files, valid, out, monkeypatch, no_plot):
    scores = iter([10.0, 30.0, 30.0, 20.0])  # the third is of best/, as the run resumes
    monkeypatch.setattr(Scorer, "__call__", lambda *_: Scores(next(scores), 0.0, ""))
    toy.train(files, out, valid=valid, max_steps=2, save_every=1)
    second = weights(out / "average")
    toy.train(files, out, "--resume", max_steps=3)
    torch.testing.assert_close(ff.Translator.from_pretrained(out, "cpu").model.state_dict(), second, rtol=0, atol=0)
    assert not torch.equal(weights(out / "average")["embedding.weight"], second["embedding.weight"])


def test_scores_on_an_easier_validation_set_do_not_keep_a_worse_model(files, valid, out, monkeypatch, no_plot):
    scores = iter([90.0, 10.0, 20.0])
    monkeypatch.setattr(Scorer, "__call__", lambda *_: Scores(next(scores), 0.0, ""))
    toy.train(files, out, valid=files, max_steps=1)
    toy.train(files, out, "--resume", valid=valid, max_steps=2)
    torch.testing.assert_close(weights(out / "best"), weights(out / "average"), rtol=0, atol=0)


def test_python_trains_as_the_command_does_in_any_thread(files, out, tmp_path, no_plot):
    sizes = {"d_model": 24, "num_heads": 3, "num_layers": 2, "d_ff": 40, "max_steps": 2}
    toy.command(*toy.train_arguments(files, out, **sizes))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(ff.train_translator, tmp_path / "python", source=str(files[0]), target=files[1], **sizes).result()
    toy.assert_same_run(tmp_path / "python", out)
    config = ff.Translator.from_pretrained(out).model.config
    assert (config.d_model, config.num_heads, config.num_decoder_layers, config.d_ff) == (24, 3, 2, 40)
    assert "began with --d-ff 40" in toy.train(files, out, "--resume", d_ff=48, status=1)


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"steps": 1}, "no setting steps"), ({"preset": "huge"}, "--preset must be"), ({"d_ff": 8.0}, "must be an int")],
)
def test_python_s_bad_settings_are_named(setting, message, files, out):
    with pytest.raises((TypeError, ValueError), match=message):
        ff.train_translator(out, source=files[0], target=files[1], **setting)


def test_the_source_language_is_the_file_s_unless_named(files, out, no_plot):
    toy.train(files[::-1], out, max_steps=1)
    assert ff.Translator.from_pretrained(out).profile.source_language == "de"
    toy.train(files[::-1], out, "--resume", max_steps=2, source_language="nl")
    assert ff.Translator.from_pretrained(out).profile.source_language == "nl"


@pytest.mark.parametrize("passes", [3, 40])  # 40 leaves some passes without a sentence
def test_accumulation_gives_the_same_updates(passes, files, out, tmp_path, no_plot):
    toy.train(files, out, dropout=0, precision="fp32")
    toy.train(files, tmp_path / "split", dropout=0, precision="fp32", accumulate=passes)
    np.testing.assert_allclose(toy.history(tmp_path / "split"), toy.history(out), rtol=1e-5)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    "change", [{"precision": "bf16"}, {"label_smoothing": 0}, {"dropout": 0}, {"seed": 1}], ids=str
)
def test_settings_reach_the_loss(change, accumulate, files, out, tmp_path, no_plot):
    usual = {"precision": "fp32", "max_steps": 1, "accumulate": accumulate}
    toy.train(files, out, **usual)
    toy.train(files, tmp_path / "changed", **usual | change)
    assert toy.history(out) != toy.history(tmp_path / "changed")


def test_each_step_draws_new_dropout_masks(files, out, monkeypatch, no_plot):
    draws, update = [], Update.__call__

    def drawing(self, pairs):
        draws.append(torch.rand((), device=self._ranks.device).item())
        return update(self, pairs)

    monkeypatch.setattr(Update, "__call__", drawing)
    toy.train(files, out)
    assert len(set(draws)) == 6


def test_one_pair_is_enough(tmp_path, out, no_plot):
    toy.train(toy.write_pair(tmp_path / "one", ["red dog"]), out, max_steps=30)
    assert toy.command("translate", out, input="red dog").stdout == "rot Hund\n"


def test_a_terminal_gets_a_bar_with_loss_and_speed(files, out, monkeypatch, no_plot):
    screen = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, width=120)
    monkeypatch.setattr("fusedformer.training.display._Console", lambda **_: screen)
    toy.train(files, out)
    bar = screen.file.getvalue().rpartition("100%")
    assert bar[1]
    assert f"loss {np.mean(toy.history(out), 0)[1]:.3f}" in bar[2].splitlines()[0]
    assert "tokens/s" in bar[2].splitlines()[0]


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("max_steps", 0, "--max-steps must be positive"),
        ("max_minutes", 0, "--max-minutes must be positive"),
        ("learning_rate", "nan", "--learning-rate must be positive"),
        ("dropout", 1, "--dropout must be at least 0 and below 1"),
        ("num_heads", 5, "--num-heads is 5, which does not divide --d-model"),
        ("seed", -1, "--seed must be at least 0"),
        ("device", "cuda:99", "no device cuda:99"),
        ("valid_source", "text", "both --valid-source and --valid-target"),
    ],
)
def test_bad_options_are_named(option, value, message, files, out):
    assert message in toy.train(files, out, status=1, **{option: value})
    assert not RunFolder(out).checkpoint.exists()


@pytest.mark.parametrize(("preset", "millions"), [("tiny", 2), ("base", 61), ("big", 209)])
def test_the_presets_have_their_documented_sizes(preset, millions):
    with torch.device("meta"):
        model = ff.Transformer(PRESETS[preset].config(PRESETS[preset].vocab_size))
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6) == millions


@pytest.mark.parametrize(("feature", "fast"), [("avx2", False), ("avx512_bf16", True), ("amx_bf16", True)])
def test_only_cpus_with_bf16_instructions_use_it(feature, fast, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    assert is_fast_at_bf16(torch.device("cpu")) is fast


def test_a_missing_extra_says_what_to_install(trained, files, monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu.metrics", None)
    arguments = "translate", trained, files[0], "--reference", files[1]
    assert (
        "needs sacrebleu: in fusedformer's folder, pip install '.[train]'" in toy.command(*arguments, status=1).stderr
    )
    monkeypatch.setenv("FUSEDFORMER_TRACEBACK", "1")
    with pytest.raises(ImportError):
        toy.command(*arguments)


@pytest.mark.slow
def test_other_commands_do_not_import_the_extras():
    code = "import sys, fusedformer.cli; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "fusedformer.cli.train" in modules
    assert not modules & {"ctranslate2", "matplotlib", "sacrebleu", "sentencepiece", "sentencex", "transformers"}
