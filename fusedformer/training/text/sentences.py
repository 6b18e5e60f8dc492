"""A line's spelling, its sentences and its script."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Literal

import regex
import sentencex

# Soft hyphen, zero-width space, word joiner, byte-order mark. The joiners U+200C and U+200D are spelling, and stay.
INVISIBLE = "\xad\u200b\u2060\ufeff"

_INVISIBLE = re.compile(f"[{INVISIBLE}]")
_IRREGULAR_SPACE = re.compile(r"\s(?:\s+|(?<! ))")  # not single spaces: each match costs memory
_ELLIPSIS = regex.compile(r"\u2026(?= \p{Lu})")
_ENCLOSING = r"[\p{Quotation_Mark}\p{Ps}\p{Pe}]"
_QUOTATION = regex.compile(rf"^{_ENCLOSING}|\p{{Sentence_Terminal}}{_ENCLOSING}+ ?$")


def normalize(line: str, keep_invisible: bool = False) -> str:
    """Composed accents, no invisible characters, and one space for each run of white space."""
    visible = line if keep_invisible else _INVISIBLE.sub("", line)
    return _IRREGULAR_SPACE.sub(" ", unicodedata.normalize("NFC", visible)).strip()


def has_letter(text: str) -> bool:
    return any(map(str.isalpha, text))


def split_sentences(line: str, language: str) -> list[str]:
    """Slices that add up to the line. `language` picks the abbreviations; an unknown code gets the English ones."""
    sentences = [""]
    for segment in _segments(line, language):
        for piece in _open_quotation(segment, language) if _QUOTATION.search(segment) else [segment]:
            sentences[-1] += piece
            if has_letter(piece):  # a list's "2." is no sentence, and opens the next
                sentences.append("")
    sentences[-2:] = ["".join(sentences[-2:])]  # nor is a closing ":-)"
    return sentences if line else []


def _segments(text: str, language: str) -> list[str]:
    # It takes "..." for an end, but not the one character that word processors make of it.
    lengths = map(len, sentencex.segment(language, _ELLIPSIS.sub(".", text)))
    return [text[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def _open_quotation(text: str, language: str) -> Iterator[str]:
    """sentencex keeps a quotation whole, however many sentences it has. So it is shown one without the marks."""
    bare, start = regex.sub(_ENCLOSING, " ", text), 0
    for cut in itertools.accumulate(map(len, _segments(bare, language)[:-1])):
        if text[cut - 2 : cut] == bare[cut - 2 : cut] and not text[cut].islower():
            yield text[start:cut]
            start = cut
    yield text[start:]


def script_of(text: str) -> Literal["chinese", "japanese", "unspaced", "spaced"]:
    """How most of a text is written. "unspaced" is Thai and its like, with no spaces between words."""

    def count(*scripts: str) -> int:
        return len(regex.findall("|".join(rf"\p{{{script}}}" for script in scripts), text))

    han, kana = count("Han"), count("Hiragana", "Katakana")
    unspaced = count("Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
    if han + kana + unspaced <= 2 * text.count(" "):  # also Chinese that has been split into words
        return "spaced"
    return "unspaced" if unspaced > han + kana else "japanese" if 10 * kana > han else "chinese"


def join_sentences(sentences: Sequence[str]) -> str:
    """Chinese and Japanese put no space between sentences."""
    closed_up = len(sentences) > 1 and script_of("".join(sentences)) in ("chinese", "japanese")
    return normalize(("" if closed_up else " ").join(sentences))
