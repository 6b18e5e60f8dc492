"""Dropout + add + LayerNorm, forward and backward."""

from collections.abc import Iterator
from functools import partial

import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from bench.case import OURS, Case, Setting, forward_backward


def _eager(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, rate: float) -> Tensor:
    return F.layer_norm(F.dropout(x, rate) + residual, weight.shape, weight, bias)


def _liger(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, rate: float) -> Tensor:
    from liger_kernel.transformers.functional import liger_layer_norm

    return liger_layer_norm(F.dropout(x, rate) + residual, weight, bias, 1e-5)


def _case(setting: Setting, rows: int, width: int, rate: float) -> Case:
    functions = {
        OURS: partial(ff.add_layer_norm, dropout_p=rate),
        **setting.eager_and_compiled("torch", partial(_eager, rate=rate)),
        "Liger": partial(_liger, rate=rate),
    }
    shapes = (rows, width), (rows, width), (width,), (width,)
    return Case(
        f"norm/{rows}x{width}/dropout {rate}",
        forward_backward(functions, lambda: [setting.randn(*shape) for shape in shapes]),
        target=1.3 if setting.on_gpu else 0.95,
        bytes=(8 if rate else 7) * rows * width * setting.dtype.itemsize,
        random=rate > 0,
        graphable=True,
    )


def cases(setting: Setting) -> Iterator[Case]:
    sizes = setting.pick(
        gpu=[(1024, 512), (25_000, 512), (16_384, 4096), (9_999, 1000)],
        cpu=[(64, 512), (2048, 128), (4099, 1000)],
        quick=[(512, 128)],
    )
    for rows, width in sizes:
        yield _case(setting, rows, width, 0.1)
    yield _case(setting, rows, width, 0.0)
