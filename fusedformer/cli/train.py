"""`fusedformer train`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option
from typer.models import OptionInfo


def _text(help: str, **options: Any) -> OptionInfo:
    return Option(help=help, rich_help_panel="Text (UTF-8, plain or .gz)", **options)


def _size(help: str) -> OptionInfo:
    return Option(help=help, rich_help_panel="The model's sizes (by default the preset's)")


def _setting(help: str) -> OptionInfo:
    return Option(help=help, rich_help_panel="Settings (by default the preset's, or the resumed run's)")


def _hardware(help: str, **options: Any) -> OptionInfo:
    return Option(help=help, rich_help_panel="Hardware", **options)


def train(
    out: Annotated[Path, Option(help="The folder for the models, the checkpoint and the metrics.")],
    preset: Annotated[
        Literal["tiny", "base", "big"] | None, Option(help="The model's size and settings.", show_default="tiny")
    ] = None,
    max_minutes: Annotated[float | None, Option(help="Save and stop after this long.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint in --out, if there is one.")] = False,
    source: Annotated[Path | None, _text("One sentence a line.")] = None,
    target: Annotated[Path | None, _text("Its translation, line for line.")] = None,
    pairs: Annotated[Path | None, _text("In place of those two, a TSV: source, tab, translation.")] = None,
    valid_source: Annotated[Path | None, _text("Held-out text, scored at each save. A run remembers it.")] = None,
    valid_target: Annotated[Path | None, _text("Its translation.")] = None,
    valid_pairs: Annotated[Path | None, _text("In place of those two, a TSV.")] = None,
    source_language: Annotated[
        str | None, _text("A code, for finding sentence ends.", show_default="the de of train.de, or else en")
    ] = None,
    bleu_tokenizer: Annotated[
        str | None, _text("sacreBLEU's: 13a, intl, zh, char, ...", show_default="to suit the script")
    ] = None,
    d_model: Annotated[int | None, _size("The width.")] = None,
    num_heads: Annotated[int | None, _size("Attention heads.")] = None,
    num_layers: Annotated[int | None, _size("In the encoder, and as many in the decoder.")] = None,
    d_ff: Annotated[int | None, _size("The feed-forward width.")] = None,
    vocab_size: Annotated[int | None, _size("Pieces in the joint vocabulary.")] = None,
    max_steps: Annotated[int | None, _setting("Stop at this step.")] = None,
    save_every: Annotated[int | None, _setting("Steps between saves.")] = None,
    batch_tokens: Annotated[int | None, _setting("Tokens a side in one update, over all ranks and passes.")] = None,
    learning_rate: Annotated[float | None, _setting("The peak, at the end of the warm-up.")] = None,
    warmup_steps: Annotated[int | None, _setting("Steps to reach the peak.")] = None,
    dropout: Annotated[float | None, _setting("On embeddings and each sublayer's output.")] = None,
    label_smoothing: Annotated[float | None, _setting("Probability spread over all tokens.")] = None,
    max_length: Annotated[int | None, _setting("Skip pairs with more tokens on a side.")] = None,
    seed: Annotated[int | None, _setting("Of the weights, the data order and dropout.")] = None,
    accumulate: Annotated[int, _hardware("Split each batch into this many passes, to save memory.", min=1)] = 1,
    device: Annotated[str | None, _hardware("cpu, cuda or cuda:N.", show_default="a GPU, if there is one")] = None,
    precision: Annotated[Literal["auto", "bf16", "fp32"], _hardware("auto is bf16 where that is fast.")] = "auto",
) -> None:
    """Train a translator on pairs of sentences. Under torchrun, all ranks share each batch."""
    options = dict(locals())  # each is a keyword of the Python function
    from fusedformer.training.trainer.start import train_translator

    train_translator(**options)
