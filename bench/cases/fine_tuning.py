"""Fine-tuning Hugging Face models, stock against swapped: forward, backward and torch's fused AdamW on both sides."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

import fusedformer as ff
from bench import agreement, flattened, hf_models, sentences
from bench.case import OURS, Case, Contender, Setting, Trial, within
from bench.peers import compile_layers, on_mkl, on_onednn, without_dropout
from fusedformer.cli.tryout.workload import with_lora

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

Change = Callable[["PreTrainedModel"], Callable[..., "ModelOutput"] | None]
"""Changes a model in place, and may return something else to call in its stead."""

_CAPTION_LENGTHS = 15.5, 0.26  # Multi30k's English in BERT's WordPiece
_CAPTION_SEED = 12  # its batches are as full as those of the real captions are on average


class Work(NamedTuple):
    family: str
    shape: str
    batches: Tensor  # [batches, sentences] lengths
    dtype: torch.dtype  # of the matmuls
    lora: bool = False

    def grouped(self) -> "Work":
        """Returns as many tokens, in batches of equal lengths: the most that grouping by length could give."""
        means = self.batches.flatten().sort().values.view_as(self.batches).double().mean(1, keepdim=True)
        return self._replace(batches=means.round().long().expand_as(self.batches))

    def with_lora(self) -> "Work":
        return self._replace(lora=True)

    @property
    def fill(self) -> float:
        return float(self.batches.sum() / self.batches.amax(1).sum() / self.batches.shape[1])

    @property
    def has_vocabulary_head(self) -> bool:
        return "Classification" not in hf_models.FAMILIES[self.family].model


def captions(family: str, dtype: torch.dtype, batches: int = 2, size: int = 32) -> Work:
    generator = torch.Generator().manual_seed(_CAPTION_SEED)
    lengths = sentences.log_normal_lengths(batches * size, _CAPTION_LENGTHS, generator)
    return Work(family, f"{batches}x{size} captions", lengths.view(batches, size), dtype)


def padded_to(family: str, size: int, length: int, shortest: int, dtype: torch.dtype = torch.bfloat16) -> Work:
    """Returns one batch, with evenly spread lengths. Its shape is fixed, as a peer's CUDA graph needs."""
    return Work(family, f"{size}x{length}", torch.linspace(length, shortest, size).long()[None], dtype)


def _batch(model: "PreTrainedModel", lengths: Tensor) -> dict[str, Tensor]:
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    ids = torch.randint(3, model.config.vocab_size, mask.shape) * mask
    labels = ids.where(mask, -100)
    if "Classification" in type(model).__name__:
        labels = torch.zeros_like(lengths)  # gradients that cancel could not be compared
    elif not model.can_generate():
        labels = labels.where(torch.rand(mask.shape) < 0.15, -100)
    tensors = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    return {name: tensor.to(model.device) for name, tensor in tensors.items()}


def _trial(setting: Setting, work: Work, change: Change, flatten: bool = False, has_graphs: bool = False) -> Trial:
    """Llama's weights, and frozen ones, are in the matmuls' dtype. The others are in fp32, under autocast."""
    model = hf_models.build(work.family, setting).train()
    if work.family.startswith("Llama") or work.lora:
        model.to(work.dtype)
    # PEFT keeps its adapters in fp32.
    mixed_precision = work.dtype != torch.float32 and (model.dtype != work.dtype or work.lora)
    padded = [_batch(model, lengths) for lengths in work.batches]
    batches = [flattened.flatten_batch(batch, model.can_generate()) if flatten else batch for batch in padded]
    options = {"use_cache": False} if model.can_generate() else {}
    if work.lora:
        with_lora(model, "causal-lm" if work.has_vocabulary_head else "classification")  # it changes `model` too
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-7, fused=True)
    if flatten:
        flattened.use_flash_varlen(model)
    forward = change(model) or model

    def backward(index: int) -> Tensor:
        if has_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(setting.device.type, torch.bfloat16, mixed_precision):
            loss = forward(**batches[index], **options).loss
        loss.backward()
        return loss.detach()

    def steps() -> None:
        for index in range(len(batches)):
            backward(index)
            optimizer.step()
            optimizer.zero_grad()

    def results() -> list[Tensor]:
        with without_dropout(model):
            checked = [backward(0), agreement.gradients_of(trained)]
        optimizer.zero_grad()
        for _ in range(4 if has_graphs else 1):  # a graph is captured, and checked, only after a few calls
            steps()
        return checked

    return Trial(steps, results, memory_is_visible=not has_graphs)


def _unchanged(model: nn.Module) -> None:
    pass


def _swap(model: "PreTrainedModel", **options: bool) -> None:
    ff.swap(model, fuse_loss=model.get_output_embeddings() is not None, **options)


def _compile(model: "PreTrainedModel") -> Callable[..., "ModelOutput"]:
    if model.device.type == "cuda":  # where the host's time counts too
        return torch.compile(model)
    compile_layers(model)
    return model


def _peers(setting: Setting, work: Work, brief: bool) -> dict[str, Contender]:
    def contender(change: Change, **options: bool) -> Contender:
        return partial(_trial, setting, work, change, **options)

    stock = "PEFT" if work.lora else "transformers"
    peers = {stock: contender(_unchanged)}
    if setting.quick or brief:
        return peers
    peers[f"{stock}, compiled"] = contender(_compile)
    if not setting.on_gpu:
        return peers
    with_graphs = partial(torch.compile, mode="reduce-overhead", dynamic=False)
    peers[f"{stock}, reduce-overhead"] = contender(with_graphs, has_graphs=True)
    can_flatten = hf_models.FAMILIES[work.family].has_flash_attention and work.fill < 1
    if can_flatten:
        peers[f"{stock}, flattened"] = contender(_unchanged, flatten=True)
    if work.family.startswith("Llama"):
        liger = "PEFT with Liger" if work.lora else "Liger"
        peers[liger] = within(hf_models.ligers_rope, contender(hf_models.apply_liger))
        if can_flatten:
            peers[f"{liger}, flattened"] = within(hf_models.ligers_rope, contender(hf_models.apply_liger, flatten=True))
    return peers


def _case(setting: Setting, work: Work, brief: bool = False) -> Case:
    """A `brief` case has only eager peers, and only `unpad=True` of ours: a base-sized step takes a CPU seconds."""
    unpadded: dict[str, Contender] = {f"{OURS}, unpad": partial(_trial, setting, work, partial(_swap, unpad=True))}
    ours = dict(unpadded)
    if setting.on_gpu:
        graphed = partial(_swap, unpad=True, cuda_graph=True)
        ours[f"{OURS}, unpad, cuda_graph"] = partial(_trial, setting, work, graphed, has_graphs=True)
    if not brief:
        ours[OURS] = partial(_trial, setting, work, _swap)

    peers = _peers(setting, work, brief)
    in_fp32 = work.dtype == torch.float32
    aside = on_mkl(setting, unpadded) if in_fp32 and work.fill < 1 else {}
    if work.fill < 1 and not brief:
        aside[f"{next(iter(peers))}, grouped by length"] = partial(_trial, setting, work.grouped(), _unchanged)

    model = hf_models.title(work.family, setting)
    if work.lora:
        model += " with LoRA"
    return Case(
        f"fine-tuning/{model}/{work.shape}, {work.fill:.0%} full/{str(work.dtype).removeprefix('torch.')}",
        ours,
        peers,
        on_onednn(setting, peers) if in_fp32 else {},
        aside,
        overhead=[] if setting.on_gpu or work.has_vocabulary_head else [OURS],
        tolerance=0.01 if in_fp32 else 0.1,
    )


def cases(setting: Setting) -> Iterator[Case]:
    if setting.quick:
        toy = padded_to("BERT-base", 3, 16, 4, setting.dtype)
        yield _case(setting, toy)
        yield _case(setting, toy.with_lora(), brief=True)
    elif setting.on_gpu:
        yield from (_case(setting, work) for work in _work_for_a_gpu())
    else:
        yield from _cases_for_a_cpu(setting)


def _work_for_a_gpu() -> list[Work]:
    bert = padded_to("BERT-base", 32, 128, 32)
    modern_bert = padded_to("ModernBERT-base", 32, 128, 32)
    llama = padded_to("Llama, width 2048", 8, 1024, 256)
    return [
        bert,
        bert.with_lora(),
        modern_bert,
        modern_bert.with_lora(),
        padded_to("MPNet-base", 32, 128, 32),
        padded_to("BERT-base", 32, 512, 128),
        padded_to("BERT-base", 8, 128, 32),
        padded_to("DeBERTa-v3-base", 32, 128, 32),
        padded_to("BERT-base, masked LM", 16, 512, 128),
        padded_to("t5-small", 32, 256, 64),
        padded_to("GPT-2", 16, 512, 128),
        llama,
        llama.with_lora(),
        padded_to("Llama, width 2048", 8, 1024, 1024),
    ]


def _cases_for_a_cpu(setting: Setting) -> Iterator[Case]:
    fp32 = torch.float32
    yield _case(setting, captions("MiniLM", fp32))
    yield _case(setting, captions("MiniLM", torch.bfloat16))
    yield _case(setting, padded_to("MiniLM", 32, 16, 16, fp32))
    yield _case(setting, captions("MiniLM", fp32).with_lora())
    for family in "MPNet-base", "DeBERTa-v3-base":
        yield _case(setting, captions(family, fp32, batches=1), brief=True)
        yield _case(setting, padded_to(family, 16, 16, 16, fp32), brief=True)
    yield _case(setting, captions("t5-small", fp32, batches=1), brief=True)
