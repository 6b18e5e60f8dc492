import shutil

import matplotlib.image
import pytest
import sacrebleu
import torch

import fusedformer as ff
from fusedformer.training.text.vocabulary import EOS_ID
from tests.training import toy


@pytest.fixture
def translator(trained):
    return ff.Translator.from_pretrained(trained)


@pytest.mark.parametrize("beam", [1, 4])
def test_one_line_for_each_in_order(beam, trained, tmp_path):
    lines = ["", "red", "big old tree", "  ", "", "green door", "red", ""]
    expected = "\nrot\ngroß alt Baum\n\n\ngrün Tür\nrot\n\n".encode()
    path = toy.write(tmp_path / "text", lines)
    assert toy.command("translate", trained, path, "--beam", beam).stdout_bytes == expected
    assert toy.command("translate", trained, "--beam", beam, input=path.read_bytes()).stdout_bytes == expected


@pytest.mark.parametrize("text", ["", "\n\n"])
def test_nothing_to_translate(text, trained):
    assert toy.command("translate", trained, input=text).stdout == text


def test_search_options_reach_the_model(trained, monkeypatch):
    seen, generate = [], ff.Transformer.generate
    monkeypatch.setattr(ff.Transformer, "generate", lambda *args, **kw: seen.append(kw) or generate(*args, **kw))
    toy.command("translate", trained, "--beam=3", "--length-penalty=0.6", input="red")
    assert seen == [{"num_beams": 3, "length_penalty": 0.6}]


def test_batching_keeps_the_order(translator, monkeypatch):
    lines = toy.sentences(30, seed=2)
    together = translator.translate(iter(lines))
    assert sum(ours == true for ours, true in zip(together, toy.translated(lines), strict=True)) >= 25
    monkeypatch.setattr("fusedformer.training.translator._TOKENS_AT_ONCE", 70)
    assert translator.translate(lines) == together


def test_python_lines_are_read_as_a_file_s_are(translator):
    assert translator.translate(["old\tcafe\u0301\r\n", "\n"]) == ["alt Café", ""]
    with pytest.raises(TypeError, match="not one string"):
        translator.translate("red dog")
    with pytest.raises(ValueError, match="beam must be an int from 1"):
        translator.translate(["red"], beam=0)


def test_bleu_has_its_signature_and_stays_out_of_the_translations(trained, tmp_path):
    source, _ = toy.write_pair(tmp_path / "test", lines := toy.sentences(20, seed=3))
    references = [line.replace("Hund", "hund") for line in toy.translated(lines)]
    result = toy.command("translate", trained, source, "--reference", toy.write(tmp_path / "reference", references))
    score = sacrebleu.corpus_bleu(result.stdout.splitlines(), [references]).score
    assert 10 < score < 90
    assert (
        f"BLEU|nrefs:1|case:mixed|eff:no|tok:13a|smooth:exp|version:{sacrebleu.__version__} = {score:.2f}"
        in result.stderr
    )


def test_a_reference_of_another_length_is_refused(trained, files):
    result = toy.command("translate", trained, "--reference", files[1], input="red\n", status=1)
    assert f"standard input has 1 lines but {files[1]} has 50" in result.stderr


def test_a_long_line_is_translated_whole_and_reported(trained, translator):
    line = " ".join(["big red dog runs green tree"] * 40)
    result = toy.command("translate", trained, input=f"red\n{line}\n")
    assert result.stdout.splitlines() == toy.translated(["red", line])
    assert "line 2 is longer than any that the model was trained on (6 tokens)" in result.stderr
    with pytest.warns(UserWarning, match="line 1 .* in 40 parts"):
        translator.translate([line])


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        ("red dog. old tree! big bird", ["red dog.", "old tree!", "big bird"]),
        ("red dog. old", ["red dog. old"]),
        ("red dog old tree big dogdog", ["red dog old tree big", "dogdog"]),
    ],
)
def test_long_lines_part_between_sentences_or_else_words(line, parts, translator):
    assert translator._parts(line) == [[*translator.vocabulary.encode(part), EOS_ID] for part in parts]


def test_a_word_longer_than_the_limit_loses_no_token(translator):
    parts = translator._parts("dog" * 20)
    assert max(map(len, parts)) == translator.longest_source + 1
    assert [token for part in parts for token in part[:-1]] == translator.vocabulary.encode("dog" * 20)


def test_a_translation_that_never_ends_is_reported(translator, monkeypatch):
    generate = translator.model.generate
    monkeypatch.setattr(translator.model, "generate", lambda *args, **kw: generate(*args, **kw, min_new_tokens=20))
    with pytest.warns(UserWarning, match="line 2: .* cut at the length limit"):
        translator.translate(["", "red"])


def test_cross_attention_follows_the_words(translator):
    source, target, weights = translator.align("big red dog runs")
    assert source == ["▁big", "▁red", "▁dog", "▁runs", "</s>"]
    assert target == ["▁groß", "▁rot", "▁Hund", "▁läuft", "</s>"]
    torch.testing.assert_close(weights.sum(1), torch.ones(5))
    assert weights.argmax(1)[:4].tolist() == [0, 1, 2, 3]


def test_the_attention_picture(trained, tmp_path):
    path = tmp_path / "attention.png"
    assert "no sentence" in toy.command("translate", trained, "--attention", path, input="\n", status=1).stderr
    assert toy.command("translate", trained, "--attention", path, input="\nred dog").stdout == "\nrot Hund\n"
    assert matplotlib.image.imread(path).std() > 0


def test_a_model_s_folder_stands_alone(translator, tmp_path):
    translator.save_pretrained(tmp_path / "copy")
    assert ff.Translator.from_pretrained(str(tmp_path / "copy")).translate(["green bird"]) == ["grün Vögel"]


@pytest.mark.parametrize("keep", [0, 0.5])
@pytest.mark.parametrize("name", ["vocabulary.model", "translator.json"])
def test_damaged_folders_are_named(name, keep, trained, tmp_path):
    folder = tmp_path / "model"
    assert f"{folder} holds no translator" in toy.command("translate", folder, input="red", status=1).stderr
    shutil.copytree(trained / "best", folder)
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: int(keep * len(content))])
    said = toy.command("translate", folder, input="red", status=1).stderr
    assert str(folder) in said
    assert name in said
