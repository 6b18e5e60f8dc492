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
from bench import agreement
from bench.case import OURS, Case, Function, Setting, forward_backward
from bench.peers import require_no_dropout, sdpa_backends

HEADS = 8


def _flash_attn(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    from flash_attn import flash_attn_func

    return flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), causal=causal).transpose(1, 2)


def dense_case(setting: Setting, batch: int, length: int, size: int, causal: bool) -> Case:
    def inputs() -> list[Tensor]:
        """Laid out as a projection leaves them."""
        return [setting.randn(batch, length, HEADS, size).detach().transpose(1, 2).requires_grad_() for _ in "qkv"]

    peers = {name: partial(sdpa, is_causal=causal) for name, sdpa in sdpa_backends(setting, masked=False).items()}
    ours = forward_backward({OURS: partial(ff.attention, causal=causal)}, inputs)
    if setting.on_gpu:
        peers["flash-attn"] = partial(_flash_attn, causal=causal)
    return Case(
        f"attention/{'causal' if causal else 'dense'}/{batch}x{HEADS}x{length}x{size}",
        ours,
        forward_backward(peers, inputs),
        overhead=[] if setting.on_gpu else [OURS],
        flops=14 * batch * HEADS * size * length**2 // (1 + causal),
        graphable=True,
    )


def _biased_case(setting: Setting, batch: int, length: int, rate: float) -> Case:
    """A [H, L, L] bias as T5 has it, on sequences of between half and all of the padded length."""
    lengths = torch.linspace(length // 2, length, batch).long()
    key_mask = (torch.arange(length) < lengths[:, None]).to(setting.device)

    def by_sdpa(sdpa: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return sdpa(q, k, v, torch.where(key_mask[:, None, None], bias, -math.inf), rate)

    @functools.cache
    def flex() -> Callable[..., Any]:
        ends = lengths.to(setting.device)
        blocks = create_block_mask(lambda b, h, row, col: col < ends[b], batch, None, length, length, setting.device)
        return partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)

    def by_flex(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        require_no_dropout(rate)
        return flex()(q, k, v, lambda score, b, h, row, col: score + bias[h, row, col])

    def ours(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return ff.attention(q, k, v, bias=bias, key_mask=key_mask, dropout_p=rate)

    def inputs() -> list[Tensor]:
        return [*(setting.randn(batch, HEADS, length, 64) for _ in "qkv"), setting.randn(HEADS, length, length)]

    peers: dict[str, Function] = {
        name: partial(by_sdpa, sdpa) for name, sdpa in sdpa_backends(setting, masked=True).items()
    }
    if setting.on_gpu and not setting.quick:
        peers["FlexAttention"] = by_flex
    return Case(
        f"biased attention/{batch}x{HEADS}x{length}x64/dropout {rate}",
        forward_backward({OURS: ours}, inputs),
        forward_backward(peers, inputs),
        flops=14 * HEADS * 64 * length * int(lengths.sum()),
        error=agreement.with_dropout(rate),
        graphable=True,
    )


def _decode_case(setting: Setting, batch: int, capacity: int) -> Case:
    """GQA with four query heads to a key head, on a KV cache that is between half full and full."""
    used_slots = torch.linspace(capacity // 2, capacity, batch).int()
    lengths = used_slots.to(setting.device)
    used = torch.arange(capacity, device=setting.device) < lengths.view(-1, 1, 1, 1)
    shapes = [(batch, 4 * HEADS, 1, 64), (batch, HEADS, capacity, 64), (batch, HEADS, capacity, 64)]

    def inputs() -> list[Tensor]:
        return [setting.randn(*shape).detach() for shape in shapes]

    def groups_as_queries(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q.view(batch, HEADS, 4, 64), k, v, used).reshape(q.shape)

    def flash_attn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        from flash_attn import flash_attn_with_kvcache

        return flash_attn_with_kvcache(*(x.transpose(1, 2) for x in (q, k, v)), cache_seqlens=lengths).transpose(1, 2)

    peers: dict[str, Function] = {
        "SDPA": partial(F.scaled_dot_product_attention, attn_mask=used, enable_gqa=True),
        "SDPA, a group's heads as queries": groups_as_queries,
    }
    if setting.on_gpu:
        peers["flash-attn"] = flash_attn
    return Case(
        f"decode attention/{batch}x{capacity}",
        forward_backward({OURS: partial(ff.decode_attention, lengths=lengths)}, inputs),
        forward_backward(peers, inputs),
        bytes=2 * HEADS * 64 * int(used_slots.sum()) * setting.dtype.itemsize,
        graphable=True,
    )


def cases(setting: Setting) -> Iterator[Case]:
    sizes = setting.pick(
        gpu=[(64, 512, 64), (33, 1000, 128), (8, 4096, 64), (8, 4096, 128), (2, 16_384, 128)],
        cpu=[(4, 250, 64)],
        quick=[(1, 40, 32)],
    )
    for (batch, length, size), causal in itertools.product(sizes, (False, True)):
        yield dense_case(setting, batch, length, size, causal)
    batch, length = setting.pick(gpu=(32, 512), cpu=(4, 256), quick=(2, 48))
    for rate in 0.1, 0.0:
        yield _biased_case(setting, batch, length, rate)
    for batch, capacity in setting.pick(gpu=[(1, 8192), (64, 1024)], cpu=[(16, 256)], quick=[(2, 64)]):
        yield _decode_case(setting, batch, capacity)
