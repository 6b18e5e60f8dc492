"""Pictures of a run's loss and of a sentence's attention."""

import contextlib
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure

from fusedformer.files import replacing
from fusedformer.training.translator import Alignment

SMOOTHED_STEPS = 50  # one batch's loss says more about its sentences than about the model


def plot_metrics(records: Sequence[Mapping[str, float]], path: Path) -> None:
    def series(name: str) -> tuple[list[float], list[float]]:
        having = [record for record in records if name in record]
        return [record["step"] for record in having], [record[name] for record in having]

    figure = Figure((8, 4.5))
    axes = figure.add_subplot(xlabel="step")
    steps, losses = series("loss")
    window = min(SMOOTHED_STEPS, len(losses))
    axes.plot(steps, losses, color="C0", linewidth=0.6, alpha=0.3)
    axes.plot(steps[window - 1 :], np.convolve(losses, np.ones(window) / window, "valid"), color="C0")
    axes.set_ylabel("training loss", color="C0")
    steps, scores = series("bleu")
    if steps:
        right = axes.twinx()
        right.plot(steps, scores, "o-", color="C1")
        right.set_ylabel("validation BLEU", color="C1")
    with replacing(path) as partial:
        figure.savefig(partial, format="png")


def plot_alignment(alignment: Alignment, path: Path, warn: Callable[[str], object]) -> None:
    source, target, weights = alignment
    families, missing = _fonts_for("".join(source + target))
    if missing:
        scripts = sorted({unicodedata.name(character, "unnamed").split()[0] for character in missing})
        warn(
            f"{path}: no installed font has {''.join(missing[:8])} ({', '.join(scripts)}), so code points stand in; "
            "install one, such as Noto Sans for that script"
        )
    escapes = {ord(character): f"<{ord(character):04X}>" for character in missing}
    source, target = ([piece.translate(escapes) for piece in pieces] for pieces in (source, target))
    margin = 1.5 + 0.1 * max(map(len, source + target))
    figure = Figure((margin + 0.5 + 0.25 * len(source), margin + 0.25 * len(target)), layout="constrained")
    axes = figure.add_subplot(xlabel="source", ylabel="translation")
    figure.colorbar(axes.imshow(weights.numpy(), cmap="Blues", vmin=0), label="cross-attention")
    axes.set_xticks(range(len(source)), source, rotation=90, parse_math=False, fontfamily=families)
    axes.set_yticks(range(len(target)), target, parse_math=False, fontfamily=families)
    figure.savefig(path)


def _fonts_for(text: str) -> tuple[list[str], list[str]]:
    """Returns the font families that draw `text`, for matplotlib to try, and the characters that none has."""
    families: list[str] = []
    missing = sorted(set(text))
    # The system is asked again, since matplotlib's cached list lacks the font that a user has just installed.
    for path in [font_manager.findfont("DejaVu Sans"), *sorted(font_manager.findSystemFonts())]:
        with contextlib.suppress(RuntimeError, OSError):  # a damaged font, or one of bitmaps
            font = font_manager.get_font(path)
            lacking = [character for character in missing if not font.get_char_index(ord(character))]
            if lacking != missing:
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing = lacking
        if not missing:
            break
    return families, missing
