"""From a user's line to inputs like those that the model was trained on."""

import itertools
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from fusedformer.training.text.profile import CorpusProfile
from fusedformer.training.text.sentences import has_letter, normalize, split_sentences
from fusedformer.training.text.vocabulary import EOS_ID, WORD_START, Vocabulary

_NAMED_CHARACTERS = 8
_TYPEWRITTEN = str.maketrans("\u2018\u2019\u201c\u201d\u201e\u2010\u2011\u2013", '\'\'"""---')  # quotes and hyphens


class Line(NamedTuple):
    parts: list[list[int] | str]  # ids to translate, or text to copy
    warnings: list[str]


class Splitter:
    def __init__(self, vocabulary: Vocabulary, profile: CorpusProfile) -> None:
        self._vocabulary = vocabulary
        self._profile = profile
        self._alphabet = frozenset(profile.source_alphabet or vocabulary.alphabet())

    def __call__(self, text: str, by_sentence: bool = True) -> Line:
        text = normalize(text)
        profile = self._profile
        line = Line([], [])
        if unseen := [character for character in dict.fromkeys(text) if character not in self._alphabet]:
            line.warnings.append(f"the model has never seen {_describe(unseen)}")
        for foreign, run in itertools.groupby(split_sentences(text, profile.source_language), self._is_foreign):
            sentences = list(run)
            if foreign:
                line.parts.append("".join(sentences).strip())
                continue
            size = profile.sentences_per_line if by_sentence else len(sentences)
            for start in range(0, len(sentences), size):
                self._add(sentences[start : start + size], line)
        if copied := sum(isinstance(part, str) for part in line.parts):
            whole = "it was" if copied == len(line.parts) else "part of it was"
            reason = line.warnings.pop(0) if unseen else "it has no letters"
            line.warnings.insert(0, f"{reason}, so {whole} copied, not translated")
        return line

    def _is_foreign(self, sentence: str) -> bool:
        """Whether the model would have nothing to go on, and so would make a sentence up."""
        if self._alphabet.issuperset(sentence):
            return not (self._profile.has_letterless_lines or has_letter(sentence))
        seen = [letter in self._alphabet for letter in filter(str.isalpha, sentence)]
        return 2 * sum(seen) <= len(seen)

    def _add(self, sentences: list[str], line: Line) -> None:
        ids = self._encode("".join(sentences))
        longest = self._profile.longest_source
        if len(ids) <= longest:
            line.parts.append([*ids, EOS_ID])
        elif len(sentences) > 1:
            for sentence in sentences:
                self._add([sentence], line)
        else:
            parts = [[*part, EOS_ID] for part in self._cut_between_words(ids)]
            line.parts.extend(parts)
            line.warnings.append(
                f"a sentence is longer than any that the model was trained on ({longest} tokens), "
                f"so it was translated in {len(parts)} parts"
            )

    def _encode(self, text: str) -> list[int]:
        """An unseen character has an untrained embedding or none, so the nearest seen ones stand in: e for é."""
        if not self._alphabet.issuperset(text):
            text = normalize("".join(map(self._stand_in, text)))
        return self._vocabulary.encode(text.strip())

    def _stand_in(self, character: str) -> str:
        if character in self._alphabet:
            return character
        simpler = unicodedata.normalize("NFKD", character.translate(_TYPEWRITTEN))
        plain = "".join(filter(self._alphabet.__contains__, simpler))
        is_inside_a_word = unicodedata.category(character).startswith(("L", "M", "Cf"))
        return plain or ("" if is_inside_a_word else " ")

    def _cut_between_words(self, ids: list[int]) -> Iterator[list[int]]:
        pieces = self._vocabulary.pieces(ids)
        start = 0
        while start < len(ids):
            end = start + self._profile.longest_source
            if end < len(ids):
                end = next((cut for cut in range(end, start, -1) if pieces[cut].startswith(WORD_START)), end)
            yield ids[start:end]
            start = end


def _describe(characters: list[str]) -> str:
    named = [f"{character!r} (U+{ord(character):04X})" for character in characters[:_NAMED_CHARACTERS]]
    others = len(characters) - len(named)
    return ", ".join(named) + (f" and {others} more" if others else "")
