"""`fusedformer translate`."""

import functools
import io
import sys
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option


def translate(
    folder: Annotated[Path, Argument(help="A run's folder, or its best, average or last.")],
    file: Annotated[Path, Argument(help="UTF-8 text, plain or .gz; - is standard input.")] = Path("-"),
    beam: Annotated[int, Option(help="The search's width; 1 is greedy.", min=1)] = 5,
    length_penalty: Annotated[float, Option(help="Higher favours longer translations.")] = 1.0,
    max_output_tokens: Annotated[
        int | None, Option(help="For each sentence.", min=1, show_default="from the training pairs' lengths")
    ] = None,
    split_sentences: Annotated[
        bool, Option(help="Split lines that have more sentences than the training lines had.")
    ] = True,
    reference: Annotated[Path | None, Option(help="Print BLEU and chrF against this file, on standard error.")] = None,
    bleu_tokenizer: Annotated[
        str | None, Option(help="sacreBLEU's: 13a, intl, zh, char, ...", show_default="to suit the script")
    ] = None,
    attention: Annotated[Path | None, Option(help="Draw the first sentence's cross-attention in this picture.")] = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.", show_default="a GPU, if there is one")] = None,
) -> None:
    """Translate text as it comes, one output line for each input line."""
    from fusedformer.training.display import Display
    from fusedformer.training.scores import Scorer
    from fusedformer.training.text import files
    from fusedformer.training.text.sentences import normalize
    from fusedformer.training.translator import Translator

    translator = Translator.from_pretrained(folder, device)
    if file == Path("-"):
        name = "standard input"
        total = None
        blocks = files.stream_blocks(cast(io.BufferedIOBase, sys.stdin.buffer), name)
    else:
        name = str(file)
        total = files.count_lines(file) if file.is_file() else None
        blocks = files.read_blocks(file)
    if reference:
        references = [normalize(line) for line in files.read_lines(reference)]
        scorer = Scorer(references, bleu_tokenizer)
        if total is not None:
            files.check_aligned(name, total, reference, len(references))
    display = Display(bar=bool(total))
    if file == Path("-") and sys.stdin.isatty():
        display.say("Type a line to translate it; Ctrl-D ends.")

    def show_progress(done: int, block: int, fraction: float) -> None:
        display.show((done + fraction * block) / (total or 1), f"of {total} lines")

    search: dict[str, Any] = {"beam": beam, "length_penalty": length_penalty, "max_output_tokens": max_output_tokens}
    done = 0
    to_score = []
    for lines in blocks:
        if attention and (sentence := next(filter(translator.can_translate, lines), None)):
            from fusedformer.training.plots import plot_alignment

            plot_alignment(translator.align(sentence, **search), attention, display.say)
            attention = None
        with display:  # the bar is gone while translations are written, which may be to the same terminal
            translations = translator.translate(
                lines,
                split_sentences=split_sentences,
                warn=display.say,
                first_line=done + 1,
                progress=functools.partial(show_progress, done, len(lines)),
                **search,
            )
        _write("".join(f"{line}\n" for line in translations).encode())  # UTF-8, whatever the locale
        done += len(lines)
        if reference:
            to_score += translations

    if attention:
        raise ValueError(f"--attention: {name} holds no sentence to draw")
    if reference:
        files.check_aligned(name, done, reference, len(references))
        display.say(scorer(to_score).report)


def _write(data: bytes) -> None:
    """Writes all of it now, or raises. One write to a filling disk may take only a part."""
    sys.stdout.flush()
    stream = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)  # nothing is left to fail again at exit
    while data:
        data = data[stream.write(data) :]
