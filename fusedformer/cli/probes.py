"""One small call that reaches each kernel, measured against the reference on this machine."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fusedformer as ff
from fusedformer.ops.support.backends import use_extension
from fusedformer.testing import Error, interpret, measure_errors, record_launches


class Probe(NamedTuple):
    name: str
    ours: Callable[..., Any]
    reference: Callable[..., Any]
    inputs: dict[str, Tensor]
    in_triton: bool = True  # as against CUDA C++


class Outcome(NamedTuple):
    backend: str
    worst: Error  # of the outputs and gradients, the nearest to its limit


def probes(dtype: torch.dtype, device: torch.device) -> Iterator[Probe]:
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int, scale: float = 1.0, trainable: bool = True) -> Tensor:
        return (torch.randn(shape, generator=generator) * scale).to(device, dtype).requires_grad_(trainable)

    def probe(name: str, op: str, inputs: dict[str, Tensor], in_triton: bool = True, **options: Any) -> Probe:
        ours, reference = (partial(getattr(module, op), **options) for module in (ff, ff.reference))
        return Probe(name, ours, reference, inputs, in_triton)

    def qkv(*shape: int) -> dict[str, Tensor]:
        return {name: randn(*shape) for name in "qkv"}

    rows = {"x": randn(37, 96), "residual": randn(37, 96), "weight": randn(96)}
    yield probe("add + LayerNorm", "add_layer_norm", rows | {"bias": randn(96)})
    yield probe("add + RMSNorm", "add_rms_norm", rows)
    weights = {"w_in": randn(160, 96, scale=0.1), "w_out": randn(96, 160, scale=0.1)}
    inputs = weights | {"x": randn(37, 96), "b_in": randn(160), "b_out": randn(96)}
    yield probe("feed-forward", "feed_forward", inputs, activation="gelu")
    yield probe("causal attention", "attention", qkv(1, 2, 150, 64), causal=True)
    yield probe("biased attention", "attention", qkv(2, 1, 70, 32) | {"bias": randn(70, 70)})
    offsets = torch.tensor([0, 5, 5, 45], dtype=torch.int32, device=device)
    packing = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": 40, "max_seqlen_k": 40}
    yield probe("packed attention", "varlen_attention", qkv(45, 2, 64), True, **packing)
    cached = {name: randn(1, 2, length, 64, trainable=False) for name, length in zip("qkv", (1, 600, 600), strict=True)}
    decode = partial(ff.decode_attention, lengths=torch.tensor([600], device=device))
    yield Probe("decode attention", decode, ff.reference.attention, cached)

    yield from _block_probes(randn, offsets)
    angles = randn(9, 24, trainable=False).float()
    inputs = {"q": randn(2, 3, 9, 64), "k": randn(2, 1, 9, 64), "cos": angles.cos(), "sin": angles.sin()}
    yield probe("RoPE", "rope", inputs)
    ids = torch.randint(20, (45,), generator=generator).to(device)
    inputs = {"weight": randn(20, 96), "position_table": randn(40, 96), "ids": ids}
    yield probe("embedding", "embed", inputs, cu_seqlens=offsets)

    labels = torch.randint(1001, (37,), generator=generator).to(device)
    inputs = {"input": randn(37, 96), "linear_weight": randn(1001, 96, scale=0.1), "target": labels}
    yield probe("linear + cross-entropy", "linear_cross_entropy", inputs, False, label_smoothing=0.1)
    inputs = {"logits": randn(3, 4, 1001, trainable=False), "beam_scores": randn(3, 4, trainable=False).float()}
    yield Probe("beam step", partial(_best_scores, ff), partial(_best_scores, ff.reference), inputs, False)
    inputs = {name: randn(5000, trainable=False) for name in ("param", "grad")}
    yield Probe("AdamW", partial(_one_update, True), partial(_one_update, False), inputs, False)


def _block_probes(randn: Callable[..., Tensor], offsets: Tensor) -> Iterator[Probe]:
    def attention(module: Any, x: Tensor, w_in: Tensor, b_in: Tensor, w_out: Tensor, scale: Tensor) -> Tensor:
        projections = ff.Linear(w_in, b_in), ff.Linear(w_out, None)
        return module.attention_block(
            x, *projections, num_heads=2, cu_seqlens=offsets, max_seqlen=40, post_norm=ff.Norm(scale)
        )

    def feed_forward(module: Any, x: Tensor, w_in: Tensor, b_in: Tensor, w_out: Tensor, scale: Tensor) -> Tensor:
        projections = ff.Linear(w_in, b_in), ff.Linear(w_out, None)
        norm = ff.Norm(scale, rms=True)
        return module.feed_forward_block(x, *projections, gate_first=True, activation="silu", pre_norm=norm)

    for name, block, width in ("attention block", attention, 3 * 64), ("SwiGLU block", feed_forward, 2 * 64):
        weights = {"w_in": randn(width, 64, scale=0.1), "b_in": randn(width), "w_out": randn(64, 64, scale=0.1)}
        inputs = {"x": randn(45, 64), "scale": randn(64)} | weights
        yield Probe(name, partial(block, ff), partial(block, ff.reference), inputs)


def _best_scores(module: Any, logits: Tensor, beam_scores: Tensor) -> Tensor:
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


def run(probe: Probe) -> Outcome:
    """On a GPU as a user's call would run; elsewhere in the interpreter, if Triton is installed."""
    tensor = next(iter(probe.inputs.values()))
    watch: Any = record_launches if tensor.is_cuda else interpret
    with watch() if importlib.util.find_spec("triton") else contextlib.nullcontext([]) as launches:
        errors = measure_errors(probe.ours, probe.reference, probe.inputs)
    backend = "torch"
    if launches:
        backend = "Triton" if tensor.is_cuda else "Triton, interpreted"
    elif not probe.in_triton and use_extension(probe.name, tensor):
        backend = "CUDA C++"
    return Outcome(backend, max(errors, key=lambda error: (not error.passed, error.error / error.allowed)))
