"""Cross-entropy with and without its linear layer, forward and backward, and the beam step."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from bench.case import OURS, Case, Contender, Function, Setting, forward_backward
from bench.peers import on_onednn


def _pair(x: Tensor, weight: Tensor, target: Tensor, label_smoothing: float) -> Tensor:
    return F.cross_entropy(F.linear(x, weight), target, label_smoothing=label_smoothing)


def _torch_chunked(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """It chunks only when given options, and with no label smoothing. torch 2.11 lacks it."""
    nn: Any = torch.nn
    return nn.functional.linear_cross_entropy(x, weight, target, options=nn.LinearCrossEntropyOptions())


def _liger(x: Tensor, weight: Tensor, target: Tensor, label_smoothing: float) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(x, weight, target, label_smoothing=label_smoothing)


def _quack_linear(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    return chunked_linear_cross_entropy(x, weight, target)


def _quack(logits: Tensor, target: Tensor) -> Tensor:
    import quack

    return quack.cross_entropy(logits, target)


def linear_case(setting: Setting, sizes: tuple[int, int, int], smoothing: float, autocast: bool = False) -> Case:
    tokens, width, classes = sizes

    def inputs() -> list[Tensor]:
        layer = setting.randn(tokens, width), setting.randn(classes, width, scale=width**-0.5)
        floats = [tensor.detach().float().requires_grad_() if autocast else tensor for tensor in layer]
        return [*floats, torch.randint(classes, (tokens,), device=setting.device)]

    def contenders(functions: dict[str, Function]) -> dict[str, Contender]:
        cast = torch.autocast(setting.device.type, torch.bfloat16, autocast)
        return forward_backward({name: cast(function) for name, function in functions.items()}, inputs)

    functions = setting.eager_and_compiled("torch", partial(_pair, label_smoothing=smoothing))
    if not smoothing:
        functions |= {"torch, chunked": _torch_chunked} | ({"QuACK": _quack_linear} if setting.on_gpu else {})
    if setting.on_gpu:
        functions["Liger"] = partial(_liger, label_smoothing=smoothing)
    peers = contenders(functions)
    return Case(
        f"loss/linear/{tokens}x{width}x{classes}/smoothing {smoothing}" + ("/bf16 autocast" if autocast else ""),
        contenders({OURS: partial(ff.linear_cross_entropy, label_smoothing=smoothing)}),
        peers,
        equipped={} if autocast else on_onednn(setting, {"torch": peers["torch"]}),
        flops=6 * tokens * width * classes,
        dtype=torch.bfloat16 if autocast else None,
        graphable=True,
    )


def _logits_case(setting: Setting, tokens: int, classes: int) -> Case:
    def inputs() -> list[Tensor]:
        return [setting.randn(tokens, classes), torch.randint(classes, (tokens,), device=setting.device)]

    peers = setting.eager_and_compiled("torch", F.cross_entropy) | ({"QuACK": _quack} if setting.on_gpu else {})
    return Case(
        f"loss/logits/{tokens}x{classes}",
        forward_backward({OURS: ff.cross_entropy}, inputs),
        forward_backward(peers, inputs),
        bytes=3 * tokens * classes * setting.dtype.itemsize,
        graphable=True,
    )


def _beam_case(setting: Setting, sentences: int, beams: int, vocabulary: int) -> Case:
    def plain(logits: Tensor, beam_scores: Tensor, k: int) -> tuple[Tensor, ...]:
        scores, index = (logits.log_softmax(2, torch.float32) + beam_scores[:, :, None]).flatten(1).topk(k)
        return scores, index // vocabulary, index % vocabulary

    def scores_of(step: Function) -> Callable[..., Tensor]:
        return lambda *inputs: step(*inputs, 2 * beams)[0]

    def inputs() -> list[Tensor]:
        return [setting.randn(sentences, beams, vocabulary).detach(), setting.randn(sentences, beams).detach().float()]

    peers = setting.eager_and_compiled("torch", plain)
    return Case(
        f"beam step/{sentences}x{beams}x{vocabulary}",
        forward_backward({OURS: scores_of(ff.beam_step)}, inputs),
        forward_backward({name: scores_of(step) for name, step in peers.items()}, inputs),
        bytes=sentences * beams * vocabulary * setting.dtype.itemsize,
        graphable=True,
    )


def cases(setting: Setting) -> Iterator[Case]:
    usual, *others = setting.pick(
        gpu=[(25_000, 512, 37_000), (1024, 512, 37_000), (16_381, 768, 50_257)],
        cpu=[(2048, 128, 8000), (333, 200, 5003)],
        quick=[(64, 32, 1000)],
    )
    yield linear_case(setting, usual, 0.1, autocast=True)
    for sizes in usual, *others:
        yield linear_case(setting, sizes, 0.0)
    tokens, _, classes = usual
    yield _logits_case(setting, min(tokens, 8192), classes)
    for sentences in 1, setting.pick(gpu=64, cpu=64, quick=4):
        yield _beam_case(setting, sentences, 4, classes)
