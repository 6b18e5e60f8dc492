"""Setting up a run, new or resumed."""

import contextlib
import math
import time
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fusedformer.training.devices import Ranks, choose_device, is_fast_at_bf16, joined_ranks
from fusedformer.training.report import Display
from fusedformer.training.text.files import ParallelText
from fusedformer.training.text.vocabulary import Vocabulary
from fusedformer.training.trainer.checkpoint import RunFolder, State
from fusedformer.training.trainer.data import Batches, Corpus
from fusedformer.training.trainer.loop import Loop, deferred_signals
from fusedformer.training.trainer.recipe import Recipe
from fusedformer.training.trainer.update import Update


def run_training(
    text: ParallelText,
    validation: ParallelText | None,
    out: Path,
    choices: dict[str, Any],
    *,
    resume: bool,
    max_minutes: float | None,
    accumulate: int,
    device: str | None,
    precision: str,
) -> int | None:
    """`choices` are fields of `Recipe`. Returns the signal that stopped the run, if one did."""
    if max_minutes is not None and not max_minutes > 0:
        raise ValueError(f"--max-minutes must be positive, not {max_minutes}")
    deadline = time.monotonic() + 60 * (max_minutes or math.inf)
    folder = RunFolder(out)
    with joined_ranks(choose_device(device)) as ranks, contextlib.ExitStack() as stack:
        display = Display(quiet=ranks.own > 0)
        if ranks.on_first(lambda: stack.enter_context(folder.claimed(resume))):
            state, corpus = _resume(text, folder, choices, ranks)
            display.say(f"Resuming from step {state.step:,}")
        else:
            display.say(f"Starting a new run in {out}")
            state, corpus = _start(text, folder, choices, ranks)
        bf16 = is_fast_at_bf16(ranks.device) if precision == "auto" else precision == "bf16"
        display.say(_describe(state, corpus, ranks, bf16))

        recipe = state.recipe
        batches = Batches(corpus, recipe.batch_tokens, recipe.seed, recipe.group_by_length)
        model: nn.Module = state.model
        if ranks.size > 1:
            model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        update = Update(
            model, state.optimizer, corpus, batches.capacities(), ranks,
            passes=accumulate, bf16=bf16, label_smoothing=recipe.label_smoothing,
        )  # fmt: skip
        with deferred_signals() as signals, display:
            Loop(state, corpus, validation, folder, ranks, display).run(
                batches, update, deadline, lambda: bool(signals)
            )

        if state.step < recipe.max_steps:
            display.say(f"Stopped and saved at step {state.step:,}; --resume goes on from there")
        else:
            display.say(f"Finished at step {state.step:,}; to train on, use --resume with a higher --max-steps")
        return signals[0] if signals else None


def _start(text: ParallelText, folder: RunFolder, choices: dict[str, Any], ranks: Ranks) -> tuple[State, Corpus]:
    # The CPU's attention pads within a batch. The kernels do not, and mixed lengths make a better sample.
    recipe = Recipe.new({"group_by_length": ranks.device.type == "cpu"} | choices)
    vocabulary = Vocabulary(ranks.on_first(lambda: Vocabulary.learn(text, recipe.vocab_size).serialized))
    corpus = Corpus(text, vocabulary, recipe.max_length)
    state = State(recipe, vocabulary, ranks.device)
    state.corpus_fingerprint = corpus.fingerprint()
    ranks.on_first(lambda: state.save(folder.checkpoint))
    return state, corpus


def _resume(text: ParallelText, folder: RunFolder, choices: dict[str, Any], ranks: Ranks) -> tuple[State, Corpus]:
    state = State.load(folder.checkpoint, choices, ranks.device)
    corpus = Corpus(text, state.vocabulary, state.recipe.max_length)
    if corpus.fingerprint() != state.corpus_fingerprint:
        raise ValueError(f"{folder.path} holds another run: it was not trained on {text.source} and {text.target}")
    ranks.on_first(lambda: folder.forget_metrics_after(state.step))
    return state, corpus


def _describe(state: State, corpus: Corpus, ranks: Ranks, bf16: bool) -> str:
    weights = sum(weight.numel() for weight in state.model.parameters())
    place = ranks.device if ranks.size == 1 else f"{ranks.size} {ranks.device.type} ranks"
    return (
        f"{len(corpus):,} pairs; {corpus.describe_skipped()}\n"
        f"Preset {state.recipe.preset}: {weights:,} weights, a vocabulary of {len(state.vocabulary):,}, "
        f"{'bf16' if bf16 else 'fp32'} on {place}"
    )
