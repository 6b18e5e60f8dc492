"""Dropout + add + LayerNorm, and add + RMSNorm, forward and backward."""

from collections.abc import Iterator
from functools import partial

import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from bench import agreement
from bench.case import OURS, Case, Setting, forward_backward

_EPS = 1e-5


def _layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, rate: float) -> Tensor:
    return F.layer_norm(F.dropout(x, rate) + residual, weight.shape, weight, bias, _EPS)


def _liger_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, rate: float) -> Tensor:
    from liger_kernel.transformers.functional import liger_layer_norm

    return liger_layer_norm(F.dropout(x, rate) + residual, weight, bias, _EPS)


def layer_norm_case(setting: Setting, rows: int, width: int, rate: float) -> Case:
    def inputs() -> list[Tensor]:
        return [setting.randn(*shape) for shape in ((rows, width), (rows, width), (width,), (width,))]

    peers = setting.eager_and_compiled("torch", partial(_layer_norm, rate=rate))
    if setting.on_gpu:
        peers["Liger"] = partial(_liger_layer_norm, rate=rate)
    return Case(
        f"norm/add + LayerNorm/{rows}x{width}/dropout {rate}",
        forward_backward({OURS: partial(ff.add_layer_norm, eps=_EPS, dropout_p=rate)}, inputs),
        forward_backward(peers, inputs),
        bytes=(8 if rate else 7) * rows * width * setting.dtype.itemsize,
        error=agreement.with_dropout(rate),
        graphable=True,
    )


def _rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    summed = x + residual
    return F.rms_norm(summed, weight.shape, weight, _EPS), summed


def _liger_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    from liger_kernel.transformers.functional import liger_fused_add_rms_norm

    return liger_fused_add_rms_norm(x, residual, weight, _EPS, in_place=False)


def _quack_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    import quack

    return quack.rmsnorm(x, weight, residual=residual, eps=_EPS, prenorm=True)


def _rms_norm_case(setting: Setting, rows: int, width: int) -> Case:
    """As a pre-norm block calls it, with the sum as a second output."""

    def inputs() -> list[Tensor]:
        return [setting.randn(*shape) for shape in ((rows, width), (rows, width), (width,))]

    peers = setting.eager_and_compiled("torch", _rms_norm)
    if setting.on_gpu:
        peers |= {"Liger": _liger_rms_norm, "QuACK": _quack_rms_norm}
    return Case(
        f"norm/add + RMSNorm/{rows}x{width}",
        forward_backward({OURS: partial(ff.add_rms_norm, eps=_EPS, return_sum=True)}, inputs),
        forward_backward(peers, inputs),
        bytes=8 * rows * width * setting.dtype.itemsize,
        graphable=True,
    )


def cases(setting: Setting) -> Iterator[Case]:
    sizes = setting.pick(
        gpu=[(1024, 512), (25_000, 512), (9_999, 1000), (16_384, 4096)],
        cpu=[(64, 512), (4099, 1000)],
        quick=[(64, 128)],
    )
    for rows, width in sizes:
        yield layer_norm_case(setting, rows, width, 0.1)
    yield layer_norm_case(setting, rows, width, 0.0)
    yield _rms_norm_case(setting, rows, width)
