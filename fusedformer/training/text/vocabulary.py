"""One SentencePiece BPE vocabulary for both languages."""

import io
import itertools
import math

import sentencepiece

from fusedformer.training.text.files import ParallelText

PAD_ID, BOS_ID, EOS_ID, UNKNOWN_ID = SPECIAL_IDS = range(4)
WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"

_SAMPLED_PAIRS = 500_000
_LONGEST_SAMPLED_LINE = 4096  # characters


class Vocabulary:
    def __init__(self, serialized: bytes) -> None:
        self.serialized = serialized
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=serialized)

    @classmethod
    def learn(cls, text: ParallelText, size: int) -> "Vocabulary":
        """Of `size` pieces: fewer if the text has no more to give, more if its characters alone need them."""
        pairs = itertools.islice(text.pairs(), 0, None, math.ceil(text.line_count / _SAMPLED_PAIRS))
        lines = [
            line for pair in pairs if all(0 < len(line) <= _LONGEST_SAMPLED_LINE for line in pair) for line in pair
        ]
        if not lines:
            raise ValueError(f"every pair of {text.source} and {text.target} has a side that is empty or too long")
        alphabet = {WORD_START}.union(*lines) - {" "}
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.Train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=max(size, len(alphabet) + len(SPECIAL_IDS)),
            hard_vocab_limit=False,
            character_coverage=1.0,
            required_chars="".join(sorted(alphabet)),  # or those of a literal "<s>" would be left out
            normalization_rule_name="identity",  # the default, NFKC, would rewrite "m²" and CJK punctuation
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

    def encode(self, lines: str | list[str]) -> list:
        """The ids of a normalised line, or of each in a list, with no start or end token."""
        return self._processor.Encode(lines)

    def decode(self, ids: list[int]) -> str:
        return self._processor.Decode(ids)

    def pieces(self, ids: list[int]) -> list[str]:
        return self._processor.IdToPiece(ids)
