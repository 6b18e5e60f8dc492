"""Cross-entropy with and without its linear layer, forward and backward, and the beam step."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from bench.case import OURS, Case, Setting, forward_backward

SMOOTHING = 0.1


def _ours(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return ff.linear_cross_entropy(x, weight, target, label_smoothing=SMOOTHING)


def _pair(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight), target, label_smoothing=SMOOTHING)


def _torch_fused(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    functional: Any = F  # torch 2.11 lacks it
    return functional.linear_cross_entropy(x, weight, target, label_smoothing=SMOOTHING)


def _liger(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(x, weight, target, label_smoothing=SMOOTHING)


def _linear_case(setting: Setting, sizes: tuple[int, int, int], autocast: bool) -> Case:
    tokens, width, classes = sizes

    def inputs() -> list[Tensor]:
        layer = setting.randn(tokens, width), setting.randn(classes, width, scale=width**-0.5)
        floats = [tensor.detach().float().requires_grad_() if autocast else tensor for tensor in layer]
        return [*floats, torch.randint(classes, (tokens,), device=setting.device)]

    functions = {OURS: _ours, **setting.eager_and_compiled("torch", _pair), "torch, fused": _torch_fused}
    functions |= {"Liger": _liger} if setting.on_gpu else {}
    return Case(
        f"loss/linear/{tokens}x{width}x{classes}" + "/bf16 autocast" * autocast,
        forward_backward(functions, inputs, lambda: torch.autocast(setting.device.type, torch.bfloat16, autocast)),
        target=1.2 if setting.on_gpu else 1.3,
        flops=6 * tokens * width * classes,
        graphable=True,
        dtype=torch.bfloat16 if autocast else None,
    )


def _logits_case(setting: Setting, tokens: int, classes: int) -> Case:
    return Case(
        f"loss/logits/{tokens}x{classes}",
        forward_backward(
            {OURS: ff.cross_entropy, **setting.eager_and_compiled("torch", F.cross_entropy)},
            lambda: [setting.randn(tokens, classes), torch.randint(classes, (tokens,), device=setting.device)],
        ),
        target=None if setting.on_gpu else 0.95,
        bytes=3 * tokens * classes * setting.dtype.itemsize,
        graphable=True,
    )


def _beam_case(setting: Setting, sentences: int, beams: int, vocabulary: int) -> Case:
    def plain(logits: Tensor, beam_scores: Tensor, k: int) -> tuple[Tensor, ...]:
        scores, index = (logits.log_softmax(2, torch.float32) + beam_scores[:, :, None]).flatten(1).topk(k)
        return scores, index // vocabulary, index % vocabulary

    def scores_of(step: Callable[..., tuple[Tensor, ...]]) -> Callable[..., Tensor]:
        return lambda *inputs: step(*inputs, 2 * beams)[0]

    steps = {OURS: ff.beam_step, **setting.eager_and_compiled("torch", plain)}
    return Case(
        f"beam step/{sentences}x{beams}x{vocabulary}",
        forward_backward(
            {name: scores_of(step) for name, step in steps.items()},
            lambda: [
                setting.randn(sentences, beams, vocabulary).detach(),
                setting.randn(sentences, beams).detach().float(),
            ],
        ),
        target=None if setting.on_gpu else 0.95,
        bytes=sentences * beams * vocabulary * setting.dtype.itemsize,
        graphable=True,
    )


def cases(setting: Setting) -> Iterator[Case]:
    tokens, width, classes = setting.pick(gpu=(25_000, 512, 37_000), cpu=(2048, 128, 8000), quick=(512, 32, 1000))
    for autocast in False, True:
        yield _linear_case(setting, (tokens, width, classes), autocast)
    for other in setting.pick(gpu=[(1024, 512, 37_000), (16_381, 768, 50_257)], cpu=[(333, 200, 5003)], quick=[]):
        yield _linear_case(setting, other, autocast=False)
    yield _logits_case(setting, tokens, classes)
    for sentences in 1, 64:
        yield _beam_case(setting, sentences, 4, classes)
