"""Activations and their derivatives, on fp32 tiles."""

import triton
import triton.language as tl

_SQRT_HALF = tl.constexpr(0.7071067811865476)
_NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 pi)
_GELU_LINEAR = tl.constexpr(1.5957691216057308)  # 2 sqrt(2 / pi)
_GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The sigmoid form cancels near 0, where a large soft cap would magnify the loss: a series takes over."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15)))
    return tl.where(square < 0.01, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tuple:
    """(activation, derivative). The compiler drops whichever the caller ignores.

    Every activation but ReLU is x times a smooth step.
    """
    if NAME == "relu":
        value = tl.where(x < 0, 0.0, x)  # unlike a maximum, this lets NaN through
        derivative = tl.where(x <= 0, 0.0, 1.0)
    else:
        if NAME == "gelu":
            step = 0.5 + 0.5 * tl.erf(x * _SQRT_HALF)
            step_slope = tl.exp(-0.5 * x * x) * _NORMAL_PEAK
        elif NAME == "gelu_tanh":
            step = tl.sigmoid(x * (x * x * _GELU_CUBIC + _GELU_LINEAR))
            step_slope = step * (1 - step) * (x * x * (3 * _GELU_CUBIC) + _GELU_LINEAR)
        else:
            tl.static_assert(NAME == "silu")
            step = tl.sigmoid(x)
            step_slope = step * (1 - step)
        value = x * step
        derivative = step + x * step_slope
    return value, derivative
