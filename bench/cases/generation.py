"""Generation beside transformers and CTranslate2, on equal random weights. All emit a fixed number of tokens."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import fusedformer as ff
from bench import agreement, sentences
from bench.case import OURS, Case, Setting, Trial

_CHECKED_SENTENCES = 8

Generate = Callable[[list[Tensor]], Callable[[], Tensor]]
"""Turns sources into a contender's own input, and returns the call that gives their [sentences, tokens] ids."""


class Work(NamedTuple):
    setting: Setting
    batch_size: int
    num_beams: int
    new_tokens: int

    @property
    def config(self) -> ff.TransformerConfig:
        config = self.setting.pick(gpu=sentences.BASE, cpu=sentences.SMALL, quick=sentences.TINY)
        return dataclasses.replace(config, norm_first=True)  # which all three libraries can express

    @property
    def options(self) -> dict[str, Any]:
        return {"num_beams": self.num_beams, "min_new_tokens": self.new_tokens, "max_new_tokens": self.new_tokens}

    def model(self) -> ff.Transformer:
        with self.setting.device:
            model = ff.Transformer(self.config).eval().requires_grad_(False)
        model.embedding.weight.mul_(0.1)  # or tied embeddings would have it repeat one token, and prove nothing
        model.embedding.weight[[self.config.pad_id, self.config.bos_id]] = 0  # the peers ban other tokens than we do
        return model

    def sources(self, count: int) -> list[Tensor]:
        lengths = sentences.NEWS_LENGTHS if self.setting.on_gpu else sentences.MULTI30K_LENGTHS
        pairs = sentences.sentence_pairs(count, lengths, self.config.vocab_size)
        return [torch.cat([source, source.new_tensor([self.config.eos_id])]) for source, _ in pairs]


def _trial(work: Work, make: Callable[[Work, ff.Transformer, torch.dtype], Generate]) -> Trial:
    """Tokens are compared in fp32. In bf16 a random model's near ties would send the contenders different ways."""
    model = work.model()
    tokens = make(work, model, torch.float32)(work.sources(2 if work.setting.quick else _CHECKED_SENTENCES))()
    step = make(work, model, work.setting.dtype)(work.sources(work.batch_size))

    def results() -> list[Tensor]:
        step()
        return [tokens, torch.tensor(step().shape)]  # transformers compiles in the first call, and captures in the next

    return Trial(step, results, memory_is_visible=getattr(make, "func", make) is not _ctranslate2)


def _ours(work: Work, model: ff.Transformer, dtype: torch.dtype) -> Generate:
    model.to(dtype)
    return lambda sources: partial(model.generate, _padded(work, sources), **work.options)


def _transformers(work: Work, model: ff.Transformer, dtype: torch.dtype, static: bool = False) -> Generate:
    from fusedformer.training.export.to_transformers import stock_model

    stock = stock_model(model).to(work.setting.device, dtype)
    options = work.options | {"suppress_tokens": None}
    if static and dtype == work.setting.dtype:  # on a GPU, transformers then compiles a greedy step into a CUDA graph
        options["cache_implementation"] = "static"

    def generate(ids: Tensor, mask: Tensor) -> Tensor:
        return stock.generate(ids, attention_mask=mask, **options)[:, 1:]

    return lambda sources: partial(generate, ids := _padded(work, sources), ids != work.config.pad_id)


def _ctranslate2(work: Work, model: ff.Transformer, dtype: torch.dtype, compute_type: str | None = None) -> Generate:
    import ctranslate2

    from fusedformer.training.export.to_ctranslate2 import write_model

    pieces = [*map(str, range(work.config.vocab_size))]
    pieces[work.config.pad_id] = "<unk>"
    with tempfile.TemporaryDirectory() as folder:
        write_model(model, pieces, Path(folder))
        compute_type = compute_type or str(dtype).removeprefix("torch.")
        translator = ctranslate2.Translator(
            folder, work.setting.device.type, compute_type=compute_type, intra_threads=1
        )
    lengths = {"min_decoding_length": work.new_tokens, "max_decoding_length": work.new_tokens}

    def generate(texts: list[list[str]]) -> Tensor:
        outputs = translator.translate_batch(texts, beam_size=work.num_beams, disable_unk=True, **lengths)
        return torch.tensor([[*map(int, output.hypotheses[0])] for output in outputs])

    # It adds the end token itself.
    return lambda sources: partial(generate, [[pieces[token] for token in ids[:-1].tolist()] for ids in sources])


def _padded(work: Work, sources: list[Tensor]) -> Tensor:
    return pad_sequence(sources, batch_first=True).to(work.setting.device)


def _case(work: Work) -> Case:
    setting = work.setting
    peers: dict[str, Any] = {"transformers": _transformers}
    if not setting.quick:
        peers["transformers, static cache"] = partial(_transformers, static=True)
    if not (setting.quick and setting.on_gpu):
        peers["CTranslate2"] = _ctranslate2
    aside = {} if setting.on_gpu else {"CTranslate2, int8": partial(_ctranslate2, compute_type="int8")}
    search = "greedy" if work.num_beams == 1 else f"beam {work.num_beams}"
    return Case(
        f"generation/{search}/{work.batch_size}x{work.new_tokens}",
        {OURS: partial(_trial, work, _ours)},
        {name: partial(_trial, work, make) for name, make in peers.items()},
        aside={name: partial(_trial, work, make) for name, make in aside.items()},
        error=agreement.share_that_differs,
        tolerance=0.15,  # one sentence in the eight may meet a tie
        threads=1,  # torch and CTranslate2 each bring an OpenMP runtime, whose idle threads slow the other's
    )


def cases(setting: Setting) -> Iterator[Case]:
    usual = [(size, beams) for beams in (1, 4) for size in (1, 64)]
    for batch_size, num_beams in setting.pick(gpu=usual, cpu=usual, quick=[(2, 2)]):
        yield _case(Work(setting, batch_size, num_beams, new_tokens=setting.pick(gpu=32, cpu=20, quick=3)))
