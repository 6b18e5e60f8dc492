"""A trained translator beside its own export to CTranslate2, text in and text out. It needs `--translator`."""

import itertools
import tempfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import fusedformer as ff
from bench import agreement
from bench.case import OURS, Case, Setting, Trial

Translate = Callable[[list[str]], list[str]]


def _load(setting: Setting) -> "ff.Translator":
    assert setting.translator
    return ff.Translator.from_pretrained(setting.translator, setting.device)


def _ours(setting: Setting, beam: int) -> Translate:
    return partial(_load(setting).translate, beam=beam, warn=lambda warning: None)


def _ctranslate2(setting: Setting, beam: int, compute_type: str) -> Translate:
    import ctranslate2
    import sentencepiece

    with tempfile.TemporaryDirectory() as scratch:
        _load(setting).export(folder := Path(scratch, "export"), to="ctranslate2")
        model = ctranslate2.Translator(str(folder), setting.device.type, compute_type=compute_type, intra_threads=1)
        vocabulary = sentencepiece.SentencePieceProcessor(str(folder / "vocabulary.model"), num_threads=1)

    def translate(lines: list[str]) -> list[str]:
        sources = vocabulary.encode(lines, out_type=str)
        longest = 2 * max(map(len, sources)) + 12
        batching = {"max_batch_size": 4096 if setting.on_gpu else 1024, "batch_type": "tokens"}
        outputs = model.translate_batch(sources, beam_size=beam, max_decoding_length=longest, **batching)
        return vocabulary.decode([output.hypotheses[0] for output in outputs])

    return translate


def _trial(setting: Setting, make: partial[Translate], count: int, at_once: int) -> Trial:
    assert setting.lines
    with setting.lines.open(encoding="utf-8-sig") as file:
        lines = list(itertools.islice(filter(None, map(str.strip, file)), count))
    if len(lines) < count:
        raise ValueError(f"{setting.lines} has {len(lines)} lines, and this case needs {count}")
    translate = make()

    def step() -> list[str]:
        return [line for start in range(0, count, at_once) for line in translate(lines[start : start + at_once])]

    def results() -> list[Tensor]:
        return [torch.tensor([zlib.crc32(line.encode()) for line in step()])]

    return Trial(step, results, memory_is_visible=make.func is _ours)


def _case(setting: Setting, beam: int, count: int, at_once: int) -> Case:
    def contender(make: Callable[..., Translate], *options: str) -> partial[Trial]:
        return partial(_trial, setting, partial(make, setting, beam, *options), count, at_once)

    search = "greedy" if beam == 1 else f"beam {beam}"
    return Case(
        f"translation/{search}/{count} lines" + (", one at a time" if at_once == 1 else ""),
        {OURS: contender(_ours)},
        {"CTranslate2": contender(_ctranslate2, str(setting.dtype).removeprefix("torch."))},
        aside={"CTranslate2, int8": contender(_ctranslate2, "int8")},
        error=agreement.share_that_differs,
        tolerance=0.05 if beam == 1 and not setting.on_gpu else 0.3,  # their beam searches end by different rules
        threads=1,
    )


def cases(setting: Setting) -> Iterator[Case]:
    many, few = setting.pick(gpu=(1000, 20), cpu=(1000, 20), quick=(10, 2))
    for beam in (1, 5) if setting.translator else ():
        yield _case(setting, beam, many, many)
        yield _case(setting, beam, few, 1)
