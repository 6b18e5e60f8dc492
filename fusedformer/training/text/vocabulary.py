"""One SentencePiece BPE vocabulary for both languages."""

import hashlib
import io
import math

import sentencepiece

from fusedformer.training.text.parallel import ParallelText

SPECIAL_IDS = range(4)
PAD_ID, BOS_ID, EOS_ID, UNKNOWN_ID = SPECIAL_IDS
WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"
LONGEST_PIECE = 16  # characters

_RESERVED = "\N{LOWER FIVE EIGHTHS BLOCK}"  # SentencePiece's trainer skips every line that has it
_SAMPLED_PAIRS = 500_000
_LONGEST_SAMPLED_LINE = 4096  # characters


class Vocabulary:
    def __init__(self, serialized: bytes) -> None:
        self.serialized = serialized
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=serialized)

    @classmethod
    def learn(cls, text: ParallelText, size: int) -> "Vocabulary":
        """Returns `size` pieces: fewer if the text has no more to give, more if its characters alone need them."""
        lines, alphabet = _sample(text)
        alphabet = (alphabet | {WORD_START}) - {" "}
        # The trainer aborts on a required character that it never reads.
        lines += sorted(alphabet.difference(*lines, WORD_START))
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.Train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=max(size, len(alphabet) + len(SPECIAL_IDS)),
            hard_vocab_limit=False,
            character_coverage=1.0,
            required_chars="".join(sorted(alphabet - {_RESERVED})),  # or those of a literal "<s>" would be left out
            user_defined_symbols=sorted(alphabet & {_RESERVED}),
            normalization_rule_name="identity",  # the default, NFKC, would rewrite "m²" and CJK punctuation
            max_sentencepiece_length=LONGEST_PIECE,
            max_sentence_length=4 * _LONGEST_SAMPLED_LINE,
            pad_id=PAD_ID,
            bos_id=BOS_ID,
            eos_id=EOS_ID,
            unk_id=UNKNOWN_ID,
            minloglevel=2,
        )
        return cls(model.getvalue())

    def __len__(self) -> int:
        return self._processor.GetPieceSize()

    def fingerprint(self) -> str:
        return hashlib.sha256(self.serialized).hexdigest()

    def alphabet(self, ids: list[int] | None = None) -> str:
        """Returns the characters of these pieces, or of all."""
        ordinary = [index for index in (range(len(self)) if ids is None else ids) if index not in SPECIAL_IDS]
        return "".join(sorted({" ", WORD_START}.union(*self.pieces(ordinary))))

    def encode(self, lines: str | list[str]) -> list:
        """Returns the ids of a normalised line, or of each in a list, with no start or end token."""
        return self._processor.Encode(lines)

    def decode(self, ids: list[int]) -> str:
        return self._processor.Decode(ids)

    def pieces(self, ids: list[int]) -> list[str]:
        return self._processor.IdToPiece(ids)


def _sample(text: ParallelText) -> tuple[list[str], set[str]]:
    """Returns the lines of evenly spaced pairs, and the characters of every pair."""
    lines: list[str] = []
    alphabet: set[str] = set()
    spacing = math.ceil(text.line_count / _SAMPLED_PAIRS)
    wanted = False
    for index, pair in enumerate(text.pairs()):
        alphabet.update(*pair)
        wanted |= index % spacing == 0  # until a usable pair comes: every other line may be blank
        if wanted and all(0 < len(line) <= _LONGEST_SAMPLED_LINE for line in pair):
            lines += (line.replace(_RESERVED, " ") for line in pair)
            wanted = False
    if not lines:
        raise ValueError(f"every pair of {text} has a side that is empty or too long")
    return lines, alphabet
