"""Launches, host syncs, host time and peak memory, ours beside stock PyTorch's. Run it on the mock GPU.

There the host's side of a call is real, down to Triton's launcher and the allocator, and the device does nothing.
"""

import dataclasses
import gc
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import fusedformer as ff
from bench import hf_models, sentences
from bench.case import Case, Setting, Step
from bench.cases import attention, blocks, ffn, loss, norm, step
from fusedformer.timing import peak_memory
from tests.mock_gpu import arithmetic, driver

SETTING = Setting(torch.device("cuda"))
_ROUNDS = 15
_SECONDS_PER_TURN = 0.01
_SECONDS_FOR_AUTOGRAD_TO_LET_GO = 0.1  # its thread frees a step's last tensors after `backward` has returned
_LENGTH = 128
_STEPS_TO_SETTLE = 4  # a swapped model is observed, and its graphs are captured, in its first steps


class Work(NamedTuple):
    name: str
    peer: str
    ours: Callable[[], Step]
    stock: Callable[[], Step]
    calls: int | None = None  # in each timed turn, where they differ in cost


def _of_case(name: str, case: Case, peer: str) -> Work:
    ours = next(iter(case.ours.values()))
    return Work(name, peer, lambda: ours().step, lambda: {**case.peers, **case.equipped}[peer]().step)


class FineTuning(NamedTuple):
    """A step of a Hugging Face model, under bf16 autocast: forward and backward, or in inference forward alone."""

    family: str
    batch_size: int
    options: Mapping[str, bool] = {}  # of `ff.swap`. With `unpad` the batches are half full, and otherwise have no mask
    lora_dropout: float | None = None  # of rank-16 adapters on every linear layer, if there are any
    is_training: bool = True

    def work(self, name: str) -> Work:
        peer = "transformers" if self.lora_dropout is None else "transformers + PEFT"
        return Work(name, peer, partial(self._step, swapped=True), partial(self._step, swapped=False))

    def _step(self, swapped: bool) -> Step:
        with arithmetic.IntegerArithmetic():  # for buffers of positions
            model = self._model(swapped)
        inputs: dict[str, Tensor] = {"input_ids": torch.full((self.batch_size, _LENGTH), 3).cuda()}
        if self.family.startswith("ViT"):
            inputs = {"pixel_values": torch.empty(self.batch_size, 3, 224, 224, device="cuda")}
        elif self.options.get("unpad"):
            mask = torch.arange(_LENGTH) < torch.linspace(0, _LENGTH, self.batch_size + 1)[1:, None]
            inputs = {"input_ids": (3 * mask).cuda(), "attention_mask": mask.long().cuda()}

        def run() -> None:
            with torch.set_grad_enabled(self.is_training), torch.autocast("cuda", torch.bfloat16):
                logits = model(**inputs).logits
            if self.is_training:
                logits.sum().backward()
                model.zero_grad()

        step = _with_true_masks(run) if "attention_mask" in inputs else run
        for _ in range(_STEPS_TO_SETTLE):
            step()
        return step

    def _model(self, swapped: bool) -> nn.Module:
        from transformers.initialization import no_init_weights

        with no_init_weights():  # a truncated normal draws until its values fit, and the mock holds none
            model: Any = hf_models.build(self.family, SETTING)
        if self.family.startswith("ViT"):
            model.vit.embeddings.patch_embeddings.projection.forward = _patches  # a convolution would need cuDNN
        if self.lora_dropout is not None:
            import peft

            config = peft.LoraConfig(r=16, target_modules="all-linear", lora_dropout=self.lora_dropout)
            model = peft.get_peft_model(model, config)
        if swapped:
            ff.swap(model, check=False, **self.options)  # the mock computes nothing to compare
        return model.train(self.is_training)


def _with_true_masks(run: Step) -> Step:
    """The mock computes nothing. So run one step with its masks computed, and give later ones what that one read."""
    values: dict[tuple[str, torch.Size], object] = {}

    def remembering(name: str) -> Callable[[Tensor], object]:
        read = getattr(Tensor, name)
        return lambda x: values.setdefault((name, x.shape), read(x)) if x.is_cuda else read(x)

    readers = {name: remembering(name) for name in ("cpu", "__bool__")}

    def step() -> None:
        for name, reader in readers.items():  # `mock.patch` would show in the time
            setattr(Tensor, name, reader)
        try:
            run()
        finally:
            for name in readers:
                delattr(Tensor, name)  # which leaves its base class's

    with arithmetic.IntegerArithmetic():
        step()
    return step


def _patches(pixels: Tensor) -> Tensor:
    return pixels.view(-1, 768, 14, 14)


def _base_without_optimizer(ours: bool, batch_count: int) -> Step:
    """Forward and backward, on batches of shuffled sentences that fill 4,096 tokens on one side."""
    model = (ff.Transformer if ours else ff.reference.TorchTransformer)(sentences.BASE).cuda()
    pool = sentences.sentence_pairs(160 * batch_count + 160, sentences.NEWS_LENGTHS, sentences.BASE.vocab_size)

    def on_gpu(batch: list[sentences.Pair]) -> list[Any]:
        if ours:
            return [ff.Packed.from_sequences(side).to("cuda") for side in zip(*batch, strict=True)]
        return list(sentences.padded_batch(batch, SETTING.device)[:2])

    batches = itertools.cycle(list(map(on_gpu, sentences.cut_into_batches(pool, 4096)[:batch_count])))

    def run() -> None:
        source, target = next(batches)
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(source, target, target)
        loss.backward()
        model.zero_grad()

    return run


def works() -> Iterator[Work]:
    yield _of_case("`add_layer_norm` with dropout", norm.layer_norm_case(SETTING, 1024, 512, 0.1), "torch")
    yield _of_case("`attention`, length 48", attention.dense_case(SETTING, 32, 48, 64, causal=True), "SDPA flash")
    yield _of_case("`feed_forward` with dropout", ffn.case(SETTING, (1024, 512, 2048), "relu", 0.1), "torch")
    yield _of_case("`linear_cross_entropy`", loss.linear_case(SETTING, (4096, 512, 37_000), 0.1), "torch")
    layer = blocks.layer_case(SETTING, (8, 128, 512))
    yield _of_case("An encoder layer from the two blocks", layer, "nn.TransformerEncoderLayer")
    for batch_count, calls, name in (1, None, "one batch"), (25 * (_ROUNDS + 1), 25, "a new batch at each step"):
        ours, stock = (partial(_base_without_optimizer, is_ours, batch_count) for is_ours in (True, False))
        yield Work(f"Transformer-base, 4,096 shuffled tokens, {name}", "nn.Transformer", ours, stock, calls)
    for tokens in 4096, 25_000:
        case = step.case(SETTING, 1, tokens, torch.bfloat16, 0.0)
        for peer in "nn.Transformer", "nn.Transformer + our loss":
            yield _of_case(f"Transformer-base step with AdamW, {tokens:,} tokens", case, peer)
    for family in "BERT-base", "ViT-base", "Llama, width 2048":
        yield FineTuning(family, 16).work(f"Swapped {family}, batch 16")
    unpad = {"unpad": True}
    yield FineTuning("BERT-base", 32, unpad).work("Unpadded BERT-base, 32 x 128")
    yield FineTuning("BERT-base", 8, unpad, is_training=False).work("Unpadded BERT-base, 8 x 128, inference")
    yield FineTuning("BERT-base", 32, unpad, 0.0).work("Unpadded BERT-base with LoRA, 32 x 128")
    yield FineTuning("BERT-base", 32, unpad, 0.05).work("Unpadded BERT-base with LoRA and its dropout, 32 x 128")
    for family in "BERT-base", "ModernBERT-base":
        yield FineTuning(family, 32, unpad | {"cuda_graph": True}).work(f"Graphed {family}, 32 x 128")


def _counted(run: Step) -> driver.Counts:
    before = driver.counts()
    run()
    return driver.counts() - before


def _peak_bytes(run: Step) -> int:
    time.sleep(_SECONDS_FOR_AUTOGRAD_TO_LET_GO)  # or the last step's tensors would count as alive before this one
    return peak_memory(run, SETTING.device)


def _bytes_held_by_graphs() -> int:
    """A CUDA graph keeps its activations' memory between steps, so a step's peak does not show it."""
    gc.collect()
    torch.cuda.empty_cache()
    return sum(each["total_size"] for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"]))


def _cpu_seconds(run: Step, calls: int) -> float:
    """Of the whole process, since backward runs in autograd's thread."""
    start = time.process_time()
    for _ in range(calls):
        run()
    return (time.process_time() - start) / calls


def _all_indices(mask: Tensor) -> Tensor:
    """In the place of `nonzero`, by which the loss finds the tokens that have a label: the mock holds no labels."""
    if mask.is_cpu:
        return torch.nonzero(mask)
    torch.cuda.current_stream().synchronize()
    return torch.arange(len(mask), device=mask.device)[:, None]


@mock.patch.object(Tensor, "nonzero", _all_indices)
def count(work: Work, rounds: int = _ROUNDS) -> dict[str, Any]:
    """Forward and backward. A host time is the best of several rounds, taken in turn."""
    steps = {}
    sides = {}
    for side, build in ("ours", work.ours), ("stock", work.stock):
        held_by_other_graphs = _bytes_held_by_graphs()
        run = steps[side] = build()
        run()  # compiles
        peak_bytes = _peak_bytes(run) + _bytes_held_by_graphs() - held_by_other_graphs
        run()  # refills the allocator's cache
        counts = _counted(run)
        sides[side] = {"launches": counts.launches, "syncs": counts.syncs, "peak_bytes": peak_bytes}
    calls = work.calls or 1 + int(_SECONDS_PER_TURN / _cpu_seconds(steps["stock"], 1))
    turns = [{side: _cpu_seconds(run, calls) for side, run in steps.items()} for _ in range(rounds)]
    times = {side: {"host_us": round(1e6 * min(turn[side] for turn in turns))} for side in steps}
    return {"work": work.name, "peer": work.peer} | {side: sides[side] | times[side] for side in steps}


def count_decoding(num_beams: int) -> dict[str, Any]:
    """A search reads values, so this computes them, on Transformer-base's layers made narrow, and takes no time."""
    from fusedformer.training.export.to_transformers import stock_model

    sizes = {"vocab_size": 64, "d_model": 64, "num_heads": 1, "d_ff": 64, "num_encoder_layers": 1}
    model = ff.Transformer(dataclasses.replace(sentences.BASE, norm_first=True, **sizes)).eval()  # type: ignore[arg-type]

    def per_token(model: Any, **options: Any) -> dict[str, float]:
        source = torch.full((2, 4), 3, device="cuda")
        generate = partial(model.to("cuda", torch.bfloat16).generate, source, num_beams=num_beams, **options)
        _, short, long = (_counted(partial(generate, min_new_tokens=n, max_new_tokens=n)) for n in (2, 2, 4))
        return {"launches": (long - short).launches / 2}

    with arithmetic.computing():
        stock = per_token(stock_model(model))
        ours = per_token(model, cuda_graph=False)
    search = "greedy search" if num_beams == 1 else f"beam {num_beams}"
    return {"work": f"A token of {search}, 6 layers", "peer": "transformers", "ours": ours, "stock": stock}


if __name__ == "__main__":
    chosen = sys.argv[1:]  # parts of the names of the rows to count; by default, all
    rows = [count(work) for work in works() if not chosen or any(part in work.name for part in chosen)]
    json.dump(rows if chosen else [*rows, count_decoding(1), count_decoding(4)], sys.stdout)
