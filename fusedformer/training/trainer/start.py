"""`train_translator`: from the user's files and settings to a running loop, new or resumed."""

import contextlib
import dataclasses
import math
import os
import signal
import time
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fusedformer.ops.support.checks import check_choice, check_integer
from fusedformer.training.devices import Ranks, choose_device, is_fast_at_bf16, joined_ranks
from fusedformer.training.display import Display
from fusedformer.training.memory import explaining_memory
from fusedformer.training.text.files import read_lines
from fusedformer.training.text.parallel import ParallelText
from fusedformer.training.text.tsv import Tsv
from fusedformer.training.text.vocabulary import Vocabulary
from fusedformer.training.trainer.checkpoint import RunFolder, State
from fusedformer.training.trainer.data import Batches, Corpus
from fusedformer.training.trainer.loop import Loop, Validation, deferred_signals
from fusedformer.training.trainer.recipe import SETTINGS, Recipe
from fusedformer.training.trainer.update import Update

File = str | os.PathLike[str]

_MEMORY_ADVICE = (
    "Split each batch with --accumulate N, which leaves the updates as they are, "
    "or start with a lower --batch-tokens or a smaller model"
)


def train_translator(
    out: File,
    *,
    source: File | None = None,
    target: File | None = None,
    pairs: File | None = None,
    valid_source: File | None = None,
    valid_target: File | None = None,
    valid_pairs: File | None = None,
    resume: bool = False,
    max_minutes: float | None = None,
    accumulate: int = 1,
    device: str | torch.device | None = None,
    precision: Literal["auto", "bf16", "fp32"] = "auto",
    **settings: Any,
) -> None:
    """`fusedformer train`, with its options as keywords. `Translator.from_pretrained(out)` then loads the result.

    `settings` are `preset`, and what overrides it: `max_steps`, `d_model`, `learning_rate` and so on.
    After Ctrl-C, SIGTERM or SIGHUP it saves, then raises KeyboardInterrupt or SystemExit.
    """
    if unknown := settings.keys() - SETTINGS:
        raise TypeError(f"train_translator: there is no setting {min(unknown)}, only {', '.join(SETTINGS)}")
    check_integer("train_translator", "accumulate", accumulate, 1)
    check_choice("train_translator", "precision", precision, ("auto", "bf16", "fp32"))
    if max_minutes is not None and not max_minutes > 0:
        raise ValueError(f"--max-minutes must be positive, not {max_minutes}")
    deadline = time.monotonic() + 60 * (max_minutes or math.inf)
    choices = {name: value for name, value in settings.items() if value is not None}
    if valid_source or valid_target or valid_pairs:
        held_out = _given_text("--valid-", valid_source, valid_target, valid_pairs)
        choices["validation"] = [str(path.absolute()) for path in held_out.paths]
    text = _given_text("--", source, target, pairs)
    folder = RunFolder(Path(out))

    with (
        joined_ranks(choose_device(device)) as ranks,
        explaining_memory(_MEMORY_ADVICE),
        contextlib.ExitStack() as stack,
    ):
        display = Display(quiet=ranks.rank > 0)
        if len(text.paths) == 2 and text.paths[0].samefile(text.paths[1]):
            display.say(f"Both sides are the same file, {text.paths[0]}, so the model will learn to copy")
        for note in text.tsv.notes() if text.tsv else ():
            display.say(note)
        trained = ranks.on_first(lambda: stack.enter_context(folder.claimed(resume)))
        recipe = ranks.on_first(lambda: _choose_recipe(folder, choices, resume, trained, ranks.device))
        validation = _load_validation(recipe)
        text = dataclasses.replace(text, raw=recipe.raw_text)
        state, corpus = (_resume if trained else _start)(text, folder, recipe, ranks, display)
        ranks.on_first(lambda: folder.forget_metrics_after(state.step))
        bf16 = is_fast_at_bf16(ranks.device) if precision == "auto" else precision == "bf16"
        display.say(_describe(state, corpus, ranks, bf16))

        batches = Batches(corpus, recipe.batch_tokens, recipe.seed, recipe.group_by_length)
        model: nn.Module = state.model
        if ranks.size > 1:
            model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        update = Update(
            model,
            state.optimizer,
            corpus,
            batches.capacities(),
            ranks,
            passes=accumulate,
            bf16=bf16,
            label_smoothing=recipe.label_smoothing,
        )
        profile = corpus.profile(state.vocabulary, recipe.source_language or text.source_language())
        loop = Loop(state, corpus, profile, validation, folder, ranks, display)
        with deferred_signals() as signals, display:
            loop.run(batches, update, deadline, lambda: bool(signals))

    if state.step < recipe.max_steps:
        display.say(f"Stopped and saved at step {state.step:,}; --resume goes on from there")
    else:
        display.say(f"Finished at step {state.step:,}; to train on, use --resume with a higher --max-steps")
    if signals:
        raise KeyboardInterrupt if signals[0] == signal.SIGINT else SystemExit(128 + signals[0])


def _given_text(prefix: str, source: File | None, target: File | None, pairs: File | None) -> ParallelText:
    if pairs and not (source or target):
        return ParallelText.checked(Path(pairs))
    if pairs or not (source and target):
        raise ValueError(f"give both {prefix}source and {prefix}target, or {prefix}pairs alone")
    text = ParallelText.checked(Path(source), Path(target))
    if os.path.samefile(source, target) and "\t" in next(read_lines(Path(source))):
        raise ValueError(f"{source} is given as both sides; give a TSV of pairs as {prefix}pairs")
    return text


def _choose_recipe(
    folder: RunFolder, choices: dict[str, Any], resume: bool, trained: bool, device: torch.device
) -> Recipe:
    if trained:
        return folder.read_recipe().resumed(choices)
    # The CPU's attention pads within a batch. The kernels do not, and mixed lengths make a better sample.
    choices = choices | {"group_by_length": device.type == "cpu"}
    return folder.read_recipe().restarted(choices) if resume and folder.checkpoint.exists() else Recipe.new(choices)


def _load_validation(recipe: Recipe) -> Validation | None:
    if not recipe.validation:
        return None
    try:
        return Validation(ParallelText.checked(*map(Path, recipe.validation)), recipe.bleu_tokenizer)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"the run validates on {error.filename}, which is gone; give the validation files again"
        ) from None


def _start(
    text: ParallelText, folder: RunFolder, recipe: Recipe, ranks: Ranks, display: Display
) -> tuple[State, Corpus]:
    display.say(f"Starting a new run in {folder.path}")
    vocabulary = Vocabulary(ranks.on_first(lambda: Vocabulary.learn(text, recipe.vocab_size).serialized))
    corpus = Corpus(text, vocabulary, recipe.max_length)
    state = State(recipe, vocabulary, ranks.device)
    state.corpus_fingerprint = corpus.fingerprint()
    ranks.on_first(lambda: state.save(folder.checkpoint))
    return state, corpus


def _resume(
    text: ParallelText, folder: RunFolder, recipe: Recipe, ranks: Ranks, display: Display
) -> tuple[State, Corpus]:
    state = State.load(folder.checkpoint, recipe, ranks.device)
    corpus = Corpus(text, state.vocabulary, recipe.max_length)
    if corpus.fingerprint() != state.corpus_fingerprint and text.tsv and text.tsv.quoted:
        # A run that began in 0.2.0 or earlier was trained on the quotes too.
        with_quotes = dataclasses.replace(text, tsv=Tsv(text.tsv.path))
        corpus = Corpus(with_quotes, state.vocabulary, recipe.max_length)
    if corpus.fingerprint() != state.corpus_fingerprint:
        raise ValueError(f"{folder.path} holds another run: it was not trained on {text}")
    display.say(f"Resuming from step {state.step:,}")
    return state, corpus


def _describe(state: State, corpus: Corpus, ranks: Ranks, bf16: bool) -> str:
    weights = sum(weight.numel() for weight in state.model.parameters())
    place = ranks.device if ranks.size == 1 else f"{ranks.size} {ranks.device.type} ranks"
    return (
        f"{len(corpus):,} pairs; {corpus.describe_skipped()}\n"
        f"Preset {state.recipe.preset}: {weights:,} weights, a vocabulary of {len(state.vocabulary):,}, "
        f"{'bf16' if bf16 else 'fp32'} on {place}"
    )
