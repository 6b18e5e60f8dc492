"""Where a plan gets, in each call, the values that do not come from the tokens: a mask, a bias, a keyword."""

from typing import Any, NamedTuple

from fusedformer.adapters.matching.formulas import Formula
from fusedformer.adapters.matching.reader import Reader, why_unexpected
from fusedformer.adapters.observing.graph import Argument, Value, Weight, map_leaves, upstream
from fusedformer.adapters.observing.sizes import Symbolic
from fusedformer.adapters.refusal import Refusal

_OF_CHANCE = ("dropout", "rand", "uniform", "normal", "bernoulli", "multinomial")


class TokenSlot(NamedTuple):
    """Stands for the tokens as they are at this point of the layer."""

    name: str = "tokens"


class Computed(NamedTuple):
    """A tensor that the layer makes from its weights and the lengths alone, as T5 makes its bias."""

    formula: Formula
    inputs: tuple[Weight, ...]


def source_of(reader: Reader, item: Any, tokens: Value | None = None) -> Any:
    """`item`, with `TokenSlot`, an `Argument`, a `Weight` or a `Computed` in place of each tensor."""

    def replace(leaf: Any) -> Any:
        if isinstance(leaf, Symbolic) and isinstance(leaf.function, Argument):
            return leaf.function
        if isinstance(leaf, Value):
            return TokenSlot() if leaf is tokens else _source_of_tensor(reader, leaf)
        if hasattr(leaf, "observed_place"):  # a KV cache
            return leaf.observed_place
        if leaf is None or type(leaf) in (bool, int, float, str):
            return leaf
        raise Refusal(f"its code passes on a {type(leaf).__name__}")

    return map_leaves(replace, item)


def _source_of_tensor(reader: Reader, value: Value) -> Argument | Weight | Computed:
    if isinstance(value.origin, Argument | Weight) and value is not reader.x:
        return value.origin
    ancestors = upstream([value])
    inputs = sorted((each for each in ancestors if each.node is None), key=lambda each: str(each.origin))
    nodes = {each.node for each in ancestors if each.node is not None}
    weights = tuple(each.origin for each in inputs if isinstance(each.origin, Weight))
    is_repeatable = all(node.function is not None and not node.name.startswith(_OF_CHANCE) for node in nodes)
    if not is_repeatable or len(weights) < len(inputs):
        raise Refusal(why_unexpected(value, "its input in a place where we do not expect it"))
    if any(node.hides_gradient for node in nodes):
        raise Refusal("its code has a gradient of its own")
    return Computed(Formula.of(value, inputs, nodes), weights)
