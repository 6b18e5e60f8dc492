"""`ff.feed_forward`, forward and backward."""

from collections.abc import Iterator
from functools import partial

import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from bench import agreement
from bench.case import OURS, Case, Setting, forward_backward
from bench.peers import on_mkl, on_onednn


def _ours(x: Tensor, *parameters: Tensor, activation: str, rate: float) -> Tensor:
    w_in, b_in, w_out, b_out, *gate = parameters
    w_gate = gate[0] if gate else None
    return ff.feed_forward(x, w_in, b_in, w_out, b_out, activation=activation, w_gate=w_gate, dropout_p=rate)


def _eager(x: Tensor, *parameters: Tensor, activation: str, rate: float) -> Tensor:
    w_in, b_in, w_out, b_out, *gate = parameters
    hidden = F.linear(x, w_in, b_in)
    activate = getattr(F, activation)
    hidden = activate(F.linear(x, gate[0])) * hidden if gate else activate(hidden)
    return F.linear(F.dropout(hidden, rate), w_out, b_out)


def _liger_swiglu(x: Tensor, w_in: Tensor, b_in: Tensor, w_out: Tensor, b_out: Tensor, w_gate: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_swiglu

    return F.linear(liger_swiglu(F.linear(x, w_gate), F.linear(x, w_in, b_in)), w_out, b_out)


def case(setting: Setting, size: tuple[int, int, int], activation: str, rate: float, gated: bool = False) -> Case:
    rows, width, hidden = size

    def layer(out: int, into: int) -> list[Tensor]:
        return [setting.randn(out, into, scale=into**-0.5), setting.randn(out, scale=0.1)]

    def inputs() -> list[Tensor]:
        gate = layer(hidden, width)[:1] if gated else []
        return [setting.randn(rows, width), *layer(hidden, width), *layer(width, hidden), *gate]

    ours = forward_backward({OURS: partial(_ours, activation=activation, rate=rate)}, inputs)
    functions = setting.eager_and_compiled("torch", partial(_eager, activation=activation, rate=rate))
    peers = forward_backward(functions | ({"Liger": _liger_swiglu} if gated and setting.on_gpu else {}), inputs)
    return Case(
        f"feed-forward/{rows}x{width}x{hidden}/{'gated ' if gated else ''}{activation}/dropout {rate}",
        ours,
        peers,
        equipped=on_onednn(setting, peers),
        aside=on_mkl(setting, ours),
        flops=6 * (2 + gated) * rows * width * hidden,
        error=agreement.with_dropout(rate),
        graphable=True,
    )


def cases(setting: Setting) -> Iterator[Case]:
    usual, *others = setting.pick(
        gpu=[(25_000, 512, 2048), (1024, 512, 2048), (9_999, 1000, 3000), (8192, 2048, 5632)],
        cpu=[(2048, 128, 256), (1001, 520, 2040)],
        quick=[(64, 64, 128)],
    )
    yield case(setting, usual, "relu", 0.1)
    yield case(setting, usual, "relu", 0.0)
    for size in others:
        yield case(setting, size, "gelu", 0.1)
    yield case(setting, [usual, *others][-1], "silu", 0.0, gated=True)
