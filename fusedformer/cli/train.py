"""`fusedformer train`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option


def _setting(help: str) -> Any:
    return Option(help=help, rich_help_panel="Settings (by default the preset's, or the resumed run's)")


def _hardware(help: str, **options: Any) -> Any:
    return Option(help=help, rich_help_panel="Hardware", **options)


def train(
    source: Annotated[Path, Option(help="UTF-8 text, one sentence a line.")],
    target: Annotated[Path, Option(help="Its translation, line for line.")],
    out: Annotated[Path, Option(help="The folder for the models, the checkpoint and the metrics.")],
    valid_source: Annotated[Path | None, Option(help="Held-out text, scored at each save.")] = None,
    valid_target: Annotated[Path | None, Option(help="Its translation.")] = None,
    preset: Annotated[
        Literal["tiny", "base", "big"] | None, Option(help="The model's size and settings.", show_default="tiny")
    ] = None,
    max_minutes: Annotated[float | None, Option(help="Save and stop after this long.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint in --out, if there is one.")] = False,
    max_steps: Annotated[int | None, _setting("Stop at this step.")] = None,
    save_every: Annotated[int | None, _setting("Steps between saves.")] = None,
    batch_tokens: Annotated[int | None, _setting("Tokens a side in one update, over all ranks and passes.")] = None,
    learning_rate: Annotated[float | None, _setting("The peak, at the end of the warm-up.")] = None,
    warmup_steps: Annotated[int | None, _setting("Steps to reach the peak.")] = None,
    dropout: Annotated[float | None, _setting("On embeddings and each sublayer's output.")] = None,
    label_smoothing: Annotated[float | None, _setting("Probability spread over all tokens.")] = None,
    vocab_size: Annotated[int | None, _setting("Pieces in the joint vocabulary.")] = None,
    max_length: Annotated[int | None, _setting("Skip pairs with more tokens on a side.")] = None,
    seed: Annotated[int | None, _setting("Of the weights, the data order and dropout.")] = None,
    accumulate: Annotated[int, _hardware("Split each batch into this many passes, to save memory.", min=1)] = 1,
    device: Annotated[str | None, _hardware("cpu, cuda or cuda:N.", show_default="a GPU, if there is one")] = None,
    precision: Annotated[Literal["auto", "bf16", "fp32"], _hardware("auto is bf16 where that is fast.")] = "auto",
) -> None:
    """Train a translator on two text files. Under torchrun, all ranks share each batch."""
    from fusedformer.training.text.files import ParallelText
    from fusedformer.training.trainer.start import run_training

    if (valid_source is None) != (valid_target is None):
        raise ValueError("give both --valid-source and --valid-target, or neither")
    validation = ParallelText.checked(valid_source, valid_target) if valid_source and valid_target else None
    settings = {
        "preset": preset, "max_steps": max_steps, "save_every": save_every, "batch_tokens": batch_tokens,
        "learning_rate": learning_rate, "warmup_steps": warmup_steps, "dropout": dropout,
        "label_smoothing": label_smoothing, "vocab_size": vocab_size, "max_length": max_length, "seed": seed,
    }  # fmt: skip
    choices = {name: value for name, value in settings.items() if value is not None}
    signal = run_training(
        ParallelText.checked(source, target), validation, out, choices,
        resume=resume, max_minutes=max_minutes, accumulate=accumulate, device=device, precision=precision,
    )  # fmt: skip
    if signal is not None:
        raise typer.Exit(128 + signal)
