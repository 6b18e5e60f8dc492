"""The two fused blocks as one encoder layer, RoPE, and the embedding, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedformer as ff
from bench import agreement
from bench.case import OURS, Case, Contender, Setting, Trial, forward_backward
from bench.peers import on_onednn, without_dropout

_DROPOUT = 0.1

Change = Callable[[nn.TransformerEncoderLayer], Callable[[Tensor], Tensor]]


def _by_blocks(layer: nn.TransformerEncoderLayer) -> Callable[[Tensor], Tensor]:
    """Returns what a user would write with the layer's parameters."""
    attention = layer.self_attn
    qkv = ff.Linear(attention.in_proj_weight, attention.in_proj_bias)
    out = ff.Linear(attention.out_proj.weight, attention.out_proj.bias)

    def forward(x: Tensor) -> Tensor:
        rate = _DROPOUT if layer.training else 0.0
        x = ff.attention_block(
            x, qkv, out, num_heads=attention.num_heads, attention_dropout_p=rate, dropout_p=rate, post_norm=layer.norm1
        )
        return ff.feed_forward_block(
            x,
            layer.linear1,
            layer.linear2,
            activation="gelu",
            activation_dropout_p=rate,
            dropout_p=rate,
            post_norm=layer.norm2,
        )

    return forward


def _swapped(layer: nn.Module) -> nn.Module:
    ff.swap(layer)
    return layer


def _layer_trial(setting: Setting, size: tuple[int, int, int], change: Change) -> Trial:
    """On a GPU, fp32 weights under bf16 autocast."""
    width = size[-1]
    layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, _DROPOUT, "gelu", batch_first=True)
    x, upstream = torch.randn(2, *size).to(setting.device)
    forward = change(layer.to(setting.device))
    leaves = [x.requires_grad_(), *layer.parameters()]

    def step() -> list[Tensor]:
        with torch.autocast(setting.device.type, torch.bfloat16, setting.on_gpu):
            out = forward(x)
        return [out.detach(), *torch.autograd.grad(out, leaves, upstream.to(out.dtype))]

    def results() -> list[Tensor]:
        step()
        with without_dropout(layer):
            return step()

    return Trial(step, results)


def layer_case(setting: Setting, size: tuple[int, int, int]) -> Case:
    def contenders(changes: dict[str, Change]) -> dict[str, Contender]:
        return {name: partial(_layer_trial, setting, size, change) for name, change in changes.items()}

    stock: dict[str, Change] = {"nn.TransformerEncoderLayer": lambda layer: layer}
    peers = contenders(stock if setting.quick else stock | {"the same, compiled": torch.compile})
    return Case(
        f"encoder layer/{'x'.join(map(str, size))}",
        contenders({f"{OURS}, blocks": _by_blocks, f"{OURS}, swap": _swapped}),
        peers,
        on_onednn(setting, peers),
        overhead=[] if setting.on_gpu else [f"{OURS}, swap"],
        graphable=True,
    )


def _rope_case(setting: Setting, batch: int, length: int) -> Case:
    """Llama's, with 32 query heads and 8 key heads of 64."""
    angles = torch.outer(torch.arange(length), 10_000 ** -torch.arange(0, 1, 1 / 32))
    cos, sin = (table.to(setting.device, setting.dtype) for table in (angles.cos(), angles.sin()))
    both_cos = cos.repeat(1, 2)
    both_sin = sin.repeat(1, 2)

    def inputs() -> list[Tensor]:
        return [setting.randn(batch, length, heads, 64).detach().transpose(1, 2).requires_grad_() for heads in (32, 8)]

    def stock(*heads: Tensor) -> list[Tensor]:
        return [x * both_cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * both_sin for x in heads]

    return Case(
        f"RoPE/{batch}x{length}",
        forward_backward({OURS: lambda q, k: ff.rope(q, k, cos, sin)}, inputs),
        forward_backward(setting.eager_and_compiled("torch", stock), inputs),
        bytes=4 * batch * length * 40 * 64 * setting.dtype.itemsize,
        graphable=True,
    )


def _embedding_case(setting: Setting, batch: int, length: int, vocabulary: int, width: int) -> Case:
    """With scale, learned positions and dropout. Ids follow Zipf's law, as text does."""

    def inputs() -> list[Tensor]:
        ids = (vocabulary ** torch.rand(batch, length)).long() - 1
        return [ids.to(setting.device), setting.randn(vocabulary, width), setting.randn(length, width)]

    def ours(ids: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
        return ff.embed(ids, weight, scale=2.0, position_table=positions, dropout_p=_DROPOUT)

    def stock(ids: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
        return F.dropout(F.embedding(ids, weight) * 2.0 + positions, _DROPOUT)

    return Case(
        f"embedding/{batch}x{length} of {vocabulary}x{width}",
        forward_backward({OURS: ours}, inputs),
        forward_backward(setting.eager_and_compiled("torch", stock), inputs),
        error=agreement.magnitude_error,
        graphable=True,
    )


def cases(setting: Setting) -> Iterator[Case]:
    for size in setting.pick(gpu=[(8, 100, 512), (32, 512, 768)], cpu=[(16, 50, 256)], quick=[(2, 9, 64)]):
        yield layer_case(setting, size)
    yield _rope_case(setting, *setting.pick(gpu=(8, 1024), cpu=(2, 256), quick=(1, 4)))
    yield _embedding_case(
        setting, *setting.pick(gpu=(64, 256, 37_000, 512), cpu=(64, 32, 8000, 128), quick=(4, 16, 50, 64))
    )
