"""Calls of the two blocks whose tensors lie in one flat dictionary, as the accuracy rule and the contract want them."""

import functools

import torch

import fusedformer as ff
from tests.helpers import randn

WIDTH = 32
NORMS = "pre_norm", "post_norm", "q_norm", "k_norm"


def linear_inputs(name, out, into, dtype, bias=True):
    inputs = {f"{name}_weight": randn(out, into, dtype=dtype, scale=into**-0.5)}
    return inputs | ({f"{name}_bias": randn(out, dtype=dtype)} if bias else {})


def norm_inputs(name, dtype, width=WIDTH, bias=True):
    return {f"{name}_{part}": randn(width, dtype=dtype) for part in ("weight", "bias")[: 1 + bias]}


def feed_forward_inputs(dtype, tokens=(2, 5), norm="post_norm"):
    inputs = {"x": randn(*tokens, WIDTH, dtype=dtype)} | norm_inputs(norm, dtype)
    return inputs | linear_inputs("up", 48, WIDTH, dtype) | linear_inputs("down", WIDTH, 48, dtype)


def attention_inputs(dtype, tokens=(2, 5), norm="post_norm"):
    inputs = {"x": randn(*tokens, WIDTH, dtype=dtype)} | norm_inputs(norm, dtype)
    for name in "q", "k", "v", "out":
        inputs |= linear_inputs(name, WIDTH, WIDTH, dtype)
    return inputs


def call(block, *, called=(), **arguments):
    """A norm with no bias is RMSNorm. The projections in `called` become callables, which the block cannot read."""
    for name in [name.removesuffix("_weight") for name in arguments if name.endswith("_weight")]:
        weight, bias = arguments.pop(f"{name}_weight"), arguments.pop(f"{name}_bias", None)
        if name in NORMS:
            arguments[name] = ff.Norm(weight, bias, rms=bias is None, weight_offset=float(bias is None))
        elif name in called:
            arguments[name] = functools.partial(torch.nn.functional.linear, weight=weight, bias=bias)
        else:
            arguments[name] = ff.Linear(weight, bias)
    if "q" in arguments:
        arguments["qkv"] = tuple(arguments.pop(name) for name in ("q", "kv", "k", "v") if name in arguments)
    if "cos" in arguments:
        arguments["rope"] = arguments.pop("cos"), arguments.pop("sin")
    return block(**arguments)


def feed_forward_block(**arguments):
    return call(ff.feed_forward_block, **arguments)


def attention_block(**arguments):
    return call(ff.attention_block, **arguments)
