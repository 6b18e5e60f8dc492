"""What one training step and one decode step of Transformer-base launch, and how long the host takes to ask."""

import contextlib
import ctypes
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import fusedformer as ff
from bench.counts.host import least_cpu_seconds
from bench.counts.pretence import LaunchCounter, bf16_autocast, pretending
from fusedformer import graphs
from fusedformer.kernels import runtime
from fusedformer.transformer.config import TransformerConfig

Step = Callable[[], Any]
Watch = Callable[[Step], None]
"""Is handed a warm step, which it may call up to `_CALLS` times."""

_CALLS = 12


class Size(NamedTuple):
    config: TransformerConfig
    sentences: int
    length: int


BASE = Size(TransformerConfig(37_000), sentences=128, length=32)
# The same layers, with nothing for the CPU to compute: what remains is host time.
TOY = Size(dataclasses.replace(BASE.config, vocab_size=16, d_model=8, num_heads=1, d_ff=8), sentences=1, length=2)


def _batch(size: Size) -> ff.Packed:
    tokens = size.sentences * size.length
    return ff.Packed(torch.full((tokens,), 3), torch.arange(0, tokens + 1, size.length, dtype=torch.int32), size.length)


def train(size: Size, watch: Watch) -> None:
    model, batch = ff.Transformer(size.config), _batch(size)
    optimizer = ff.optim.AdamW(model.parameters(), max_grad_norm=1.0)

    def step() -> None:
        optimizer.zero_grad()
        with bf16_autocast():
            loss = model(batch, batch, batch, label_smoothing=0.1)
        loss.backward()
        optimizer.step()

    step()
    watch(step)


def _zeroed(buffer: Tensor) -> Tensor:
    """Unseen by the counter. The search indexes with what the kernels would have written."""
    ctypes.memset(buffer.data_ptr(), 0, buffer.nbytes)
    return buffer


class _Watched(Exception):
    pass


def decode(size: Size, watch: Watch, beams: int) -> None:
    """Watches the step that `generate` would record as a CUDA graph."""

    def instead_of_a_graph(step: Step, device: torch.device, brief: bool) -> None:
        step()
        watch(step)
        raise _Watched

    model = ff.Transformer(size.config).bfloat16()
    with (
        mock.patch.object(graphs, "Replayed", instead_of_a_graph),
        mock.patch.object(runtime, "fresh", _zeroed),
        contextlib.suppress(_Watched),
    ):
        model.generate(_batch(size), max_new_tokens=_CALLS + 2, num_beams=beams)


def count(work: Callable[[Size, Watch], None], size: Size, arch: str) -> dict[str, Any]:
    counter, found = LaunchCounter(), {}

    def count_launches(step: Step) -> None:
        counter.clear()
        step()
        found.update(counter.summary())

    def time_host(step: Step) -> None:
        found["host_ms"] = 1000 * least_cpu_seconds(step, 1, _CALLS)

    with pretending(arch, counter.add_ours), counter:
        work(size, count_launches)
    with pretending(arch):
        work(TOY, time_host)
    return found


def count_steps(arch: str) -> list[dict[str, Any]]:
    decoding = BASE._replace(sentences=64)
    return [
        {"name": "Training, 4,096 tokens a side", **count(train, BASE, arch)},
        {"name": "Greedy decode, batch 64", **count(partial(decode, beams=1), decoding, arch)},
        {"name": "Beam 4 decode, batch 64", **count(partial(decode, beams=4), decoding, arch)},
    ]
