"""RoPE: how a model rotates its heads, and how its tables hold the angles."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fusedformer.adapters.matching.formulas import ARITHMETIC, agree, sampler
from fusedformer.adapters.matching.reader import Reader
from fusedformer.adapters.matching.tokens import CASTS
from fusedformer.adapters.observing.graph import Observation, Value, leaves
from fusedformer.adapters.refusal import Refusal, refusing_surprises

TableLayout = Literal["once", "first half", "halves", "neighbours"]
"""Where a table holds each pair's angle. The last two hold it twice, and only their values show that they do."""


class Rotation(NamedTuple):
    layout: TableLayout
    interleaved: bool

    def apply(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate [B, H, L, D] by tables [B or 1, L, pairs]."""
        rotated, rest = heads[..., : 2 * cos.shape[-1]], heads[..., 2 * cos.shape[-1] :]
        first, second = (rotated[..., 0::2], rotated[..., 1::2]) if self.interleaved else rotated.chunk(2, -1)
        pairs = first * cos[:, None] - second * sin[:, None], second * cos[:, None] + first * sin[:, None]
        return torch.cat([torch.stack(pairs, -1 if self.interleaved else -2).flatten(-2), rest], -1)


class Trial(NamedTuple):
    rotation: Rotation
    tables: tuple[Tensor, Tensor]  # in the model's layout
    angles: tuple[Tensor, Tensor]  # with one column for each pair


def rotation_trials(shape: Sequence[int], head_size: int, sample: Callable[..., Tensor]) -> Iterator[Trial]:
    """Each rotation that tables of this shape could serve, with random tables. The layouts that need no check lead."""
    layouts: tuple[TableLayout, ...] = "once", "first half", "halves", "neighbours"
    for layout in layouts:
        pairs = shape[-1] if layout == "once" else shape[-1] // 2
        if len(shape) != 3 or 2 * pairs > head_size or (layout != "once" and shape[-1] % 2):
            continue
        cos, sin = sample((2, *shape[:-1], pairs))
        tables = _table(cos, layout), _table(sin, layout)
        for interleaved in (False, True):
            yield Trial(Rotation(layout, interleaved), tables, (cos, sin))


def _table(angles: Tensor, layout: TableLayout) -> Tensor:
    if layout == "once":
        return angles
    if layout == "neighbours":
        return angles.repeat_interleave(2, -1)
    return torch.cat([angles, angles if layout == "halves" else -angles], -1)


class RotaryFunctionPlan(NamedTuple):
    rotation: Rotation
    dtype: torch.dtype  # of its results


@refusing_surprises()
def match_rotary_function(observation: Observation) -> RotaryFunctionPlan:
    """Of a function `(q, k, cos, sin) -> (q, k)`."""
    reader = Reader(observation)
    q, k, cos, sin = reader.root.arguments.values()
    results = reader.root.result
    if not isinstance(results, tuple) or len(leaves(results, Value)) != 2 or results[0].dtype != results[1].dtype:
        raise Refusal("it does not return two tensors of one dtype")
    pieces = [reader.cut(result, lambda value: False) for result in results]
    reader.finish()
    if any(set(piece.inputs) != {heads, cos, sin} for piece, heads in zip(pieces, (q, k), strict=True)):
        raise Refusal("its code computes something other than RoPE")
    sample = sampler()
    for trial in rotation_trials(cos.shape, q.shape[-1], sample):
        data = {q: sample(q.shape, spread=True), k: sample(k.shape, spread=True)}
        data[cos], data[sin] = trial.tables
        found = [piece.formula.evaluate([data[value] for value in piece.inputs], reader.primes) for piece in pieces]
        if all(agree(out, trial.rotation.apply(data[x], *trial.angles)) for out, x in zip(found, (q, k), strict=True)):
            return RotaryFunctionPlan(trial.rotation, results[0].dtype)
    raise Refusal("its code computes something other than RoPE")


def match_doubled_tables(observation: Observation) -> bool:
    """Whether a module returns tables whose two halves are the same by construction."""
    root = observation.calls[0]
    tables = leaves(root.result, Value)
    return not root.faults and len(tables) == 2 and all(map(_is_doubled, tables))


def _is_doubled(table: Value) -> bool:
    node = table.node
    while node is not None and node.name in CASTS | ARITHMETIC | {"cos", "sin"} and len(node.operands) == 1:
        node = node.operands[0].node
    if node is None or node.name != "cat" or node.argument(1, "dim") not in (-1, len(table.shape) - 1):
        return False
    return len(node.operands) == 2 and node.operands[0] is node.operands[1]
