"""Clipping the global norm and one step of AdamW, on a Transformer's fp32 parameters."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import fusedformer as ff
from bench.case import OURS, Case, Setting, Trial


def _shapes(layers: int, width: int, hidden: int, vocabulary: int) -> list[tuple[int, ...]]:
    attention = [(3 * width, width), (3 * width,), (width, width), (width,), (width,), (width,)]
    feed_forward = [(hidden, width), (hidden,), (width, hidden), (width,), (width,), (width,)]
    return [(vocabulary, width), *layers * (3 * attention + 2 * feed_forward)]


def _prepare(shapes: list[tuple[int, ...]], setting: Setting, peer: str | None) -> Trial:
    params = [torch.zeros(shape, device=setting.device, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    if peer is None:
        optimizer: torch.optim.AdamW = ff.optim.AdamW(params, max_grad_norm=1.0)
    else:
        optimizer = torch.optim.AdamW(
            params, fused=peer == "fused", foreach=peer == "foreach", capturable=setting.on_gpu
        )

    def step() -> list[Tensor]:
        if peer is not None:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        return params

    return Trial(step, step)


def cases(setting: Setting) -> Iterator[Case]:
    shapes = _shapes(*setting.pick(gpu=(6, 512, 2048, 37_000), cpu=(4, 128, 256, 8000), quick=(1, 32, 64, 1000)))
    elements = sum(torch.Size(shape).numel() for shape in shapes)
    yield Case(
        f"optimizer/AdamW with clipping/{len(shapes)} tensors, {elements / 1e6:.1f}M elements",
        {OURS: partial(_prepare, shapes, setting, None)},
        {f"torch, {kind}": partial(_prepare, shapes, setting, kind) for kind in ("fused", "foreach")},
        bytes=8 * 4 * elements,
        graphable=True,
    )
