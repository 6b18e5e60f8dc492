"""A Transformer block as a list of sublayers, run so that each residual add joins the norm that follows it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from fusedformer.adapters.adapter import Fusions
from fusedformer.adapters.norms import Dropout, add_and_norm, drop, norm_obstacle


class Sublayer(NamedTuple):
    branch: Callable[[Tensor], Tensor]
    dropout: Dropout  # on the branch's output
    norm: nn.Module


def run_block(x: Tensor, sublayers: Sequence[Sublayer], norm_first: bool) -> Tensor:
    if not norm_first:
        for branch, dropout, norm in sublayers:
            x = add_and_norm(norm, branch(x), x, dropout)
        return x
    normed = sublayers[0].norm(x)
    for index, (branch, dropout, _) in enumerate(sublayers[:-1]):
        normed, x = add_and_norm(sublayers[index + 1].norm, branch(normed), x, dropout, return_sum=True)
    return x + drop(sublayers[-1].dropout, sublayers[-1].branch(normed))


def block_fusions(norms: Iterable[nn.Module]) -> Fusions:
    return {"add + norm": next(filter(None, map(norm_obstacle, norms)), None)}
