"""One module per topic. Each has `cases(setting)`, which yields its cases and allocates nothing large."""

from collections.abc import Iterator

from bench.case import Case, Setting
from bench.cases import (
    attention,
    blocks,
    ffn,
    fine_tuning,
    generation,
    inference,
    loss,
    norm,
    optimizer,
    ragged,
    step,
    translation,
)


def all_cases(setting: Setting) -> Iterator[Case]:
    """Whole models first, then the ops."""
    models = fine_tuning, step, generation, translation, inference
    for topic in *models, ragged, attention, norm, ffn, loss, optimizer, blocks:
        yield from topic.cases(setting)
