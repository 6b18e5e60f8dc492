"""Training steps of the whole model (forward, loss, backward, clipping, AdamW) beside `nn.Transformer`.

A timed unit is a few steps, on batches that range from short sentences to long.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedformer as ff
from bench import agreement, sentences
from bench.case import OURS, Case, Contender, Setting, Step, Trial, within
from bench.peers import compile_layers, on_mkl, on_onednn, without_dropout
from bench.sentences import Pair

_POOL = 25  # sorting sees this many times the sentences that are timed, as it would see a corpus
_LEARNING_RATE = 1e-6
_SMOOTHING = 0.1


class Work(NamedTuple):
    config: ff.TransformerConfig
    device: torch.device
    autocast: torch.dtype | None
    batches: list[list[Pair]]

    def model(self) -> ff.Transformer:
        with self.device:
            return ff.Transformer(self.config)

    def stock_model(self) -> ff.reference.TorchTransformer:
        with self.device:
            return ff.reference.TorchTransformer(self.config)

    def padded(self) -> list[tuple[Tensor, ...]]:
        return [sentences.padded_batch(batch, torch.device("cpu")) for batch in self.batches]

    def shuffled(self) -> "Work":
        pairs = [pair for batch in self.batches for pair in batch]
        return self._replace(batches=[pairs[start :: len(self.batches)] for start in range(len(self.batches))])


@functools.cache
def _bucketed(steps: int, tokens: int, lengths: tuple[float, float], vocab_size: int) -> list[list[Pair]]:
    """Returns batches of at most `tokens` a side, cut from a pool sorted by length, at evenly spread ranks."""
    pool = sentences.sentence_pairs(int(_POOL * steps * tokens / lengths[0]), lengths, vocab_size)
    batches = sentences.cut_into_batches(sorted(pool, key=lambda pair: (len(pair[1]), len(pair[0]))), tokens)
    return [batches[(2 * index + 1) * len(batches) // (2 * steps)] for index in range(steps)]


def _trial(
    work: Work,
    model: torch.nn.Module,
    batches: Sequence[Sequence[Tensor | ff.Packed]],
    loss_of: Callable[..., Tensor],
    update: Step,
    gradients: Callable[[], Mapping[str, Tensor]],
) -> Trial:
    def backward(batch: Sequence[Tensor | ff.Packed]) -> Tensor:
        with torch.autocast(work.device.type, torch.bfloat16, work.autocast is not None):
            loss = loss_of(*batch)
        loss.backward()
        return loss.detach()

    def steps() -> list[Tensor]:
        losses = []
        for batch in batches:
            losses.append(backward(batch))
            update()
            model.zero_grad()
        return losses

    def results() -> list[Tensor]:
        with without_dropout(model):
            backward(batches[0])
        sample = torch.cat([agreement.sample(gradient, 1024) for _, gradient in sorted(gradients().items())])
        model.zero_grad()
        return [sample, torch.stack(steps()).mean()]

    return Trial(steps, results)


def _gradients(model: torch.nn.Module) -> dict[str, Tensor]:
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def _ours(work: Work) -> Trial:
    model = work.model()
    rename = work._replace(device=torch.device("meta")).stock_model().renamed
    optimizer = ff.optim.AdamW(model.parameters(), _LEARNING_RATE, max_grad_norm=1.0)
    batches = [[ff.Packed.from_padded(ids, 0).to(work.device) for ids in batch] for batch in work.padded()]

    def graphed() -> Step:
        sizes = [(len(packed.values), packed.batch_size, packed.max_length) for batch in batches for packed in batch]
        capacity = ff.Capacity(*map(max, zip(*sizes, strict=True)))
        step = ff.GraphedStep(model, optimizer, capacity, autocast=work.autocast, label_smoothing=_SMOOTHING)
        return lambda: [step(*batch) for batch in batches]

    def gradients() -> Mapping[str, Tensor]:
        return rename(_gradients(model))

    trial = _trial(work, model, batches, partial(model, label_smoothing=_SMOOTHING), optimizer.step, gradients)
    return trial._replace(graphed=graphed)


def _stock_loss(hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight), labels, **options)


def _stock(work: Work, compiled: bool = False, our_loss: bool = False) -> Trial:
    weights = work.model().state_dict()
    model = work.stock_model()
    model.load_state_dict(model.renamed(weights))
    parameters = dict(model.named_parameters())
    optimizer = torch.optim.AdamW(
        parameters.values(), _LEARNING_RATE, fused=True, capturable=work.device.type == "cuda"
    )
    head: Callable[..., Tensor] = ff.linear_cross_entropy if our_loss else _stock_loss
    if compiled:
        compile_layers(model)
        head = head if our_loss else torch.compile(head, dynamic=True)

    def loss_of(source: Tensor, decoder_input: Tensor, labels: Tensor) -> Tensor:
        hidden = model.hidden_states(source, decoder_input).flatten(0, 1)
        return head(hidden, model.embedding.weight, labels.flatten(), ignore_index=0, label_smoothing=_SMOOTHING)

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0)
        optimizer.step()

    batches = [[ids.to(work.device) for ids in batch] for batch in work.padded()]
    return _trial(work, model, batches, loss_of, update, partial(_gradients, model))


def case(setting: Setting, steps: int, tokens: int, dtype: torch.dtype, inner_dropout: float) -> Case:
    config = setting.pick(gpu=sentences.BASE, cpu=sentences.SMALL, quick=sentences.TINY)
    config = dataclasses.replace(config, attention_dropout=inner_dropout, activation_dropout=inner_dropout)
    lengths = sentences.NEWS_LENGTHS if setting.on_gpu else sentences.MULTI30K_LENGTHS

    def work() -> Work:
        autocast = None if dtype == torch.float32 else dtype
        return Work(config, setting.device, autocast, _bucketed(steps, tokens, lengths, config.vocab_size))

    # On short sentences these two may beat the kernels that torch would pick.
    pinned = SDPBackend.EFFICIENT_ATTENTION if setting.on_gpu else SDPBackend.MATH
    pinned_name = f"nn.Transformer, SDPA {'efficient' if setting.on_gpu else 'math'}"

    def stock(**options: bool) -> Contender:
        return within(partial(sdpa_kernel, pinned), lambda: _stock(work(), **options))

    ours: dict[str, Contender] = {OURS: lambda: _ours(work())}
    peers: dict[str, Contender] = {"nn.Transformer": lambda: _stock(work()), pinned_name: stock()}
    compiled = {} if setting.quick else {f"{pinned_name}, compiled": stock(compiled=True)}
    equipped: dict[str, Contender] = {"nn.Transformer + our loss": lambda: _stock(work(), our_loss=True)}
    equipped |= {f"{name} + our loss": stock(compiled=True, our_loss=True) for name in compiled}
    aside: dict[str, Contender] = {}
    if dtype == torch.float32:
        equipped |= on_onednn(setting, {f"{pinned_name} + our loss": stock(our_loss=True)})
        aside |= on_mkl(setting, ours)
    if tokens <= 4096 and not (setting.quick or inner_dropout):
        aside["nn.Transformer, on shuffled batches"] = lambda: _stock(work().shuffled())
    dropouts = "all dropouts" if inner_dropout else "residual dropout"
    return Case(
        f"training step/{steps}x{tokens} tokens/{str(dtype).removeprefix('torch.')}/{dropouts}",
        ours,
        peers | compiled,
        equipped,
        aside,
        dtype=dtype,
        tolerance=0.05 if dtype == torch.float32 and not setting.quick else 0.15,  # in bf16, roundings flip some ReLUs
        graphable=True,
    )


def cases(setting: Setting) -> Iterator[Case]:
    fp32 = torch.float32
    bf16 = torch.bfloat16
    for size in setting.pick(
        gpu=[(4, 4096, bf16, 0.0), (4, 4096, bf16, 0.1), (4, 25_000, bf16, 0.0)],
        cpu=[(2, 2000, fp32, 0.0), (2, 2000, bf16, 0.0), (2, 2000, bf16, 0.1)],
        quick=[(1, 40, fp32, 0.0)],
    ):
        yield case(setting, *size)
