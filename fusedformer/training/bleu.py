"""Cased sacreBLEU of detokenised text."""

from collections.abc import Sequence
from typing import NamedTuple

from sacrebleu.metrics import BLEU


class Bleu(NamedTuple):
    score: float
    report: str  # with the signature, which says how it was computed


def bleu(translations: Sequence[str], references: Sequence[str]) -> Bleu:
    metric = BLEU()
    result = metric.corpus_score(translations, [references])
    return Bleu(result.score, result.format(signature=str(metric.get_signature())))
