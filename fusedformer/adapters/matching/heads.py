"""What lies between a projection and attention: the split into heads, and any scale, norm and RoPE."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.adapters.matching.attention_core import NO_ATTENTION
from fusedformer.adapters.matching.formulas import REDUCTIONS, Formula, agree, factor_between, sampler
from fusedformer.adapters.matching.norms import NormForm, NormPlan, norm_forms, weights_of
from fusedformer.adapters.matching.reader import Piece, Reader, Shapes, Sizes
from fusedformer.adapters.matching.rotations import Rotation, rotation_trials
from fusedformer.adapters.observing.graph import Argument, Value
from fusedformer.adapters.observing.sizes import BATCH
from fusedformer.adapters.refusal import Refusal


class RopePlan(NamedTuple):
    cos: Argument
    sin: Argument
    rotation: Rotation


class HeadsPlan(NamedTuple):
    """`factor * rope(norm(heads))`"""

    factor: float = 1.0
    norm: NormPlan | None = None
    rope: RopePlan | None = None


class HeadRange(NamedTuple):
    """Those of a projection's heads that are the queries, the keys or the values."""

    first: int
    length: int
    head_size: int


class _Form(NamedTuple):
    factor: float
    norm: NormForm | None
    rotation: Rotation | None
    tables: tuple[int, ...]  # cos and sin, among the formula's inputs


def find_heads(
    reader: Reader, piece: Piece, projected: Value, heads: HeadRange, dtype: torch.dtype, is_transposed: bool
) -> HeadsPlan:
    """Returns what `piece` does to these heads of `projected`. Its result is [B, H, L, D], or that transposed."""
    weights = weights_of(piece, heads.head_size)
    position = piece.inputs.index(projected)
    form = _find_form(piece.formula, piece.shapes, position, heads, weights, is_transposed, reader.sizes)
    if form is None:
        raise Refusal(NO_ATTENTION)
    norm = None if form.norm is None else form.norm.plan(piece, dtype)
    if form.rotation is None:
        return HeadsPlan(form.factor, norm)
    cos, sin = (piece.inputs[index].origin for index in form.tables)
    if not isinstance(cos, Argument) or not isinstance(sin, Argument):
        raise Refusal(NO_ATTENTION)
    return HeadsPlan(form.factor, norm, RopePlan(cos, sin, form.rotation))


@functools.lru_cache(maxsize=256)
def _find_form(
    formula: Formula,
    shapes: Shapes,
    position: int,
    chosen: HeadRange,
    weights: tuple[int, ...],
    is_transposed: bool,
    sizes: Sizes,
) -> _Form | None:
    """`position` and `weights` are indices among the formula's inputs. Any other input must be a table of RoPE."""
    first, count, head_size = chosen
    sample = sampler()
    inputs = [sample(shape, spread=index == position) for index, shape in enumerate(shapes)]
    if shapes[position][-1] % head_size:
        return None
    heads = inputs[position].reshape(dict(sizes)[BATCH], -1, shapes[position][-1] // head_size, head_size)
    heads = heads[:, :, first : first + count].transpose(1, 2)
    has_norm = bool(weights) or not REDUCTIONS.isdisjoint(formula.ops)
    norms = list(norm_forms(formula, weights)) if has_norm else [None]
    tables = [index for index in range(len(shapes)) if index != position and index not in weights]
    for order, rotation, angles in _rotations(inputs, tables, head_size):
        found = formula.evaluate(inputs, dict(sizes))
        found = found.mT if is_transposed else found
        for norm in norms:
            expected = heads if norm is None else norm.apply(heads, inputs)
            expected = expected if rotation is None else rotation.apply(expected, *angles)
            factor = factor_between(found, expected.repeat_interleave(max(found.shape[1] // count, 1), 1))
            if factor is not None:
                return _Form(factor, norm, rotation, order)
    return None


def _rotations(
    inputs: list[Tensor], tables: list[int], head_size: int
) -> Iterator[tuple[tuple[int, ...], Rotation | None, tuple[Tensor, ...]]]:
    """Puts each trial's tables among `inputs`. Yields their places, the rotation and its angles."""
    if not tables:
        yield (), None, ()
    elif len(tables) == 2 and inputs[tables[0]].shape == inputs[tables[1]].shape:
        trials = rotation_trials(inputs[tables[0]].shape, head_size, sampler())
        for trial, order in itertools.product(trials, itertools.permutations(tables)):
            inputs[order[0]], inputs[order[1]] = trial.tables
            yield order, trial.rotation, trial.angles


@functools.lru_cache(maxsize=256)
def merges_heads(formula: Formula, shape: tuple[int, ...], heads_first: bool, sizes: Sizes) -> bool:
    """Whether the formula only lays the heads of attention's result side by side again."""
    attended = sampler()(shape)
    expected = (attended.transpose(1, 2) if heads_first else attended).flatten(2)
    return agree(formula.evaluate([attended], dict(sizes)).flatten(0, -2), expected.flatten(0, -2))
