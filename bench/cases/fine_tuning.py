"""Fine-tuning Hugging Face models, stock against swapped: forward, backward and torch's fused AdamW on both sides."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fusedformer as ff
from bench import agreement, hf_models, sentences
from bench.case import OURS, Case, Contender, Setting, Trial, within
from bench.peers import compile_layers, on_mkl, on_onednn, without_dropout

_CAPTION_LENGTHS = 15.5, 0.26  # Multi30k's English in BERT's WordPiece: shuffled batches of 32 are 58% full


class Work(NamedTuple):
    family: str
    shape: str
    batches: Tensor  # [batches, sentences] lengths
    dtype: torch.dtype  # of the matmuls

    def grouped(self) -> "Work":
        """As many tokens, in batches of equal lengths: the most that grouping by length could give."""
        means = self.batches.flatten().sort().values.view_as(self.batches).double().mean(1, keepdim=True)
        return self._replace(batches=means.round().long().expand_as(self.batches))

    @property
    def fill(self) -> float:
        return float(self.batches.sum() / self.batches.amax(1).sum() / self.batches.shape[1])


def captions(family: str, dtype: torch.dtype, batches: int = 2, size: int = 32) -> Work:
    lengths = sentences.log_normal_lengths(batches * size, _CAPTION_LENGTHS, torch.Generator().manual_seed(4))
    return Work(family, f"{batches}x{size} captions", lengths.view(batches, size), dtype)


def padded_to(family: str, size: int, length: int, shortest: int, dtype: torch.dtype = torch.bfloat16) -> Work:
    """One batch, with evenly spread lengths."""
    return Work(family, f"{size}x{length}", torch.linspace(length, shortest, size).long()[None], dtype)


def _batch(model: Any, lengths: Tensor) -> dict[str, Any]:
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    ids = torch.randint(3, model.config.vocab_size, mask.shape) * mask
    labels = ids.where(mask, -100)
    if "Classification" in type(model).__name__:
        labels = torch.zeros_like(lengths)  # gradients that cancel could not be compared
    elif not model.can_generate():
        labels = labels.where(torch.rand(mask.shape) < 0.15, -100)
    tensors = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    options = {"use_cache": False} if model.can_generate() else {}
    return {name: tensor.to(model.device) for name, tensor in tensors.items()} | options


def _trial(setting: Setting, work: Work, change: Callable[[Any], Any]) -> Trial:
    """Llama has bf16 weights, as it is usually tuned. The others keep theirs in fp32, under autocast."""
    model = hf_models.build(work.family, setting).train()
    if work.family.startswith("Llama"):
        model.to(work.dtype)
    autocast = partial(torch.autocast, setting.device.type, torch.bfloat16, model.dtype != work.dtype)
    batches, parameters = [_batch(model, lengths) for lengths in work.batches], list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, 1e-7, fused=True)
    forward = change(model)

    def backward(batch: dict[str, Any]) -> Tensor:
        with autocast():
            loss = forward(**batch).loss
        loss.backward()
        return loss.detach()

    def steps() -> None:
        for batch in batches:
            backward(batch)
            optimizer.step()
            optimizer.zero_grad()

    def results() -> list[Tensor]:
        with without_dropout(model):
            checked = [backward(batches[0]), agreement.gradients_of(parameters)]
        optimizer.zero_grad()
        steps()
        return checked

    return Trial(steps, results)


def _swapped(model: Any, **options: bool) -> Any:
    ff.swap(model, fuse_loss=model.get_output_embeddings() is not None, **options)
    return model


def _compiled(model: Any) -> Any:
    if model.device.type == "cuda":  # where the host's time counts too
        return torch.compile(model)
    compile_layers(model)
    return model


def _case(setting: Setting, work: Work) -> Case:
    def contender(change: Callable[[Any], Any], work: Work = work) -> Contender:
        return partial(_trial, setting, work, change)

    unpadded = {f"{OURS}, unpad": contender(partial(_swapped, unpad=True))}
    peers = {"transformers": contender(lambda model: model)}
    if not setting.quick:
        peers["transformers, compiled"] = contender(_compiled)
    if work.family.startswith("Llama") and setting.on_gpu:
        peers["Liger"] = within(hf_models.ligers_rope, contender(hf_models.apply_liger))
    has_vocabulary_head = "Classification" not in hf_models.FAMILIES[work.family].model  # whose loss we fuse
    in_fp32, aside = work.dtype == torch.float32, {}
    if work.fill < 1:
        aside["transformers, grouped by length"] = contender(lambda model: model, work.grouped())
        aside |= on_mkl(setting, unpadded) if in_fp32 else {}
    return Case(
        f"fine-tuning/{work.family}/{work.shape}, {work.fill:.0%} full/{str(work.dtype).removeprefix('torch.')}",
        unpadded | {OURS: contender(_swapped)},
        peers,
        on_onednn(setting, peers) if in_fp32 else {},
        aside,
        overhead=[] if setting.on_gpu or has_vocabulary_head else [OURS],
        tolerance=0.01 if in_fp32 else 0.1,
    )


def cases(setting: Setting) -> Iterator[Case]:
    fp32, bf16 = torch.float32, torch.bfloat16
    on_gpu = [
        *(padded_to("BERT-base", size, length, length // 4) for size, length in ((8, 128), (32, 128), (32, 512))),
        padded_to("BERT-base, masked LM", 16, 512, 128),
        padded_to("t5-small", 32, 256, 64),
        padded_to("GPT-2", 16, 512, 128),
        padded_to("Llama, width 2048", 8, 1024, 256),
        padded_to("Llama, width 2048", 8, 1024, 1024),
    ]
    on_cpu = [
        captions("MiniLM", fp32),
        captions("MiniLM", bf16),
        padded_to("MiniLM", 32, 16, 16, fp32),
        captions("t5-small", fp32, batches=1),
    ]
    for work in setting.pick(gpu=on_gpu, cpu=on_cpu, quick=[padded_to("BERT-base", 3, 16, 4, setting.dtype)]):
        yield _case(setting, work)
