"""Activations and their derivatives, on fp32 tiles.

An epilogue can cost as much as its matmul, so these use `exp2` and `rsqrt`, which are one instruction each.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
_NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 pi)
_GELU_LINEAR = tl.constexpr(1.5957691216057308)  # 2 sqrt(2 / pi)
_GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def _reciprocal(positive: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(positive)
    return root * root


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return _reciprocal(1 + tl.exp2(x * -LOG2_E))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The sigmoid form cancels near 0, where a large soft cap would magnify the loss: a series takes over."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15)))
    return tl.where(square < 0.01, series, 2 * _sigmoid(2 * x) - 1)


@triton.jit
def _normal_distribution(x: tl.tensor) -> tuple:
    """Returns (cumulative, density), sharing one exponential, to 7.5e-8 (Abramowitz and Stegun, 26.2.17)."""
    density = tl.exp2(x * x * (-0.5 * LOG2_E)) * _NORMAL_PEAK
    t = _reciprocal(1 + 0.2316419 * tl.abs(x))
    tail = density * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return tl.where(x < 0, tail, 1 - tail), density


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tuple:
    """Returns (activation, derivative). The compiler drops whichever the caller ignores.

    Every activation but ReLU and its square is x times a smooth step.
    """
    if NAME == "relu":
        value = tl.where(x < 0, 0.0, x)  # unlike a maximum, this lets NaN through
        derivative = tl.where(x <= 0, 0.0, 1.0)
    elif NAME == "relu2":
        positive = tl.where(x < 0, 0.0, x)
        value = positive * positive
        derivative = 2 * positive
    else:
        if NAME == "gelu":
            step, step_slope = _normal_distribution(x)
        elif NAME == "gelu_tanh":
            step = _sigmoid(x * (x * x * _GELU_CUBIC + _GELU_LINEAR))
            step_slope = step * (1 - step) * (x * x * (3 * _GELU_CUBIC) + _GELU_LINEAR)
        elif NAME == "quick_gelu":
            step = _sigmoid(1.702 * x)
            step_slope = 1.702 * step * (1 - step)
        else:
            tl.static_assert(NAME == "silu")
            step = _sigmoid(x)
            step_slope = step * (1 - step)
        value = x * step
        derivative = step + x * step_slope
    return value, derivative
