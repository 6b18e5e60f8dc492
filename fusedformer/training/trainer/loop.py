"""The training loop: update, report, and now and then validate and save."""

import collections
import contextlib
import math
import signal
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from fusedformer.training.devices import Ranks
from fusedformer.training.display import Display
from fusedformer.training.plots import SMOOTHED_STEPS, plot_metrics
from fusedformer.training.scores import Scorer, Scores
from fusedformer.training.text.parallel import ParallelText
from fusedformer.training.text.profile import CorpusProfile
from fusedformer.training.trainer.checkpoint import Record, RunFolder, State
from fusedformer.training.trainer.data import Batches, Corpus
from fusedformer.training.trainer.update import Update
from fusedformer.training.translator import Translator, holds_translator

_GPU_STEPS_PER_REPORT = 20  # reading a loss waits for the GPU


class Validation:
    """Scores greedy translations of held-out pairs."""

    def __init__(self, text: ParallelText, bleu_tokenizer: str | None) -> None:
        self._sources, references = zip(*text.pairs(), strict=True)
        self._scorer = Scorer(references, bleu_tokenizer)

    def __call__(self, translator: Translator) -> Scores:
        return self._scorer(translator.translate(self._sources, beam=1, warn=lambda _: None))


class Loop:
    """Every rank runs it; rank 0 validates and writes."""

    def __init__(
        self,
        state: State,
        corpus: Corpus,
        profile: CorpusProfile,
        validation: Validation | None,
        folder: RunFolder,
        ranks: Ranks,
        display: Display,
    ) -> None:
        self._state = state
        self._corpus = corpus
        self._profile = profile
        self._validation = validation
        self._folder = folder
        self._ranks = ranks
        self._display = display
        self._unreported: list[tuple[Record, Tensor]] = []
        self._recent: collections.deque[Record] = collections.deque(maxlen=SMOOTHED_STEPS)
        self._saved_step = state.step
        self._reported_at = time.monotonic()

    def run(self, batches: Batches, update: Update, deadline: float, interrupted: Callable[[], bool]) -> None:
        """Trains until the recipe's last step, the `time.monotonic()` deadline or an interruption."""
        state = self._state
        recipe = self._state.recipe
        ranks = self._ranks
        if state.step < recipe.max_steps:
            self._on_first_rank(self._review_best)
        started = time.monotonic()
        self._reported_at = started
        upcoming = batches.starting_at(state.position)
        while state.step < recipe.max_steps:
            pairs, state.position = next(upcoming)
            self._step(update, pairs)
            now = time.monotonic()
            progress = 1.0
            if now < deadline:
                progress = max(state.step / recipe.max_steps, (now - started) / (deadline - started))
            stopping, finished = ranks.any(interrupted(), progress == 1)
            due = finished or state.step % recipe.save_every == 0
            if due or stopping or ranks.device.type == "cpu" or state.step % _GPU_STEPS_PER_REPORT == 0:
                self._report()
                self._display.show(progress, self._status())
            if due or stopping:
                self._save(validate=due)
            if finished or stopping:
                return

    def _review_best(self) -> None:
        """`translate` prefers best/, so it is scored again, on this command's validation text, or else set aside."""
        state = self._state
        best = self._folder.best
        state.best_bleu = None
        if not holds_translator(best):
            return
        if self._validation is not None:
            state.best_bleu = self._validation(Translator.from_pretrained(best, self._ranks.device)).bleu
        else:
            aside = best.rename(best.with_name(f"best-until-step-{state.step}"))
            self._display.say(f"No validation files: {best} would go stale, so it is now {aside}")

    def _step(self, update: Update, pairs: np.ndarray) -> None:
        state = self._state
        device = self._ranks.device
        state.step += 1
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        seeds = np.random.SeedSequence(state.recipe.seed, spawn_key=(state.step, self._ranks.rank))
        generator.manual_seed(int(seeds.generate_state(1, np.uint64)[0]))
        rate = state.recipe.rate_at(state.step)
        state.optimizer.param_groups[0]["lr"] = rate
        loss = update(pairs)
        state.update_average()
        tokens = int(self._corpus.target.lengths[pairs].sum())
        record = {"step": state.step, "epoch": state.position.epoch + 1, "learning_rate": rate, "tokens": tokens}
        self._unreported.append((record, loss))

    def _report(self) -> None:
        records, shares = zip(*self._unreported, strict=True)
        self._unreported.clear()
        losses = self._ranks.sum(torch.stack(shares)).tolist()
        now = time.monotonic()
        speed = round(sum(record["tokens"] for record in records) / (now - self._reported_at))
        self._reported_at = now
        for record, loss in zip(records, losses, strict=True):
            if not math.isfinite(loss):
                self._give_up(f"the loss is {loss} at step {record['step']}")
            record |= {"loss": loss, "tokens_per_second": speed}
        self._on_first_rank(lambda: self._folder.append_metrics(records))
        self._recent.extend(records)

    def _status(self) -> str:
        latest = self._recent[-1]
        loss = statistics.fmean(record["loss"] for record in self._recent)
        speed = statistics.median(record["tokens_per_second"] for record in self._recent)
        return f"step {latest['step']:,}  epoch {latest['epoch']}  loss {loss:.3f}  {speed:,.0f} tokens/s"

    def _save(self, validate: bool) -> None:
        if not self._state.is_finite():
            self._give_up(f"the weights are not finite after step {self._state.step}")
        self._on_first_rank(lambda: self._save_files(validate))
        self._saved_step = self._state.step
        self._reported_at = time.monotonic()

    def _save_files(self, validate: bool) -> None:
        """The checkpoint comes last. If it is not reached, a resumed run writes the others again."""
        state = self._state
        folder = self._folder
        summary = self._status()
        last, average = (Translator(model, state.vocabulary, self._profile) for model in (state.model, state.average))
        last.save_pretrained(folder.last)
        average.save_pretrained(folder.average)
        if validate and self._validation is not None:
            bleu, chrf, _ = self._validation(average)
            folder.append_metrics([{"step": state.step, "bleu": bleu, "chrf": chrf}])
            summary += f"  BLEU {bleu:.2f}  chrF {chrf:.2f}"
            if state.best_bleu is None or bleu >= state.best_bleu:
                state.best_bleu = bleu
                summary += " (best)"
                average.save_pretrained(folder.best)
        elif state.best_bleu is not None:
            summary += "  not validated: best/ is older than average/"
        plot_metrics(folder.read_metrics(), folder.plot)
        state.save(folder.checkpoint)
        self._display.say(summary)

    def _on_first_rank(self, work: Callable[[], None]) -> None:
        try:
            self._ranks.on_first(work)
        except OSError as error:
            raise OSError(
                f"cannot save in {self._folder.path}: {error}. {self._what_is_left()} with --resume"
            ) from None

    def _give_up(self, problem: str) -> NoReturn:
        raise ValueError(f"{problem}. {self._what_is_left()} with --resume and a lower --learning-rate")

    def _what_is_left(self) -> str:
        return f"The checkpoint of step {self._saved_step} is whole; go on from it"


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the list of signals received. A second Ctrl-C interrupts at once; schedulers may repeat SIGTERM."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, the run goes on
        numbers.append(signal.SIGHUP)
    may_handle = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in numbers if may_handle}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
