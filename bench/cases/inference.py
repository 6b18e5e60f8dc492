"""Swapped Hugging Face models without gradients: BERT's forward pass, and a decoder's greedy generation."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fusedformer as ff
from bench import hf_models
from bench.case import OURS, Case, Contender, Setting, Trial, within


def _trial(setting: Setting, family: str, size: int, length: int, change: Callable[[Any], Any]) -> Trial:
    model = hf_models.build(family, setting).to(setting.dtype).eval()
    change(model)
    mask = torch.arange(length) < torch.linspace(length, length // 4, size)[:, None]
    mask = mask.flip(1) if model.can_generate() else mask  # a prompt is padded on the left
    ids = torch.randint(3, model.config.vocab_size, mask.shape) * mask
    inputs = {"input_ids": ids.to(setting.device), "attention_mask": mask.long().to(setting.device)}
    options = {"min_new_tokens": length // 8, "max_new_tokens": length // 8}

    @torch.no_grad()
    def step() -> list[Tensor]:
        if model.can_generate():
            return [model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits[0]]
        return [model.base_model(**inputs).last_hidden_state[:, 0]]

    return Trial(step, step)


def _case(setting: Setting, family: str, size: int, length: int) -> Case:
    def contender(change: Callable[[Any], Any]) -> Contender:
        return partial(_trial, setting, family, size, length, change)

    ours, peers = {OURS: contender(ff.swap)}, {"transformers": contender(lambda model: None)}
    is_decoder = family.startswith("Llama")
    if is_decoder and setting.on_gpu:
        peers["Liger"] = within(hf_models.ligers_rope, contender(partial(hf_models.apply_liger, fuse_loss=False)))
    if not is_decoder and size > 1:
        ours[f"{OURS}, unpad"] = contender(partial(ff.swap, unpad=True))
    return Case(
        f"inference/{family}/{size}x{length}" + f", {length // 8} new tokens" * is_decoder,
        ours,
        peers,
        overhead=[] if setting.on_gpu else [OURS],
    )


def cases(setting: Setting) -> Iterator[Case]:
    for size in setting.pick(
        gpu=[("BERT-base", 1, 128), ("BERT-base", 32, 512), ("Llama, width 2048", 8, 256)],
        cpu=[("MiniLM", 1, 16), ("MiniLM", 32, 32), ("Llama, width 256", 4, 64)],
        quick=[("BERT-base", 2, 16), ("Llama, width 256", 2, 16)],
    ):
        yield _case(setting, *size)
