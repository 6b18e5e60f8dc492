"""The calls that `fusedformer tune` times: one for each shape class worth tuning, at sizes that end mid-tile."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.ops.attn.cached import decode_attention
from fusedformer.ops.attn.packed import varlen_attention
from fusedformer.ops.attn.padded import attention
from fusedformer.ops.embedding import embed
from fusedformer.ops.feed_forward import feed_forward
from fusedformer.ops.norm import Norm, add_layer_norm
from fusedformer.ops.rotary import rope

_ROWS = 16_381
_HEADS = 8


class Workload(NamedTuple):
    name: str
    function: Callable[..., Tensor]
    make_inputs: Callable[[torch.device], dict[str, Any]]


def _random(device: torch.device, *shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, device=device, dtype=torch.bfloat16) * scale).requires_grad_()


def _norm_inputs(device: torch.device, width: int) -> dict[str, Any]:
    shapes = {"x": (4 * _ROWS, width), "residual": (4 * _ROWS, width), "weight": (width,), "bias": (width,)}
    return {name: _random(device, *shape) for name, shape in shapes.items()} | {"dropout_p": 0.1}


def _ffn_inputs(device: torch.device, width: int, gated: bool) -> dict[str, Any]:
    hidden = 4 * width
    return {
        "x": _random(device, _ROWS, width),
        "w_in": _random(device, hidden, width, scale=width**-0.5),
        "b_in": _random(device, hidden),
        "w_out": _random(device, width, hidden, scale=hidden**-0.5),
        "b_out": None,
        "w_gate": _random(device, hidden, width, scale=width**-0.5) if gated else None,
        "activation": "silu" if gated else "gelu",
    }


def _attention_inputs(device: torch.device, size: int, **options: Any) -> dict[str, Any]:
    return {name: _random(device, 8, _HEADS, 2040, size) for name in "qkv"} | options


def _biased_inputs(device: torch.device, size: int, by_position: bool = False) -> dict[str, Any]:
    name, shape = ("position_bias", (257,)) if by_position else ("bias", (2040, 2040))
    terms = {name: _random(device, _HEADS, *shape)}
    return _attention_inputs(device, size, **terms, dropout_p=0.1)


def _ragged_inputs(device: torch.device, size: int, dropout_p: float, longest: int = 256) -> dict[str, Any]:
    lengths = torch.empty(4000).log_normal_(3.15, 0.6).clamp(1, longest).int().tolist()  # of mean 28
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    sizes = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}
    return {name: _random(device, sum(lengths), _HEADS, size) for name in "qkv"} | sizes | {"dropout_p": dropout_p}


def _decode_inputs(device: torch.device, size: int) -> dict[str, Any]:
    shapes = {"q": (64, 4 * _HEADS, 1, size), "k": (64, _HEADS, 4096, size), "v": (64, _HEADS, 4096, size)}
    lengths = torch.randint(1, 4097, (64,), device=device)
    return {name: _random(device, *shape).detach() for name, shape in shapes.items()} | {"lengths": lengths}


def _rope_inputs(device: torch.device, size: int, normed: bool) -> dict[str, Any]:
    angles = torch.randn(_ROWS, size // 2, device=device)
    heads = {"q": _random(device, _ROWS, 4 * _HEADS, size), "k": _random(device, _ROWS, _HEADS, size)}
    return heads | {"cos": angles.cos(), "sin": angles.sin(), "weight": _random(device, size) if normed else None}


def _rotated_queries(weight: Tensor | None, **inputs: Any) -> Tensor:
    norm = None if weight is None else Norm(weight, rms=True)
    return rope(**inputs, q_norm=norm, k_norm=norm)[0]


def _embed_inputs(device: torch.device) -> dict[str, Any]:
    ids = (8000 ** torch.rand(_ROWS, device=device)).long() - 1  # by Zipf's law, as words come
    return {"ids": ids, "weight": _random(device, 8000, 512), "dropout_p": 0.1}


def all_workloads() -> Iterator[Workload]:
    """Attention comes first: its tiles matter most, and time may run out."""
    bind = functools.partial
    for size in 64, 128:
        for name, rate in (" dropout", 0.1), ("", 0.0):
            ragged = bind(_ragged_inputs, size=size, dropout_p=rate)
            yield Workload(f"ragged {size}{name}", varlen_attention, ragged)
            yield Workload(f"ragged {size}{name} short", varlen_attention, bind(ragged, longest=64))
        for name, causal in ("causal", True), ("dense", False):
            inputs = bind(_attention_inputs, size=size, causal=causal)
            yield Workload(f"attention {size} {name}", attention, inputs)
        yield Workload(f"attention {size} biased", attention, bind(_biased_inputs, size=size))
        yield Workload(f"attention {size} T5", attention, bind(_biased_inputs, size=size, by_position=True))
        yield Workload(f"decode {size}", decode_attention, bind(_decode_inputs, size=size))
    for width in 512, 1024, 2048, 4096:
        yield Workload(f"ffn {width}", feed_forward, bind(_ffn_inputs, width=width, gated=False))
        yield Workload(f"ffn {width} gated", feed_forward, bind(_ffn_inputs, width=width, gated=True))
        yield Workload(f"norm {width}", add_layer_norm, bind(_norm_inputs, width=width))
    for size in 64, 128:
        yield Workload(f"rope {size}", _rotated_queries, bind(_rope_inputs, size=size, normed=False))
        yield Workload(f"rope {size} normed", _rotated_queries, bind(_rope_inputs, size=size, normed=True))
    yield Workload("embedding", embed, _embed_inputs)
