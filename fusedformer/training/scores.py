"""BLEU and chrF."""

from collections.abc import Sequence
from typing import NamedTuple

from fusedformer.training.text.sentences import script_of

# sacreBLEU's own choice for Japanese needs MeCab and a dictionary.
_BLEU_TOKENIZERS = {"spaced": "13a", "chinese": "zh", "japanese": "char", "unspaced": "char"}


class Scores(NamedTuple):
    bleu: float
    chrf: float
    report: str  # a line for each, with the signature that says how it was computed


class Scorer:
    """Cased sacreBLEU and chrF of detokenised text. By default BLEU's tokenizer suits the references' script."""

    def __init__(self, references: Sequence[str], tokenizer: str | None = None) -> None:
        from sacrebleu.metrics import BLEU, CHRF

        self._references = references
        tokenizer = tokenizer or _BLEU_TOKENIZERS[script_of("".join(references[:: len(references) // 1000 + 1]))]
        if tokenizer not in BLEU.TOKENIZERS:
            raise ValueError(f"--bleu-tokenizer must be one of {', '.join(BLEU.TOKENIZERS)}, not {tokenizer!r}")
        try:
            bleu = BLEU(tokenize=tokenizer)
        except RuntimeError as error:  # it says what to install
            raise ValueError(f"--bleu-tokenizer {tokenizer}: {' '.join(str(error).split())}") from None
        if all(len(bleu.tokenizer(line).split()) < 4 for line in references):
            bleu = BLEU(tokenize=tokenizer, effective_order=True)  # or a word list, having no 4-grams, would score 0
        self._metrics = bleu, CHRF()

    def __call__(self, translations: Sequence[str]) -> Scores:
        results = [metric.corpus_score(translations, [self._references]) for metric in self._metrics]
        bleu, chrf = results
        lines = (
            result.format(signature=str(metric.get_signature()))
            for metric, result in zip(self._metrics, results, strict=True)
        )
        return Scores(bleu.score, chrf.score, "\n".join(lines))
