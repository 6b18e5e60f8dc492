"""The accuracy rule: our error against fp64 may be a small multiple of plain PyTorch's own."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Results = dict[str, Tensor]
"""Outputs and gradients, by name."""


class Error(NamedTuple):
    """The largest error in one output or gradient, and the most that the rule allows."""

    name: str
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed  # False for NaN


def measure_errors(ours: Callable[..., Any], reference: Callable[..., Any], inputs: Mapping[str, Any]) -> list[Error]:
    """Compare `ours(**inputs)` with `reference` in fp64: every output, and every trainable input's gradient.

    An error may be 2x that of `reference` in the inputs' own dtypes (3x for a gradient), plus
    `c * eps * max|exact| + 2e-5`, where c is 2 for 16-bit results and 32 for fp32 ones.
    """
    exact, plain = reference_results(reference, inputs)
    return errors_of(Evaluator(ours)(inputs), exact, plain)


def reference_results(reference: Callable[..., Any], inputs: Mapping[str, Any]) -> tuple[Results, Results]:
    """Returns the reference's results in fp64, and in the inputs' own dtypes."""
    return Evaluator(reference)(inputs, in_fp64=True), Evaluator(reference)(inputs)


def errors_of(actual: Results, exact: Results, plain: Results) -> list[Error]:
    if actual.keys() != exact.keys():
        raise AssertionError(f"got {list(actual)}, expected {list(exact)}")
    errors = []
    for name, value in actual.items():
        if (value.shape, value.dtype) != (plain[name].shape, plain[name].dtype):
            raise AssertionError(
                f"{name} is {value.dtype} {list(value.shape)}, expected {plain[name].dtype} {list(plain[name].shape)}"
            )
        scale = _largest(exact[name].nan_to_num(posinf=0, neginf=0))
        floor = (2 if value.element_size() == 2 else 32) * torch.finfo(value.dtype).eps * scale + 2e-5
        allowed = (3 if name.startswith("grad") else 2) * _distance(plain[name], exact[name]) + floor
        errors.append(Error(name, _distance(value, exact[name]), allowed if allowed < math.inf else floor))
    return errors


def assert_accurate(ours: Callable[..., Any], reference: Callable[..., Any], inputs: Mapping[str, Any]) -> None:
    """Raise AssertionError unless every result of `measure_errors` passes."""
    failed = [error for error in measure_errors(ours, reference, inputs) if not error.passed]
    if failed:
        raise AssertionError(
            "; ".join(f"{name} is off by {error:.3g}, allowed {allowed:.3g}" for name, error, allowed in failed)
        )


class Evaluator:
    """Runs a function forward and backward. Calls after the first copy nothing from the host, so can be captured."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._upstream: list[Tensor] = []

    def __call__(self, inputs: Mapping[str, Any], in_fp64: bool = False) -> Results:
        """Returns the results, from leaves of this call's own that keep the inputs' strides."""
        leaves = dict(inputs)
        for name, value in inputs.items():
            if isinstance(value, Tensor) and value.is_floating_point():
                leaf = value.detach().double() if in_fp64 else value.detach()
                leaves[name] = leaf.requires_grad_(value.requires_grad)
        result = self._function(**leaves)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        results = {f"output {index}": output.detach() for index, output in enumerate(outputs)}

        trainable = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Tensor) and leaf.requires_grad}
        if trainable:
            differentiable = {index: output for index, output in enumerate(outputs) if output.requires_grad}
            if not self._upstream:
                self._upstream = [_upstream_gradient(output, index) for index, output in differentiable.items()]
            gradients = torch.autograd.grad(
                list(differentiable.values()), list(trainable.values()), self._upstream, materialize_grads=True
            )
            results |= {f"grad {name}": gradient for name, gradient in zip(trainable, gradients, strict=True)}
        return results


def _upstream_gradient(output: Tensor, seed: int) -> Tensor:
    """Returns normal noise in steps of 1/32, which every dtype holds exactly."""
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(1000 + seed))
    return (noise * 32).round().div(32).to(output)


def _distance(value: Tensor, exact: Tensor) -> float:
    return _largest(torch.where(value == exact, 0, value.double() - exact))  # equal infinities agree


def _largest(values: Tensor) -> float:
    return values.abs().max().item() if values.numel() else 0.0
