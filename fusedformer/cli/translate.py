"""`fusedformer translate`."""

import functools
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


def translate(
    folder: Annotated[Path, Argument(help="A run's folder, or its best, average or last.")],
    file: Annotated[
        Path | None, Argument(help="UTF-8 text, one sentence a line.", show_default="standard input")
    ] = None,
    beam: Annotated[int, Option(help="The search's width; 1 is greedy.", min=1)] = 5,
    length_penalty: Annotated[float, Option(help="Higher favours longer translations.")] = 1.0,
    reference: Annotated[Path | None, Option(help="Print BLEU against this file, on standard error.")] = None,
    attention: Annotated[Path | None, Option(help="Draw the first sentence's cross-attention in this picture.")] = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.", show_default="a GPU, if there is one")] = None,
) -> None:
    """Translate text, one output line for each input line."""
    from fusedformer.training.report import bleu
    from fusedformer.training.text.files import check_aligned, decode_lines, read_lines
    from fusedformer.training.translator import Translator

    translator = Translator.from_pretrained(folder, device)
    tell = functools.partial(typer.echo, err=True)
    if file is None and sys.stdin.isatty():
        tell("Type one sentence a line, then Ctrl-D.")
    name = file or "standard input"
    lines = list(read_lines(file) if file else decode_lines(sys.stdin.buffer, name))
    if reference:
        references = list(read_lines(reference))
        check_aligned(name, len(lines), reference, len(references))
    if attention:
        from fusedformer.training.plots import plot_alignment

        if not any(lines):
            raise ValueError(f"--attention: {name} holds no sentence to draw")
        plot_alignment(translator.align(next(filter(None, lines)), beam=beam, length_penalty=length_penalty), attention)

    translations = translator.translate(lines, beam=beam, length_penalty=length_penalty, warn=tell)
    typer.echo("".join(f"{line}\n" for line in translations).encode(), nl=False)  # UTF-8, whatever the locale
    if reference:
        tell(bleu(translations, references).report)
