"""Exports, opened with the other library alone."""

import os
import resource

import pytest
import sentencepiece
import torch
import transformers

import fusedformer as ff
from fusedformer.training.export import weights
from fusedformer.training.text.parallel import ParallelText
from fusedformer.training.text.sentences import normalize
from fusedformer.training.text.vocabulary import EOS_ID, Vocabulary
from tests.training import toy

LINES = toy.sentences(20, seed=4)


@pytest.fixture
def translator(trained):
    return ff.Translator.from_pretrained(trained, "cpu")


def with_random_model(translator, **options):
    torch.manual_seed(0)
    translator.model = ff.Transformer(ff.TransformerConfig(len(translator.vocabulary), 16, 2, 2, 3, 24, **options))
    for weight in translator.model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)  # or all norms, and all biases, would be alike
    return translator


@pytest.mark.slow
def test_transformers_gives_our_translations(trained, translator, out):
    toy.command("export", trained, out, "--to", "transformers")
    assert not list(out.glob("*.py"))
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    generated = model.generate(**tokenizer(LINES, return_tensors="pt", padding=True))
    assert tokenizer.batch_decode(generated, skip_special_tokens=True) == translator.translate(LINES, beam=1)


def test_ctranslate2_gives_our_translations(trained, translator, out):
    ctranslate2 = pytest.importorskip("ctranslate2")
    toy.command("export", trained, out, "--to", "ctranslate2")
    tokenizer = sentencepiece.SentencePieceProcessor(str(out / "vocabulary.model"))
    results = ctranslate2.Translator(str(out)).translate_batch(tokenizer.encode(LINES, out_type=str), beam_size=1)
    assert [tokenizer.decode(result.hypotheses[0]) for result in results] == translator.translate(LINES, beam=1)


def test_an_export_leaves_torch_its_thread_count(translator, out):
    pytest.importorskip("ctranslate2")
    torch.set_num_threads(1)
    translator.export(out, to="ctranslate2")
    assert torch.get_num_threads() == 1


def test_the_stock_tokenizer_reads_text_as_we_do(translator, tmp_path, out):
    lines = ["a dog's café , aaaa <s> </s> 3.5 m²", "一只狗在跑。", "banana bandana and an ant"]
    path = toy.write(tmp_path / "text", lines)
    translator.vocabulary = vocabulary = Vocabulary.learn(ParallelText.checked(path, path), 70)
    with_random_model(translator, norm_first=True).export(out, to="transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    for line in [*lines, " a\tcafe\u0301\x1f\xa0dog\r\n", "a 😀😀 dog😀", "aaaaaaa", "d\xadog\u200b \ufeff a", ""]:
        assert tokenizer(line).input_ids == [*vocabulary.encode(normalize(line)), EOS_ID]
    assert tokenizer.batch_decode(tokenizer(lines).input_ids, skip_special_tokens=True) == lines


@pytest.mark.parametrize(
    ("to", "options"),
    [
        ("transformers", {"norm_first": True, "activation": "gelu_tanh", "positions": "learned", "max_positions": 40}),
        ("ctranslate2", {"activation": "gelu", "positions": "learned", "norm_eps": 0.1}),
        ("ctranslate2", {"norm_first": True, "norm": "rms", "gated": True, "activation": "silu"}),
    ],
    ids=str,
)
def test_other_models_pass_the_check(to, options, translator, out):
    pytest.importorskip(to)
    with_random_model(translator, **options).export(out, to=to)
    assert (out / "config.json").exists()


@pytest.mark.parametrize(
    ("to", "name", "value"),
    [
        ("transformers", "norm_first", False),
        ("transformers", "gated", True),
        ("transformers", "norm_eps", 1e-3),
        ("ctranslate2", "cross_attention_layers", (0, 1, 1)),
    ],
)
def test_what_the_target_cannot_express_is_named(to, name, value, translator, out):
    pytest.importorskip(to)
    with pytest.raises(ValueError, match=f"cannot export to .*: the model has {name}="):
        with_random_model(translator, **{"norm_first": True, name: value}).export(out, to=to)
    assert not out.exists()


@pytest.mark.parametrize("to", ["transformers", "ctranslate2"])
def test_a_wrong_export_fails_its_check_and_leaves_nothing(to, translator, tmp_path, out, monkeypatch):
    pytest.importorskip(to)
    norms = weights.Weights.norms
    monkeypatch.setattr(weights.Weights, "norms", lambda self, stack: list(norms(self, stack))[::-1])
    with pytest.raises(ValueError, match="failed its check"):
        translator.export(out, to=to)
    assert not list(tmp_path.iterdir())


def test_a_later_export_removes_what_a_killed_one_left(translator, tmp_path, out, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr("fusedformer.training.export._check", lambda *arguments: 1 / 0)
        killed.setattr("fusedformer.files._remove", lambda path: None)
        with pytest.raises(ZeroDivisionError):
            translator.export(out, to="transformers")
    (left,) = tmp_path.iterdir()
    os.utime(left, (0, 0))
    translator.export(out, to="transformers")
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("to", ["transformers", "ctranslate2"])
def test_a_full_disk_is_an_os_error_and_leaves_nothing(to, translator, tmp_path, out, monkeypatch):
    pytest.importorskip(to)
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # or a lazy import would leave a truncated .pyc
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, hard))
    try:
        with pytest.raises(OSError, match=r"could not write .*File too large"):
            translator.export(out, to=to)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert not list(tmp_path.iterdir())


def test_an_export_overwrites_nothing(trained):
    before = toy.files_in(trained)
    assert "is there already" in toy.command("export", trained, trained, "--to", "transformers", status=1).stderr
    assert toy.files_in(trained) == before
