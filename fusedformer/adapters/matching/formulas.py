"""A piece of an observation as a function, which can be compared with ours however it was spelt.

A formula is made of arithmetic, smooth functions and changes of layout alone. Two such functions that agree in fp64
on random values of every magnitude are the same function. A clamp, which would agree too, is no op of a formula.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.adapters.matching.tokens import CASTS, RESHAPES, TRANSPOSES
from fusedformer.adapters.observing.graph import Node, Value, leaves, map_leaves
from fusedformer.adapters.observing.sizes import Primes, Symbolic

LAYOUT = CASTS | RESHAPES | TRANSPOSES | {"getitem", "chunk", "split", "unbind", "narrow", "repeat_interleave"}
ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "tensor"}
REDUCTIONS = {"mean", "sum", "var", "std", "norm", "linalg_vector_norm", "layer_norm", "rms_norm"}
SMOOTH = LAYOUT | ARITHMETIC | REDUCTIONS | {"cat", "stack", "pow", "square", "sqrt", "rsqrt", "reciprocal"}
SMOOTH |= {"exp", "tanh", "erf", "sigmoid", "silu", "gelu"}

_TOLERANCE = 1e-6  # people write out constants such as sqrt(2 / pi) to about this


@dataclasses.dataclass(frozen=True)
class _Slot:
    """An input, or an earlier step's result."""

    index: int


class _Slice(NamedTuple):
    bounds: tuple[Any, Any, Any]


class _Step(NamedTuple):
    name: str
    function: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


class Formula(NamedTuple):
    """Equal pieces of two observations give equal formulas."""

    steps: tuple[_Step, ...]
    output: _Slot

    @classmethod
    def of(cls, output: Value, inputs: Sequence[Value], nodes: Collection[Node]) -> "Formula":
        slots = {value: _Slot(index) for index, value in enumerate(inputs)}

        def frozen(item: Any) -> Any:
            if isinstance(item, slice):
                return _Slice((item.start, item.stop, item.step))
            if type(item) in (tuple, list):
                return tuple(map(frozen, item))
            return slots[item] if isinstance(item, Value) else item

        steps = []
        for node in sorted(nodes, key=lambda node: node.index):
            args = node.args
            kwargs = node.kwargs
            if node.name == "rms_norm" and node.argument(3, "eps") is None:  # its default follows the dtype
                args = args[:3]
                kwargs = kwargs | {"eps": torch.finfo(torch.float32).eps}
            steps.append(_Step(node.name, node.function, frozen(args), frozen(tuple(kwargs.items()))))
            slots |= {value: _Slot(len(slots) + index) for index, value in enumerate(node.results)}
        return cls(tuple(steps), slots[output])

    @property
    def ops(self) -> list[str]:
        return [step.name for step in self.steps]

    @property
    def constants(self) -> list[float]:
        return leaves([(step.args, step.kwargs) for step in self.steps], int | float)

    def run(self, inputs: Sequence[Tensor], sizes: Primes, device: torch.device, exact: bool = False) -> Tensor:
        """`exact` keeps all arithmetic in fp64."""
        values = list(inputs)

        def sized(item: Any) -> Any:
            return item.evaluate(sizes) if isinstance(item, Symbolic) else item

        def thawed(item: Any) -> Any:
            if isinstance(item, _Slot):
                return values[item.index]
            if isinstance(item, _Slice):
                return slice(*map(sized, item.bounds))
            if isinstance(item, torch.dtype) and exact and item.is_floating_point:
                return torch.float64
            return device if isinstance(item, torch.device) else sized(item)

        for step in self.steps:
            args, kwargs = map_leaves(thawed, (step.args, step.kwargs))
            if exact and step.name in CASTS and args[0].is_floating_point():
                values.append(args[0].clone(memory_format=torch.contiguous_format))
            else:
                result = step.function(*args, **dict(kwargs))
                values += result if isinstance(result, tuple) else [result]
        return values[self.output.index]

    def evaluate(self, inputs: Sequence[Tensor], sizes: Primes) -> Tensor:
        """In fp64, on the CPU. The inputs stay as they are."""
        return self.run([tensor.clone() for tensor in inputs], sizes, torch.device("cpu"), exact=True)


def sampler() -> Callable[..., Tensor]:
    """Returns `sample(shape, spread=False)`. With `spread`, the rows' magnitudes go from 1e-3 to 1e4."""
    generator = torch.Generator().manual_seed(0)

    def sample(shape: Sequence[int], spread: bool = False) -> Tensor:
        values = torch.randn(tuple(shape), dtype=torch.float32, device="cpu", generator=generator).double()
        if not spread:
            return values
        exponents = torch.arange(values[..., 0].numel(), dtype=torch.float64, device="cpu") % 8 - 3
        return values * (10**exponents).view(*shape[:-1], 1)

    return sample


def agree(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    size = expected.abs()
    return bool(((found - expected).abs() <= _TOLERANCE * (size + 0.01 * size.amax(-1, keepdim=True))).all())


def factor_between(found: Tensor, expected: Tensor) -> float | None:
    """Returns `c` if `found` is `c * expected`."""
    if found.shape != expected.shape:
        return None
    factor = float(f"{(found * expected).sum() / expected.square().sum():.12g}")
    return factor if agree(found, factor * expected) else None
