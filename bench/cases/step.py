"""Training steps of the whole model (forward, loss, backward, clipping, AdamW) beside `nn.Transformer`.

A timed unit is a few steps, on batches of short, middling and long sentences.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedformer as ff
from bench import sentences
from bench.case import OURS, Case, Setting, Step
from bench.sentences import Pair

_STEPS = 4
_POOL = 25  # sorting sees this many times the sentences that are timed, as it would see a corpus
_RATE, _SMOOTHING = 1e-6, 0.1


class Work(NamedTuple):
    config: ff.TransformerConfig
    device: torch.device
    autocast: torch.dtype | None
    batches: list[list[Pair]]

    def model(self) -> ff.Transformer:
        return ff.Transformer(self.config).to(self.device)

    def shuffled(self) -> "Work":
        pairs = [pair for batch in self.batches for pair in batch]
        return self._replace(batches=[pairs[start::_STEPS] for start in range(_STEPS)])


def _bucketed(tokens: int, lengths: tuple[float, float], vocab_size: int) -> list[list[Pair]]:
    """Batches of at most `tokens` a side, cut from a pool sorted by length, at evenly spread ranks."""
    pool = sentences.sentence_pairs(int(_POOL * _STEPS * tokens / lengths[0]), lengths, vocab_size)
    batches: list[list[Pair]] = [[]]
    room = [tokens, tokens]
    for pair in sorted(pool, key=lambda pair: (len(pair[1]), len(pair[0]))):
        if any(len(side) > left for side, left in zip(pair, room, strict=True)):
            batches.append([])
            room = [tokens, tokens]
        batches[-1].append(pair)
        room = [left - len(side) for side, left in zip(pair, room, strict=True)]
    return [batches[(2 * index + 1) * len(batches) // (2 * _STEPS)] for index in range(_STEPS)]


def _over(batches: Sequence[Sequence[Any]], step: Callable[..., Tensor]) -> Step:
    return lambda: torch.stack([step(*batch) for batch in batches]).mean()


def _eager_steps(work: Work, model: Any, optimizer: torch.optim.Optimizer, clip: bool) -> Step:
    def step(*batch: Tensor) -> Tensor:
        with torch.autocast(work.device.type, torch.bfloat16, work.autocast is not None):
            loss = model(*batch, label_smoothing=_SMOOTHING)
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return _over([sentences.padded_batch(batch, work.device) for batch in work.batches], step)


def _ours_padded(work: Work) -> Step:
    model = work.model()
    return _eager_steps(work, model, ff.optim.AdamW(model.parameters(), _RATE, max_grad_norm=1.0), clip=False)


def _ours_graphed(work: Work) -> Step:
    model = work.model()
    batches = [[ff.Packed.from_padded(ids, 0) for ids in sentences.padded_batch(b, work.device)] for b in work.batches]
    sizes = [(len(packed.values), packed.batch_size, packed.max_length) for batch in batches for packed in batch]
    capacity = ff.Capacity(*map(max, zip(*sizes, strict=True)))
    optimizer = ff.optim.AdamW(model.parameters(), _RATE, max_grad_norm=1.0)
    return _over(
        batches, ff.GraphedStep(model, optimizer, capacity, autocast=work.autocast, label_smoothing=_SMOOTHING)
    )


def _torch(work: Work, compiled: bool = False) -> Step:
    weights = work.model().state_dict()
    model = ff.reference.TorchTransformer(work.config).to(work.device)
    model.load_state_dict(model.renamed(weights))
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, fused=True)
    return _eager_steps(work, torch.compile(model, dynamic=True) if compiled else model, optimizer, clip=True)


def _torch_with_math_attention(work: Work, compiled: bool = False) -> Step:
    return sdpa_kernel(SDPBackend.MATH)(_torch(work, compiled))


def _case(setting: Setting, tokens: int, dtype: torch.dtype, inner_dropout: float) -> Case:
    config = setting.pick(gpu=sentences.BASE, cpu=sentences.SMALL, quick=sentences.TINY)
    config = dataclasses.replace(config, attention_dropout=inner_dropout, activation_dropout=inner_dropout)
    lengths = sentences.NEWS_LENGTHS if setting.on_gpu else sentences.MULTI30K_LENGTHS

    def prepare(contender: Callable[[Work], Step]) -> Step:
        autocast = None if dtype == torch.float32 else dtype
        return contender(Work(config, setting.device, autocast, _bucketed(tokens, lengths, config.vocab_size)))

    contenders: dict[str, Callable[..., Step]] = {
        OURS: _ours_padded,
        "nn.Transformer, bucketed": _torch,
        "nn.Transformer, shuffled": lambda work: _torch(work.shuffled()),
    }
    if setting.on_gpu:
        contenders[f"{OURS}, graphed"] = _ours_graphed
    eager = "nn.Transformer, bucketed"
    if not (setting.on_gpu or inner_dropout):  # with no dropout torch picks a CPU kernel that is slow on short lengths
        eager += ", SDPA math"
        contenders[eager] = _torch_with_math_attention
    if not setting.quick:  # only one: a second would reuse the first one's graph, whatever backend is pinned
        contenders[f"{eager}, compiled"] = partial(contenders[eager], compiled=True)
    dropouts = "all dropouts" if inner_dropout else "residual dropout"
    return Case(
        f"step/{_STEPS}x{tokens} tokens/{str(dtype).removeprefix('torch.')}/{dropouts}",
        {name: partial(prepare, contender) for name, contender in contenders.items()},
        target=2.0 if setting.on_gpu and tokens < 25_000 else 1.5,
        random=True,
        dtype=dtype,
    )


def cases(setting: Setting) -> Iterator[Case]:
    fp32, bf16 = torch.float32, torch.bfloat16
    sizes = setting.pick(gpu=[(4096, bf16), (25_000, bf16)], cpu=[(2000, fp32), (2000, bf16)], quick=[(200, fp32)])
    for tokens, dtype in sizes:
        for inner_dropout in (0.0, 0.1):
            yield _case(setting, tokens, dtype, inner_dropout)
