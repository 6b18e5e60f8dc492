"""What a run or a translation reports: progress on standard error, and scores."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from sacrebleu.metrics import BLEU


class Display(Progress):
    """Lines that stay and, on a terminal, a bar below them."""

    def __init__(self, quiet: bool) -> None:
        console = Console(stderr=True, quiet=quiet)
        columns = BarColumn(None), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        super().__init__(
            *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
        )
        self._bar = self.add_task("", total=1)

    def say(self, line: str) -> None:
        self.console.out(line, highlight=False)

    def show(self, fraction_done: float, status: str) -> None:
        self.update(self._bar, completed=fraction_done, description=status)


class Bleu(NamedTuple):
    score: float
    report: str  # with the signature, which says how it was computed


def bleu(translations: Sequence[str], references: Sequence[str]) -> Bleu:
    metric = BLEU()
    result = metric.corpus_score(translations, [references])
    return Bleu(result.score, result.format(signature=str(metric.get_signature())))
