"""What a run or a translation reports: progress on standard error, and scores."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from fusedformer.training.text.sentences import script_of

# sacreBLEU's own choice for Japanese needs MeCab and a dictionary.
_BLEU_TOKENIZERS = {"spaced": "13a", "chinese": "zh", "japanese": "char", "unspaced": "char"}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True


class Display(Progress):
    """Lines that stay and, on a terminal, a bar below them. Work goes on, and is saved, if nobody is left to watch."""

    def __init__(self, quiet: bool = False, bar: bool = True) -> None:
        console = _Console(stderr=True, quiet=quiet)
        super().__init__(
            BarColumn(None),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}"),
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (bar and console.is_terminal),
        )
        self._bar = self.add_task("", total=1)

    def say(self, line: str) -> None:
        with contextlib.suppress(OSError):
            self.console.out(line, highlight=False)

    def show(self, fraction_done: float, status: str) -> None:
        self.update(self._bar, completed=fraction_done, description=status)

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self.live.stop()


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
        bleu, chrf = results = [metric.corpus_score(translations, [self._references]) for metric in self._metrics]
        lines = (
            result.format(signature=str(metric.get_signature()))
            for metric, result in zip(self._metrics, results, strict=True)
        )
        return Scores(bleu.score, chrf.score, "\n".join(lines))
