"""Attention on padded batches, forward and backward: dense, causal, and with a learned bias. Also decoding."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fusedformer as ff
from bench.attention_peers import own_kernels, require_no_dropout, sdpa_backends
from bench.case import OURS, Case, Setting, forward_backward

HEADS = 8


def _dense_case(setting: Setting, tokens: int, length: int, size: int, causal: bool) -> Case:
    shape = tokens // length, HEADS, length, size

    def inputs() -> list[Tensor]:
        return [setting.randn(*shape) for _ in "qkv"]

    backends = sdpa_backends(setting, with_math=not setting.on_gpu)
    return Case(
        f"attention/{'causal' if causal else 'dense'}/{'x'.join(map(str, shape))}",
        forward_backward({OURS: partial(ff.attention, causal=causal)}, inputs, own_kernels(setting))
        | forward_backward({name: partial(sdpa, is_causal=causal) for name, sdpa in backends.items()}, inputs),
        target=1.0 if setting.on_gpu else 0.95,
        flops=14 * math.prod(shape) * length // (1 + causal),
        graphable=True,
    )


def _biased_case(setting: Setting, batch: int, length: int, rate: float) -> Case:
    """A [H, L, L] bias as T5 has it, on sequences of between half and all of the padded length."""
    lengths = torch.linspace(length // 2, length, batch, device=setting.device).long()
    key_mask = torch.arange(length, device=setting.device) < lengths[:, None]

    def by_sdpa(sdpa: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return sdpa(q, k, v, torch.where(key_mask[:, None, None], bias, -math.inf), rate)

    @functools.cache
    def flex() -> Callable[..., Any]:
        blocks = create_block_mask(lambda b, h, row, col: col < lengths[b], batch, None, length, length, setting.device)
        return partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)

    def by_flex(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        require_no_dropout(rate)
        return flex()(q, k, v, lambda score, b, h, row, col: score + bias[h, row, col])

    functions: dict[str, Any] = {
        OURS: lambda q, k, v, bias: ff.attention(q, k, v, bias=bias, key_mask=key_mask, dropout_p=rate),
        **{name: partial(by_sdpa, sdpa) for name, sdpa in sdpa_backends(setting).items()},
    }
    if setting.on_gpu and not setting.quick:
        functions["FlexAttention"] = by_flex
    shapes = [(batch, HEADS, length, 64)] * 3 + [(HEADS, length, length)]
    return Case(
        f"attention/biased/{batch}x{HEADS}x{length}x64/dropout {rate}",
        forward_backward(functions, lambda: [setting.randn(*shape) for shape in shapes]),
        target=2.0 if setting.on_gpu else 0.95,
        flops=14 * HEADS * 64 * length * int(lengths.sum()),
        random=rate > 0,
        graphable=True,
    )


def _decode_case(setting: Setting, batch: int, capacity: int) -> Case:
    """Four query heads per key head, on a cache that is between half full and full."""
    lengths = torch.linspace(capacity // 2, capacity, batch, device=setting.device).int()
    used = torch.arange(capacity, device=setting.device) < lengths.view(-1, 1, 1, 1)
    shapes = [(batch, 4 * HEADS, 1, 64), (batch, HEADS, capacity, 64), (batch, HEADS, capacity, 64)]
    functions = {
        OURS: partial(ff.decode_attention, lengths=lengths),
        "SDPA": partial(F.scaled_dot_product_attention, attn_mask=used, enable_gqa=True),
        "SDPA, a group as rows": lambda q, k, v: F.scaled_dot_product_attention(
            q.view(batch, HEADS, 4, 64), k, v, used
        ).reshape(q.shape),
    }
    return Case(
        f"attention/decode/{batch}x{capacity}",
        forward_backward(functions, lambda: [setting.randn(*shape).detach() for shape in shapes]),
        bytes=2 * HEADS * 64 * int(lengths.sum()) * setting.dtype.itemsize,
        graphable=True,
    )


def cases(setting: Setting) -> Iterator[Case]:
    tokens, lengths, sizes = setting.pick(
        gpu=(32_768, (512, 1000, 4096, 16_384), (64, 128)), cpu=(1024, (32, 500), (64,)), quick=(128, (64,), (32,))
    )
    for length, size, causal in itertools.product(lengths, sizes, (False, True)):
        yield _dense_case(setting, tokens, length, size, causal)
    batch, length = setting.pick(gpu=(32, 512), cpu=(4, 256), quick=(2, 48))
    for rate in 0.1, 0.0:
        yield _biased_case(setting, batch, length, rate)
    for batch, capacity in setting.pick(gpu=[(1, 8192), (64, 1024)], cpu=[(16, 256)], quick=[(2, 64)]):
        yield _decode_case(setting, batch, capacity)
