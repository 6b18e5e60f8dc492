"""The small calls of `fusedformer check`, which between them reach each kernel as a training step does."""

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fusedformer as ff

SEED = 0
"""`torch.manual_seed` is given this before each call of ours, so that a reference can know the dropout mask."""

_DROPOUT_P = 0.25
_MANY_ROWS = 4133  # enough for the large tile of the feed-forward kernels on every card


class Probe(NamedTuple):
    name: str
    ours: Callable[..., Any]
    reference: Callable[..., Any]
    inputs: dict[str, Tensor]
    in_triton: bool = True  # as against CUDA C++
    capturable: bool = True


class _Maker:
    """Makes inputs of one dtype on one device. They are drawn on the CPU, so that every machine sees the same."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self._generator = torch.Generator().manual_seed(0)

    def randn(
        self, *shape: int, scale: float = 1.0, trainable: bool = True, dtype: torch.dtype | None = None
    ) -> Tensor:
        values = torch.randn(shape, generator=self._generator) * scale
        return values.to(self.device, dtype or self.dtype).requires_grad_(trainable)

    def indices(self, count: int, below: int) -> Tensor:
        return torch.randint(below, (count,), generator=self._generator).to(self.device)

    def offsets(self, *ends: int) -> Tensor:
        return torch.tensor([0, *ends], dtype=torch.int32, device=self.device)

    def qkv(self, *shape: int) -> dict[str, Tensor]:
        return {name: self.randn(*shape) for name in "qkv"}

    def two_projections(
        self, width: int, projected: int, hidden: int, dtype: torch.dtype | None = None
    ) -> dict[str, Tensor]:
        return {
            "w_in": self.randn(projected, width, scale=0.1, dtype=dtype),
            "b_in": self.randn(projected, dtype=dtype),
            "w_out": self.randn(width, hidden, scale=0.1, dtype=dtype),
            "b_out": self.randn(width, dtype=dtype),
        }


def probes(dtype: torch.dtype, device: torch.device) -> Iterator[Probe]:
    make = _Maker(dtype, device)
    for group in _norms, _feed_forwards, _attentions, _blocks, _positions, _in_the_extension:
        yield from group(make)


def _of_op(name: str, op: str, inputs: dict[str, Tensor], **options: Any) -> Probe:
    """Returns the probe of a public op against its namesake in `ff.reference`."""
    return Probe(name, partial(getattr(ff, op), **options), partial(getattr(ff.reference, op), **options), inputs)


def _of_function(name: str, function: Callable[..., Tensor], inputs: dict[str, Tensor]) -> Probe:
    """Returns the probe of a function whose first argument is `ff`, or `ff.reference`."""
    return Probe(name, partial(function, ff), partial(function, ff.reference), inputs)


def _norms(make: _Maker) -> Iterator[Probe]:
    inputs = {"x": make.randn(37, 96), "residual": make.randn(37, 96), "weight": make.randn(96)}
    with_bias = inputs | {"bias": make.randn(96)}
    yield _of_op("add + LayerNorm", "add_layer_norm", with_bias)
    yield _of_op("add + RMSNorm", "add_rms_norm", inputs)

    def reference_with_our_mask(**tensors: Tensor) -> Tensor:
        torch.manual_seed(SEED)
        _, dropped = ff.add_layer_norm(
            torch.ones_like(inputs["x"]), None, None, None, dropout_p=_DROPOUT_P, return_sum=True
        )
        return probe.reference(**tensors, keep=dropped != 0)

    probe = _of_op("dropout + add + norm", "add_layer_norm", with_bias, dropout_p=_DROPOUT_P)
    yield probe._replace(reference=reference_with_our_mask)


def _feed_forwards(make: _Maker) -> Iterator[Probe]:
    inputs = {"x": make.randn(37, 96)} | make.two_projections(96, 160, 160)
    yield _of_op("feed-forward", "feed_forward", inputs, activation="gelu")
    inputs = {"x": make.randn(_MANY_ROWS, 64)} | make.two_projections(64, 128, 128)
    yield _of_op("feed-forward, many rows", "feed_forward", inputs, activation="gelu")


def _attentions(make: _Maker) -> Iterator[Probe]:
    yield _of_op("causal attention", "attention", make.qkv(1, 2, 150, 64), causal=True)
    yield _of_op("biased attention", "attention", make.qkv(2, 1, 70, 32) | {"bias": make.randn(70, 70)})
    for name, heads, longest in ("packed attention", 2, 40), ("packed, one long", 1, 70):
        offsets = make.offsets(5, 5, 5 + longest)
        packing = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}
        yield _of_op(name, "varlen_attention", make.qkv(5 + longest, heads, 64), **packing)

    lengths = {"q": 1, "k": 600, "v": 600}
    cached = {name: make.randn(1, 2, length, 64, trainable=False) for name, length in lengths.items()}
    decode = partial(ff.decode_attention, lengths=torch.tensor([600], device=make.device))
    yield Probe("decode attention", decode, ff.reference.attention, cached)


def _blocks(make: _Maker) -> Iterator[Probe]:
    offsets = make.offsets(5, 5, 45)

    def attention(module: ModuleType, x: Tensor, scale: Tensor, **weights: Tensor) -> Tensor:
        packing = {"cu_seqlens": offsets, "max_seqlen": 40}
        return module.attention_block(x, *_linears(**weights), num_heads=2, post_norm=ff.Norm(scale), **packing)

    def swiglu(module: ModuleType, x: Tensor, scale: Tensor, **weights: Tensor) -> Tensor:
        norm = ff.Norm(scale, rms=True)
        return module.feed_forward_block(x, *_linears(**weights), gate_first=True, activation="silu", pre_norm=norm)

    def swiglu_under_autocast(module: ModuleType, **tensors: Tensor) -> Tensor:
        with torch.autocast(make.device.type, make.dtype, cache_enabled=False):
            return swiglu(module, **tensors)

    rows = {"x": make.randn(45, 64), "scale": make.randn(64)}
    yield _of_function("attention block", attention, rows | make.two_projections(64, 3 * 64, 64))
    yield _of_function("SwiGLU block", swiglu, rows | make.two_projections(64, 2 * 64, 64))
    if make.dtype != torch.float32:
        in_fp32 = {"x": make.randn(45, 64, dtype=torch.float32), "scale": make.randn(64, dtype=torch.float32)}
        in_fp32 |= make.two_projections(64, 2 * 64, 64, torch.float32)
        yield _of_function("block under autocast", swiglu_under_autocast, in_fp32)


def _linears(w_in: Tensor, b_in: Tensor, w_out: Tensor, b_out: Tensor) -> tuple[ff.Linear, ff.Linear]:
    return ff.Linear(w_in, b_in), ff.Linear(w_out, b_out)


def _positions(make: _Maker) -> Iterator[Probe]:
    angles = make.randn(9, 24, trainable=False).float()
    inputs = {"q": make.randn(2, 3, 9, 64), "k": make.randn(2, 1, 9, 64), "cos": angles.cos(), "sin": angles.sin()}
    yield _of_op("RoPE", "rope", inputs)
    inputs = {"weight": make.randn(20, 96), "position_table": make.randn(40, 96), "ids": make.indices(45, below=20)}
    yield _of_op("embedding", "embed", inputs, cu_seqlens=make.offsets(5, 5, 45))


def _in_the_extension(make: _Maker) -> Iterator[Probe]:
    inputs = {
        "input": make.randn(37, 96),
        "linear_weight": make.randn(1001, 96, scale=0.1),
        "target": make.indices(37, below=1001),
    }
    yield _of_op("linear + cross-entropy", "linear_cross_entropy", inputs, label_smoothing=0.1)._replace(
        in_triton=False
    )

    inputs = {
        "logits": make.randn(3, 4, 1001, trainable=False),
        "beam_scores": make.randn(3, 4, trainable=False).float(),
    }
    yield _of_function("beam step", _best_scores, inputs)._replace(in_triton=False)

    inputs = {name: make.randn(5000, trainable=False) for name in ("param", "grad")}
    # An optimiser's first step makes its state, and so cannot be captured.
    yield Probe(
        "AdamW", partial(_one_update, True), partial(_one_update, False), inputs, in_triton=False, capturable=False
    )


def _best_scores(module: ModuleType, logits: Tensor, beam_scores: Tensor) -> Tensor:
    return module.beam_step(logits, beam_scores, 8)[0]


def _one_update(fused: bool, param: Tensor, grad: Tensor) -> Tensor:
    param = param.clone()
    param.grad = grad.clone()
    if fused:
        ff.optim.AdamW([param], lr=0.5, eps=0.01, max_grad_norm=10.0).step()
    else:
        torch.nn.utils.clip_grad_norm_(param, 10.0)
        torch.optim.AdamW([param], lr=0.5, eps=0.01).step()
    return param
