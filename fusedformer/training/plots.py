"""Pictures of a run's loss and of a sentence's attention."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fusedformer.files import replacing
from fusedformer.training.trainer.checkpoint import Record
from fusedformer.training.translator import Alignment

SMOOTHED_STEPS = 50  # one batch's loss says more about its sentences than about the model


def plot_metrics(records: Sequence[Record], path: Path) -> None:
    def series(name: str) -> tuple[list[int], list[float]]:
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


def plot_alignment(alignment: Alignment, path: Path) -> None:
    source, target, weights = alignment
    figure = Figure((2.5 + 0.25 * len(source), 2 + 0.25 * len(target)), layout="constrained")
    axes = figure.add_subplot(xlabel="source", ylabel="translation")
    figure.colorbar(axes.imshow(weights.numpy(), cmap="Blues", vmin=0), label="cross-attention")
    axes.set_xticks(range(len(source)), source, rotation=90, parse_math=False)
    axes.set_yticks(range(len(target)), target, parse_math=False)
    figure.savefig(path)
