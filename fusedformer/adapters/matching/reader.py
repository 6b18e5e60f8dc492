"""Reading an observation backwards, from a result to what it was made of."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from fusedformer.adapters.matching.formulas import LAYOUT, SMOOTH, Formula
from fusedformer.adapters.matching.tokens import CASTS, RESHAPES, treats_tokens_alone
from fusedformer.adapters.observing.graph import Argument, Call, Node, Observation, Value, Weight, leaves, upstream
from fusedformer.adapters.observing.sizes import Symbolic
from fusedformer.adapters.refusal import Refusal

# As tuples, so that what is found about a formula can be cached
Shapes = tuple[tuple[int, ...], ...]
Sizes = tuple[tuple[str, int], ...]


class ProjectionPlan(NamedTuple):
    """A linear layer: by its weights or, if it does more than multiply by them, by its module."""

    weight: str | None = None
    bias: str | None = None
    transposed: bool = False
    module: str | None = None


class Projected(NamedTuple):
    plan: ProjectionPlan
    source: Value


class Piece(NamedTuple):
    formula: Formula
    inputs: list[Value]

    @property
    def shapes(self) -> Shapes:
        return tuple(value.shape for value in self.inputs)


class Reader:
    """`x` is the first tensor that the observed module was given."""

    def __init__(self, observation: Observation) -> None:
        self.nodes = observation.nodes
        self.calls = observation.calls
        self.primes = observation.primes
        self.root = observation.calls[0]
        self.x: Value = leaves(self.root.arguments, Value)[0]
        self.matmul_dtype = observation.autocast or self.x.dtype
        self.called: list[Call] = []  # those that the plan still makes, or stands in for as a whole
        self.cache_writes: list[Node] = []  # those that it makes
        weights = [value for node in self.nodes for value in node.operands if isinstance(value.origin, Weight)]
        self._dtypes = {torch.float64, torch.float32, self.x.dtype, self.matmul_dtype, *(x.dtype for x in weights)}
        if self.root.faults:
            raise Refusal(self.root.faults[0].reason)

    @property
    def sizes(self) -> Sizes:
        return tuple(self.primes.items())

    def peel(self, value: Value) -> Value:
        """The value before any casts, and any reshapes that keep its rows."""
        while (node := value.node) is not None and not node.hides_gradient and self.projection(value) is None:
            keeps_rows = node.name in RESHAPES and node.operands[0].shape[-1:] == value.shape[-1:]
            if not (keeps_rows or (node.name in CASTS and value.dtype in self._dtypes)):
                break
            value = node.operands[0]
        return value

    def peel_dropout(self, value: Value) -> tuple[Value, float]:
        """The value before any dropouts, and their combined rate."""
        rate = 0.0
        while (node := (value := self.peel(value)).node) is not None and node.name == "dropout":
            p = node.argument(1, "p", 0.5)
            if node.hides_gradient or self.projection(value) is not None or not isinstance(p, int | float):
                break
            rate = rate + p - rate * p
            value = node.operands[0]
        return value, rate

    def terms(self, value: Value) -> list[tuple[Value, Value]]:
        """If it is the sum of two tensors of its size: those, in both orders."""
        node = self.peel(value).node
        if node is None or node.name != "add" or node.hides_gradient or node.kwargs or len(node.operands) != 2:
            return []
        first, second = node.operands
        return [(first, second), (second, first)] if first.shape == second.shape else []

    def projection(self, value: Value) -> Projected | None:
        """If the value is what a linear layer gave."""
        by_weights = self._by_weights(value)
        for call in reversed(value.returned_by):
            if call is self.root or not isinstance(getattr(call.module, "out_features", None), int):
                continue
            sources = leaves(call.arguments, Value)
            if call.result is value and list(call.arguments) == [0] and len(sources) == 1:
                if by_weights is not None and by_weights.source is sources[0] and not self.faults_in(call):
                    return by_weights
                if sources[0].shape[:-1] == value.shape[:-1]:
                    return Projected(ProjectionPlan(module=call.path), sources[0])
        return by_weights

    def _by_weights(self, value: Value) -> Projected | None:
        node = value.node
        if node is None or node.hides_gradient:
            return None
        if node.name == "linear":
            source, weight, bias = node.argument(0, "input"), node.argument(1, "weight"), node.argument(2, "bias")
        elif node.name == "addmm" and not node.kwargs:  # as in GPT-2's Conv1D
            bias, source, weight = node.args
        else:
            return None
        if not isinstance(weight.origin, Weight) or len(weight.shape) != 2:
            return None
        if bias is not None and not (isinstance(bias.origin, Weight) and bias.shape == value.shape[-1:]):
            return None
        return Projected(ProjectionPlan(weight.origin.path, bias and bias.origin.path, node.name == "addmm"), source)

    def take_projection(self, value: Value, may_widen: bool = False) -> Projected:
        """As `projection`, for the plan. `may_widen` allows fp32 beside 16-bit activations."""
        found = self.projection(value)
        if found is None:
            raise Refusal(why_unexpected(value, "something other than a linear layer"))
        if value.dtype != self.matmul_dtype and not (may_widen and value.dtype == torch.float32):
            raise Refusal("its code casts the input of a linear layer")
        self.called += [call for call in value.returned_by if call.path == found.plan.module]
        return Projected(found.plan, self.peel(found.source))

    def cut(
        self, output: Value, stops: Callable[[Value], bool], ops: Collection[str] = SMOOTH, pairs: bool = False
    ) -> Piece:
        """The formula that gives `output` from arguments, weights and the values at which it `stops`.

        It must treat each token alone, unless it is about `pairs` of tokens.
        """

        def is_input(value: Value) -> bool:
            return isinstance(value.origin, Argument | Weight) or stops(value)

        inputs: list[Value] = []
        nodes: set[Node] = set()
        pending = [output]
        for value in pending:
            node = value.node
            if is_input(value):
                inputs += [] if value in inputs else [value]
            elif node is None or node.name not in ops:
                raise Refusal(why_unexpected(value, "a tensor from elsewhere"))
            elif node.hides_gradient:
                raise Refusal("its code has a gradient of its own")
            elif node.name in CASTS and value.dtype not in self._dtypes:
                raise Refusal(f"its code casts to {value.dtype}")
            elif not (_is_free_of_sizes(node) if pairs else treats_tokens_alone(node, self.primes)):
                raise Refusal(f"its code uses {node.name} across tokens, or on their number")
            elif node not in nodes:
                nodes.add(node)
                pending += node.operands
        return Piece(Formula.of(output, inputs, nodes), inputs)

    def faults_in(self, outer: Call) -> list[str]:
        return [fault.reason for call in self.calls if outer in call.lineage() for fault in call.faults]

    def check_skipped(self, start: float = 0, end: float = math.inf) -> None:
        """Refuse if a call that began among these nodes, and which the plan skips, did more than its ops."""
        for call in self.calls:
            if call.faults and start <= call.start < end and not any(each in self.called for each in call.lineage()):
                raise Refusal(call.faults[0].reason)

    def finish(self) -> None:
        """Refuse if the plan leaves out something that the code did."""
        self.check_skipped()
        used = {value.node for value in upstream(leaves(self.root.result, Value))}
        for node in self.nodes:
            is_kept = node in self.cache_writes or any(call in self.called for call in node.call.lineage())
            if not (node in used or is_kept or node.name in CASTS | RESHAPES | {"transpose", "getitem"}):
                raise Refusal(f"its code does not use the result of its {node.name}")


def _is_free_of_sizes(node: Node) -> bool:
    return node.name in LAYOUT or not leaves((node.args, node.kwargs), Symbolic)


def why_unexpected(value: Value, otherwise: str) -> str:
    node = value.node
    if node is not None and node.name == "unobserved" and node.call.faults:
        return node.call.faults[-1].reason
    return f"its code uses {otherwise if node is None else node.name}"
