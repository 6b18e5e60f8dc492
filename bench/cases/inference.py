"""Swapped Hugging Face models without gradients: an encoder's forward pass, and a decoder's greedy generation."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

import fusedformer as ff
from bench import hf_models
from bench.case import OURS, Case, Contender, Setting, Trial, within
from bench.peers import on_onednn

Change = Callable[[nn.Module], object]


def _trial(setting: Setting, family: str, size: int, length: int, change: Change, has_graphs: bool) -> Trial:
    model = hf_models.build(family, setting).to(setting.dtype).eval()
    change(model)
    mask = torch.arange(length) < torch.linspace(length, length // 4, size)[:, None]
    if model.can_generate():
        mask = mask.flip(1)  # a prompt is padded on the left
    ids = torch.randint(3, model.config.vocab_size, mask.shape) * mask
    inputs = {"input_ids": ids.to(setting.device), "attention_mask": mask.long().to(setting.device)}
    options = {"min_new_tokens": length // 8, "max_new_tokens": length // 8}

    @torch.no_grad()
    def step() -> list[Tensor]:
        if model.can_generate():
            return [model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits[0]]
        return [model.base_model(**inputs).last_hidden_state[:, 0]]

    def results() -> list[Tensor]:
        for _ in range(3 if has_graphs else 0):  # so that a replay is what is compared
            step()
        return step()

    return Trial(step, results, memory_is_visible=not has_graphs)


def _case(setting: Setting, family: str, size: int, length: int) -> Case:
    def contender(change: Change, has_graphs: bool = False) -> Contender:
        return partial(_trial, setting, family, size, length, change, has_graphs)

    name = f"inference/{hf_models.title(family, setting)}/{size}x{length}"
    ours = {OURS: contender(ff.swap)}
    peers = {"transformers": contender(lambda model: None)}
    equipped = {}
    if family.startswith("Llama"):
        name += f", {length // 8} new tokens"
        if setting.on_gpu:
            peers["Liger"] = within(hf_models.ligers_rope, contender(partial(hf_models.apply_liger, fuse_loss=False)))
    else:
        ours[f"{OURS}, unpad"] = contender(partial(ff.swap, unpad=True))
        equipped = on_onednn(setting, peers)
        if setting.on_gpu:
            graphed = partial(ff.swap, unpad=True, cuda_graph=True)
            ours[f"{OURS}, unpad, cuda_graph"] = contender(graphed, has_graphs=True)
    return Case(name, ours, peers, equipped, overhead=[] if setting.on_gpu else [OURS])


def cases(setting: Setting) -> Iterator[Case]:
    one_query = [(family, 1, 16) for family in ("MiniLM", "MPNet-base", "DeBERTa-v3-base")]
    for size in setting.pick(
        gpu=[("BERT-base", 1, 128), ("BERT-base", 8, 128), ("BERT-base", 32, 512), ("Llama, width 2048", 8, 256)],
        cpu=[*one_query, ("MiniLM", 32, 32), ("Llama, width 256", 4, 64)],
        quick=[("BERT-base", 2, 16), ("Llama, width 256", 2, 16)],
    ):
        yield _case(setting, *size)
