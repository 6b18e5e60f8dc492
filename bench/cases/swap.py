"""Hugging Face models with random weights, stock against swapped: padded fine-tuning, and generation."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import fusedformer as ff
from bench.case import OURS, Case, Setting, Step

Scope = Callable[[], AbstractContextManager[Any]]
Change = Callable[[Any], Scope]
"""Changes a model in place, and returns the scope in which to call it."""


class Family(NamedTuple):
    model: str
    names: tuple[str, ...]  # the config's words for width, heads, layers and feed-forward width
    gpu_sizes: tuple[int, ...]
    gpu_vocabulary: int


_USUAL_NAMES = "hidden_size", "num_attention_heads", "num_hidden_layers", "intermediate_size"
FAMILIES = {
    "BERT": Family("BertForMaskedLM", _USUAL_NAMES, (768, 12, 12, 3072), 30_522),
    "GPT-2": Family("GPT2LMHeadModel", ("n_embd", "n_head", "n_layer", "n_inner"), (768, 12, 12, 3072), 50_257),
    "T5": Family(
        "T5ForConditionalGeneration", ("d_model", "num_heads", "num_layers", "d_ff"), (768, 12, 12, 3072), 32_128
    ),
    "Llama": Family("LlamaForCausalLM", _USUAL_NAMES, (1024, 16, 16, 2816), 32_000),
}


def _build(family: Family, setting: Setting) -> Any:
    import transformers

    sizes = setting.pick(gpu=family.gpu_sizes, cpu=(256, 4, 4, 1024), quick=(64, 1, 1, 128))
    vocabulary = setting.pick(gpu=family.gpu_vocabulary, cpu=8000, quick=500)
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    cls = getattr(transformers, family.model)
    with setting.device:
        return cls(cls.config_class(**dict(zip(family.names, sizes, strict=True)), vocab_size=vocabulary, **tokens))


def _padded_batch(model: Any, size: int, length: int) -> tuple[Tensor, Tensor]:
    """Ids and their mask. Lengths are spread evenly from a quarter of `length` to all of it."""
    lengths = torch.linspace(length, length // 4, size, device=model.device)
    mask = torch.arange(length, device=model.device) < lengths[:, None]
    return torch.randint(3, model.config.vocab_size, mask.shape, device=model.device) * mask, mask.long()


def _stock(model: Any) -> Scope:
    return nullcontext


def _swapped(model: Any, fuse_loss: bool = False) -> Scope:
    ff.swap(model, fuse_loss)
    return nullcontext


def _liger(model: Any, fuse_loss: bool = False) -> Scope:
    """Liger also patches the model's file, so those patches are confined to its own calls."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    with mock.patch.dict(vars(modeling_llama)):
        apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=fuse_loss)
        rotary = modeling_llama.apply_rotary_pos_emb
    return partial(mock.patch.object, modeling_llama, "apply_rotary_pos_emb", rotary)


def _fine_tuning(family: Family, setting: Setting, size: int, length: int, change: Change) -> Step:
    """Forward and backward with the family's dropout; on a GPU, fp32 weights under bf16 autocast."""
    model = _build(family, setting).train()
    scope = change(model)
    ids, mask = _padded_batch(model, size, length)
    labelled = mask * torch.rand(mask.shape, device=mask.device) > (0 if model.can_generate() else 0.85)
    labels = ids.where(labelled, -100)
    options = {"use_cache": False} if model.can_generate() else {}

    def step() -> Tensor:
        model.zero_grad()
        with scope(), torch.autocast(setting.device.type, torch.bfloat16, setting.on_gpu):
            loss = model(input_ids=ids, attention_mask=mask, labels=labels, **options).loss
        loss.backward()
        return loss.detach()

    return step


def _inference(family: Family, setting: Setting, size: int, length: int, change: Change) -> Step:
    """Greedy generation of a quarter as many tokens as the prompt has. BERT cannot generate, and runs forward."""
    model = _build(family, setting).to(setting.dtype).eval()
    scope = change(model)
    ids, mask = (tensor.flip(1) for tensor in _padded_batch(model, size, length))
    options = {"min_new_tokens": length // 4, "max_new_tokens": length // 4}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def step() -> Tensor:
        with scope(), torch.no_grad():
            if model.can_generate():
                return model.generate(input_ids=ids, attention_mask=mask, **options).logits[0]
            return model(input_ids=ids, attention_mask=mask).logits[:, -1]

    return step


def _case(setting: Setting, name: str, work: str, size: int, length: int) -> Case:
    training, fuse_loss = work.startswith("fine-tuning"), work.endswith("fused loss")
    changes: dict[str, Change] = {OURS: partial(_swapped, fuse_loss=fuse_loss), "transformers": _stock}
    if name == "Llama" and setting.on_gpu:
        changes["Liger"] = partial(_liger, fuse_loss=fuse_loss)
    prepare = partial(_fine_tuning if training else _inference, FAMILIES[name], setting, size, length)
    return Case(
        f"swap/{name}/{work}/{size}x{length}",
        {contender: partial(prepare, change) for contender, change in changes.items()},
        target=1.5 if training and setting.on_gpu else 0.95,
        random=training,
    )


def cases(setting: Setting) -> Iterator[Case]:
    size, length = setting.pick(gpu=(32, 512), cpu=(8, 64), quick=(2, 16))
    for name in FAMILIES:
        yield _case(setting, name, "fine-tuning", size, length)
        yield _case(setting, name, "fine-tuning, fused loss", size, length)
        for prompts in (size,) if setting.quick else (1, size):
            yield _case(setting, name, "inference" if name == "BERT" else "generation", prompts, length)
