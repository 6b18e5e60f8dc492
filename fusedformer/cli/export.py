"""`fusedformer export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option


def export(
    run: Annotated[Path, Argument(help="A run's folder, or its best, average or last.")],
    out: Annotated[Path, Argument(help="A new or empty folder.")],
    to: Annotated[Literal["transformers", "ctranslate2"], Option(help="The library that will run the model.")],
) -> None:
    """Write a translator as a stock model of another library, with its tokenizer."""
    from fusedformer.training.translator import Translator

    Translator.from_pretrained(run, "cpu").export(out, to=to)
    typer.echo(f"Wrote {out}, and checked it against the original in {to}", err=True)
