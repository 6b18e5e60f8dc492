"""A line's spelling, its sentences and its script."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import regex

# Soft hyphen, zero-width space, word joiner, byte-order mark. The joiners U+200C and U+200D are spelling, and stay.
INVISIBLE = "\xad\u200b\u2060\ufeff"

_INVISIBLE = re.compile(f"[{INVISIBLE}]")
_IRREGULAR_SPACE = re.compile(r"\s(?:\s+|(?<! ))")  # not single spaces: each match costs memory
_ELLIPSIS = regex.compile(r"\u2026(?= \p{Lu})")
_ENCLOSING = r"[\p{Quotation_Mark}\p{Ps}\p{Pe}]"
_QUOTATION = regex.compile(rf"^{_ENCLOSING}|\p{{Sentence_Terminal}}{_ENCLOSING}+ ?$")
_HAN_OR_KANA = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")

# The marks that do nothing but end a sentence (Unicode's UAX #29), fitted to how three scripts are written.
_CERTAIN_END = regex.compile(
    r"""
    \u17d4\u179b\u17d4 (*SKIP)(*FAIL)                            # Khmer's "etc."
    | (?<mark>
        [\p{Sentence_Break=STerm}--[!?\N{MYANMAR SIGN LITTLE SECTION}]]   # which is Burmese's comma
        | [\N{TIBETAN MARK SHAD}-\N{TIBETAN MARK RGYA GRAM SHAD}]
        | \N{ETHIOPIC WORDSPACE}{2} | (?<=\p{Ethiopic}\ ?)::      # Amharic's full stop, as it is typed
        | (?<=[\p{Han}\p{Hiragana}\p{Katakana}])\N{FULLWIDTH FULL STOP}
    )
    (?: \ ?(?&mark) | [.!?] ){0,8}+
    (?: [\p{Pe}\p{Pf}"']++ (?!\u3068|\u3063\u3066) | (?![\p{Pe}\p{Pf}]) )  # Japanese goes on with these
    \ ?+ (?!\p{Sentence_Break=SContinue})
    """,
    regex.VERBOSE | regex.VERSION1,
)
# These may also end an abbreviation or a name, or stand in for Greek's and Armenian's marks.
_DOUBTFUL_MARK = r"[\p{Sentence_Break=ATerm}!?\u2026]|(?<=[\p{Greek}\p{Armenian}])[;:]"
_DOUBTFUL_END = regex.compile(rf"(?:{_DOUBTFUL_MARK})(?:{_ENCLOSING}| )*+")
_CHARACTERS_AT_ONCE = 2000  # sentencex takes quadratic time


def normalize(line: str, keep_invisible: bool = False) -> str:
    """Returns the line with composed accents, no invisible characters, and one space for each run of white space."""
    visible = line if keep_invisible else _INVISIBLE.sub("", line)
    return _IRREGULAR_SPACE.sub(" ", unicodedata.normalize("NFC", visible)).strip()


def has_letter(text: str) -> bool:
    return any(map(str.isalpha, text))


def split_sentences(line: str, language: str) -> list[str]:
    """Returns slices that add up to the line. `language` picks the abbreviations; an unknown code gets English's."""
    ends = []
    position = 0
    for piece in _pieces(line, language):
        position += len(piece)
        if has_letter(piece):  # a list's "2." is no sentence, and opens the next
            ends.append(position)
    return _cut(line, ends[:-1]) if line else []  # nor is a closing ":-)"


def _pieces(line: str, language: str) -> Iterator[str]:
    for passage in _cut(line, (end.end() for end in _CERTAIN_END.finditer(line))):
        for segment in _cut(passage, _doubtful_ends(passage, language)):
            yield from _cut(segment, _ends_in_quotation(segment, language))


def _cut(text: str, positions: Iterable[int]) -> list[str]:
    return [text[start:end] for start, end in itertools.pairwise([0, *positions, len(text)])]


def _doubtful_ends(text: str, language: str) -> Iterator[int]:
    """Yields the positions after a full stop or its like at which sentencex, which knows abbreviations, would cut."""
    candidates = {
        position for end in _DOUBTFUL_END.finditer(text) for position in range(end.start() + 1, end.end() + 1)
    }
    if not candidates or not has_letter(text[min(candidates) :]):
        return
    import sentencex

    text = _ELLIPSIS.sub(".", text)  # it takes "..." for an end, but not the character that word processors make of it
    start = 0
    while start < len(text):
        stop = start + _CHARACTERS_AT_ONCE
        segments = sentencex.segment(language, text[start:stop])
        ends = [start + length for length in itertools.accumulate(map(len, segments[:-1]))]
        yield from (end for end in ends if end in candidates)
        start = ends[-1] if ends and stop < len(text) else stop


def _ends_in_quotation(text: str, language: str) -> Iterator[int]:
    """sentencex keeps a quotation whole, however many sentences it has. So it is shown one without the marks."""
    if not _QUOTATION.search(text):
        return
    bare = regex.sub(_ENCLOSING, " ", text)
    for end in _doubtful_ends(bare, language):
        if text[end - 2 : end] == bare[end - 2 : end] and not text[end].islower():
            yield end


def script_of(text: str) -> Literal["chinese", "japanese", "unspaced", "spaced"]:
    """Returns how most of a text is written. "unspaced" is Thai and its like, with no spaces between words."""

    def count(*scripts: str) -> int:
        return len(regex.findall("|".join(rf"\p{{{script}}}" for script in scripts), text))

    han = count("Han")
    kana = count("Hiragana", "Katakana")
    unspaced = count("Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
    if han + kana + unspaced <= 2 * text.count(" "):  # also Chinese that has been split into words
        return "spaced"
    if unspaced > han + kana:
        return "unspaced"
    return "japanese" if 10 * kana > han else "chinese"


def join_sentences(sentences: Sequence[str]) -> str:
    """Returns them as one line. A space stands between two, unless both are Chinese or Japanese."""
    sentences = [sentence for sentence in sentences if sentence]
    pieces = sentences[:1]
    for left, right in itertools.pairwise(sentences):
        both_have_han_or_kana = _HAN_OR_KANA.search(left) and _HAN_OR_KANA.search(right)
        if not (both_have_han_or_kana and script_of(left + right) in ("chinese", "japanese")):
            pieces.append(" ")
        pieces.append(right)
    return normalize("".join(pieces))
