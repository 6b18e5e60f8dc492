import contextlib
import io
import json
import shutil
import sys
import warnings

import matplotlib.image
import pytest
import sacrebleu
import torch
from matplotlib import font_manager
from rich.console import Console

import fusedformer as ff
from fusedformer.cli import app
from fusedformer.training.plots import plot_alignment
from fusedformer.training.scores import Scorer
from fusedformer.training.text.parallel import ParallelText
from fusedformer.training.text.vocabulary import Vocabulary
from fusedformer.training.translator import Alignment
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
    for name in ([], ["-"]):
        assert (
            toy.command("translate", trained, *name, "--beam", beam, input=path.read_bytes()).stdout_bytes == expected
        )


@pytest.mark.parametrize("text", ["", "\n\n"])
def test_nothing_to_translate(text, trained):
    assert toy.command("translate", trained, input=text).stdout == text


def test_search_options_reach_the_model(trained, monkeypatch):
    seen, generate = [], ff.Transformer.generate
    monkeypatch.setattr(ff.Transformer, "generate", lambda *args, **kw: seen.append(kw) or generate(*args, **kw))
    toy.command("translate", trained, "--beam=3", "--length-penalty=0.6", input="red")
    toy.command("translate", trained, "--max-output-tokens=40", input="red")
    assert seen[0] == {"num_beams": 3, "length_penalty": 0.6, "max_new_tokens": [14]}
    assert seen[1]["max_new_tokens"] == [40]


def test_batching_keeps_the_order(translator, monkeypatch):
    lines = toy.sentences(30, seed=2)
    together = translator.translate(iter(lines))
    assert sum(ours == true for ours, true in zip(together, toy.translated(lines), strict=True)) >= 25
    monkeypatch.setattr("fusedformer.training.translator._TOKENS_AT_ONCE", 350)
    fractions = []
    assert translator.translate(lines, progress=fractions.append) == together
    assert 0 < fractions[0] < fractions[1] < fractions[-1] == 1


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
    assert f" = {sacrebleu.corpus_chrf(result.stdout.splitlines(), [references]).score:.2f}\n" in result.stderr
    arguments = "translate", trained, source, "--reference", tmp_path / "reference", "--bleu-tokenizer"
    assert "tok:char" in toy.command(*arguments, "char").stderr
    assert "--bleu-tokenizer must be one of" in toy.command(*arguments, "moses", status=1).stderr


@pytest.mark.parametrize(
    ("reference", "tokenizer"),
    [
        ("一只狗在 NASA 的草地上跑。", "zh"),
        ("犬が芝生の上を走っています。", "char"),
        ("สุนัขวิ่งบนสนามหญ้า แมวนอนหลับ", "char"),
        ("개가 잔디 위를 달리고 있습니다.", "13a"),
        ("The dog 狗 runs on the grass.", "13a"),
        ("ein Hund", "13a"),
    ],
)
def test_a_perfect_translation_scores_100_in_any_script(reference, tokenizer):
    scorer = Scorer([reference])
    perfect, worse = scorer([reference]), scorer([reference[:-3]])
    assert perfect[:2] == pytest.approx((100, 100))
    assert f"tok:{tokenizer}|" in perfect.report
    assert 0 < worse.bleu < 99


def test_a_reference_of_another_length_is_refused(trained, files):
    result = toy.command("translate", trained, "--reference", files[1], input="red\n", status=1)
    assert f"standard input has 1 lines but {files[1]} has 50" in result.stderr


def test_a_long_line_is_translated_whole_and_reported(trained, translator):
    line = " ".join(["big red dog runs green tree"] * 40)
    result = toy.command("translate", trained, input=f"red\n{line}\n")
    assert result.stdout.splitlines() == toy.translated(["red", line])
    assert "line 2: a sentence is longer than any that the model was trained on (6 tokens)" in result.stderr
    with pytest.warns(UserWarning, match="line 1: .* in 40 parts"):
        translator.translate([line])


def test_the_sentences_of_a_line_are_translated_apart(translator):
    """The toy languages have no full stop, so each is dropped, with a warning."""
    heard = []
    lines = ["red dog. old tree! big bird", "red. собака! green door", "\u200b", "собака"]
    expected = ["rot Hund alt Baum groß Vögel", "rot собака! grün Tür", "", "собака"]
    assert translator.translate(lines, warn=heard.append, first_line=11) == expected
    assert [warning.partition(": the model has never seen ")[0] for warning in heard] == [
        "line 11",
        "line 12",
        "line 14",
    ]


def test_a_translation_that_never_ends_is_reported(translator, monkeypatch):
    generate = translator.model.generate
    monkeypatch.setattr(translator.model, "generate", lambda *args, **kw: generate(*args, **kw, min_new_tokens=14))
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


def test_a_picture_finds_a_font_for_each_character_or_says_which_it_lacks(tmp_path, monkeypatch):
    stix = font_manager.findfont("STIXGeneral")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(toy.write(tmp_path / "bad.ttf", ["x"])), stix])
    heard = []
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # matplotlib warns of each box that it draws
        alignment = Alignment(["\N{SCRIPT SMALL G}\N{MATHEMATICAL BOLD CAPITAL A}", "狗"], ["dog"], torch.ones(1, 2))
        plot_alignment(alignment, tmp_path / "picture.png", heard.append)
    assert len(heard) == 1
    assert "no installed font has 狗 (CJK)" in heard[0]


def test_output_comes_block_by_block_with_a_bar(trained, tmp_path, monkeypatch):
    screen = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, width=120)
    monkeypatch.setattr("fusedformer.training.display._Console", lambda **_: screen)
    monkeypatch.setattr("fusedformer.training.text.files._BYTES_AT_ONCE", 8)
    monkeypatch.setattr(sys.modules["fusedformer.cli.translate"], "_write", (written := []).append)
    toy.command("translate", trained, toy.write(tmp_path / "text", ["red", "dog", "old", "?"]))
    assert written == [b"rot\nHund\n", b"alt\n?\n"]
    assert "50%" in screen.file.getvalue()
    assert "line 4: " in screen.file.getvalue()


class Disk(io.RawIOBase):
    """Takes two bytes at a time, and fails after ten."""

    def __init__(self, error):
        self.content, self._error = b"", error

    def writable(self):
        return True

    def write(self, data):
        if len(self.content) >= 10:
            raise self._error
        self.content += bytes(data[:2])
        return len(data[:2])


@pytest.mark.parametrize("wrap", [io.BufferedWriter, lambda raw: raw], ids=["buffered", "unbuffered"])
@pytest.mark.parametrize(
    ("error", "status", "said"), [(OSError("disk full"), 1, "error: disk full\n"), (BrokenPipeError(), 141, "")]
)
def test_a_short_write_fails_and_a_closed_pipe_is_quiet(wrap, error, status, said, trained, tmp_path, capsys):
    disk, path = Disk(error), toy.write(tmp_path / "text", ["red"] * 3)
    with contextlib.redirect_stdout(io.TextIOWrapper(wrap(disk))):
        assert app(["translate", str(trained), str(path)], standalone_mode=False) == status
    assert (disk.content, capsys.readouterr().err) == (b"rot\nrot\nro", said)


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


@pytest.mark.parametrize(
    "change",
    [{"longest_source": 0}, {"longest_source": "6"}, {"length_ratio": float("nan")}, {"source_language": None}],
    ids=str,
)
def test_a_description_is_checked(change, trained, tmp_path):
    path = shutil.copytree(trained / "best", tmp_path / "model") / "translator.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | change))
    with pytest.raises(ValueError, match=f"{path} is damaged.*{min(change)} cannot be"):
        ff.Translator.from_pretrained(path.parent)


def test_another_run_s_vocabulary_of_the_same_size_is_refused(translator, trained, tmp_path):
    path = shutil.copytree(trained / "best", tmp_path / "model") / "vocabulary.model"
    other = Vocabulary.learn(ParallelText.checked(*toy.write_pair(tmp_path / "other", toy.sentences(99))), 8000)
    assert len(other) == len(translator.vocabulary)
    path.write_bytes(other.serialized)
    with pytest.raises(ValueError, match=f"{path} is damaged or is another run's"):
        ff.Translator.from_pretrained(path.parent)
