"""Files as people save them."""

import csv
import gzip
import lzma
import unicodedata

import pytest

from fusedformer.training.text.files import read_lines
from fusedformer.training.text.parallel import ParallelText
from fusedformer.training.text.sentences import normalize
from tests.training import toy

pytestmark = pytest.mark.usefixtures("no_plot")

SPELLINGS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "no final newline": lambda text: text[:-1],
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
    "invisible": lambda text: text.replace("r", "r\xad").replace(" ", " \u200b\u2060 ").replace("\n", "\ufeff\n"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    **{repr(space): lambda text, space=space: text.replace(" ", space) for space in "\t\u2028\f\r\x85\xa0"},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_give_the_same_run_and_translations(spelling, files, out, tmp_path, trained):
    toy.train(files, out, max_steps=1)
    expected = toy.command("translate", trained, files[0]).stdout
    for path in files:
        plain = path.read_bytes()
        path.write_bytes(SPELLINGS[spelling](plain.decode()).encode())
        assert path.read_bytes() != plain
    toy.train(files, tmp_path / "respelt", max_steps=1)
    toy.assert_same_run(tmp_path / "respelt", out)
    assert toy.command("translate", trained, input=files[0].read_bytes()).stdout == expected


def test_empty_lines_count(tmp_path):
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbf\r\na\n \n\n")
    assert [normalize(line) for line in read_lines(tmp_path / "text")] == ["", "a", "", ""]


@pytest.mark.parametrize("size", [1, 3, 7])
def test_blocks_end_with_lines_and_number_them_on(size, tmp_path, monkeypatch):
    monkeypatch.setattr("fusedformer.training.text.files._BYTES_AT_ONCE", size)
    lines = ["", "grün", "", "", "一只狗", "a"]
    path = toy.write(tmp_path / "text", lines)
    assert list(read_lines(path)) == lines
    path.write_bytes(path.read_bytes() + b"\xff")
    with pytest.raises(ValueError, match="line 7 holds the byte 0xff"):
        list(read_lines(path))


def as_tsv(files, path):
    return toy.write(path, map("\t".join, zip(*map(read_lines, files), strict=True)))


def zipped(path):
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    return path.with_name(f"{path.name}.gz")


def test_gzip_and_tsv_give_the_same_run(files, valid, out, tmp_path, trained):
    toy.train(files, out, valid=valid, max_steps=1)
    toy.train([*map(zipped, files)], tmp_path / "gzip", valid=[*map(zipped, valid)], max_steps=1)
    toy.assert_same_run(tmp_path / "gzip", out)
    pairs, valid_pairs = zipped(as_tsv(files, tmp_path / "train.tsv")), as_tsv(valid, tmp_path / "valid.tsv")
    toy.train([], tmp_path / "tsv", pairs=pairs, valid_pairs=valid_pairs, max_steps=1)
    toy.assert_same_run(tmp_path / "tsv", out)
    plain, packed = (toy.command("translate", trained, path).stdout for path in (valid[0], zipped(valid[0])))
    assert packed == plain


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.tsv", b"a\tb\n\nc\td\te\n", "line 3 has 2 tabs"),
        ("a.tsv", b"a,b\n", "line 1 has 0 tabs"),
        ("a.tsv", b"a\tb\tc\n", "3 of them with text, but a pair is a source and its translation; keep those two"),
        ("a.tsv", b"1\ta\tb\nc\td\n", "line 2 has 1 tabs, but the first has 2"),
        ("a.tsv", b"", "is empty"),
        ("a.gz", gzip.compress(b"a\tb\n", mtime=0)[:-5], "is truncated"),
        ("a.gz", b"a\tb\n", "is not a gzip file"),
        ("a.xz", lzma.compress(b"a\tb\n"), "is compressed; unpack it"),
    ],
)
def test_a_file_that_is_not_what_it_is_given_as(name, content, problem, tmp_path, out):
    (tmp_path / name).write_bytes(content)
    said = toy.train([], out, pairs=tmp_path / name, status=1)
    assert str(tmp_path / name) in said
    assert problem in said


PAIRS = [("A dog.", "Ein Hund."), ('He said "go".', '"Geh", sagte er.'), ('"Stop"', "Halt")]


@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
def test_a_spreadsheets_quotes_are_not_learnt(quoting, tmp_path):
    with (tmp_path / "a.tsv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, csv.excel_tab, quoting=quoting).writerows([*PAIRS, ("two\nlines", "a\ttab")])
    assert list(ParallelText.checked(tmp_path / "a.tsv").pairs()) == [*PAIRS, ("two lines", "a tab")]


@pytest.mark.parametrize("row", ["{}\t{}", "{}\t{}\tCC-BY 2.0 (France) Attribution: #1", "17\t{}\t42\t{}", "{}\t{}\t"])
def test_quotes_in_plain_text_stay_and_ids_and_attributions_go(row, tmp_path):
    path = toy.write(tmp_path / "a.tsv", [row.format(*pair) for pair in PAIRS])
    assert list(ParallelText.checked(path).pairs()) == PAIRS


def test_the_run_says_how_it_read_a_tsv(tmp_path, out):
    said = toy.train([], out, pairs=toy.write(tmp_path / "a.tsv", ['1\t"red"\t"rot"']), max_steps=1)
    assert "has quoted cells" in said
    assert "the pairs are columns 2 and 3" in said


def test_a_run_that_learnt_the_quotes_resumes(tmp_path, out, monkeypatch):
    path = toy.write(tmp_path / "a.tsv", ['"red"\t"rot"'])
    with monkeypatch.context() as patch:
        patch.setattr("fusedformer.training.text.tsv._is_quoted", lambda path: False)
        toy.train([], out, pairs=path, max_steps=1)
    assert "Resuming from step 1" in toy.train([], out, "--resume", pairs=path, max_steps=2)


def test_one_file_as_both_sides(files, out, tmp_path):
    pairs = as_tsv(files, tmp_path / "train.tsv")
    assert "give a TSV of pairs as --pairs" in toy.train((pairs, pairs), out, status=1)
    assert "or --pairs alone" in toy.train(files, out, pairs=pairs, status=1)
    assert "will learn to copy" in toy.train((files[0], files[0]), out, max_steps=1)


@pytest.mark.parametrize(("encoding", "line"), [("latin-1", 2), ("utf-16", 1), ("utf-16-le", 1)])
def test_other_encodings_are_named_with_the_line(encoding, line, files, out, trained):
    files[1].write_bytes("rot\ngrün\n".encode(encoding))
    message = f"{files[1]} is not UTF-8 text: line {line} "
    assert message in toy.train(files, out, status=1)
    assert not out.exists()
    result = toy.command("translate", trained, files[1], status=1)
    assert message in result.stderr
    assert not result.stdout


def test_carriage_returns_alone_are_not_read_as_one_long_line(trained):
    assert "carriage returns alone" in toy.command("translate", trained, input=b"red\rdog\r", status=1).stderr


def test_unequal_line_counts_name_both_files(files, valid, out):
    message = f"{files[0]} has 50 lines but {valid[1]} has 5"
    assert message in toy.train((files[0], valid[1]), out, status=1)
    assert message in toy.train(files, out, valid=(files[0], valid[1]), status=1)
    assert not out.exists()


@pytest.mark.parametrize(
    ("source", "target", "problem"),
    [([], [], "are empty"), (["a", ""], ["", "b"], "empty or too long"), (["a b c"], ["d"], "no pair to train on")],
)
def test_files_with_nothing_to_learn_from(source, target, problem, files, out):
    good = [path.read_bytes() for path in files]
    toy.write(files[0], source)
    toy.write(files[1], target)
    said = toy.train(files, out, max_length=2, status=1)
    assert problem in said
    assert str(files[0]) in said

    for path, content in zip(files, good, strict=True):
        path.write_bytes(content)
    assert "Finished" in toy.train(files, out, max_steps=1), "a failed start must not use up the folder"


def test_missing_file_and_folder_are_named(files, out, tmp_path):
    assert "missing.en" in toy.train((tmp_path / "missing.en", files[1]), out, status=1)
    assert f"{tmp_path} is a folder" in toy.train((tmp_path, files[1]), out, status=1)
