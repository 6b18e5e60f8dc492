"""What surrounds either sublayer: `post_norm(dropout(sublayer(pre_norm(x))) + residual)`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.calls import Norm, NormOptions
from fusedformer.ops.dropout import torch_dropout
from fusedformer.ops.norm import NormLike, Result, add_norm, check_norm, dropout_add, dtypes_beside, normalise
from fusedformer.ops.support.checks import check_probability

Dropout = float | Callable[[Tensor], Tensor]  # a rate, or a module that has to be called
Stream = tuple[Tensor, Tensor | None]  # `x` and the residual, where None stands for `x` itself


def rate_of(dropout: Dropout) -> float:
    """Return the rate that our ops apply, which is 0 where a module does the dropping."""
    return 0.0 if callable(dropout) else float(dropout)


def drop(dropout: Dropout, x: Tensor) -> Tensor:
    return dropout(x) if callable(dropout) else torch_dropout(x, dropout)


def as_stream(result: Result) -> Stream:
    """Return a sublayer's result as the next one's input."""
    if isinstance(result, Tensor):
        return result, None
    x, residual = result
    return x, None if residual is x else residual


class Residual(NamedTuple):
    pre_norm: NormLike | None = None
    post_norm: NormLike | None = None
    dropout: Dropout = 0.0
    return_sum: bool = False  # give (result, the sum that entered `post_norm`)

    def check(self, op: str, x: Tensor) -> None:
        if not callable(self.dropout):
            check_probability(op, "dropout_p", self.dropout)
        check_norm_like(op, "pre_norm", self.pre_norm, x)
        check_norm_like(op, "post_norm", self.post_norm, x)

    def branch_input(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return `pre_norm(x)`. A `Norm` gives `dtype`, by default that of `x`."""
        return x if self.pre_norm is None else normalise("pre_norm", self.pre_norm, x, dtype)

    def add(
        self, branch: Tensor, residual: Tensor, seed: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Result:
        """Return `post_norm(dropout(branch) + residual)`, from the single ops.

        The terms have one shape. A `Norm` gives `dtype`, by default the residual's.
        """
        if callable(self.dropout):
            branch = self.dropout(branch)
        rate = rate_of(self.dropout)
        if isinstance(self.post_norm, Norm):
            options = NormOptions(rate, dtype or residual.dtype, bool(self.return_sum))
            return add_norm("post_norm", branch, residual, self.post_norm, options, seed)
        summed = dropout_add("dropout", branch, residual, rate, seed)
        out = summed if self.post_norm is None else self.post_norm(summed)
        return (out, summed) if self.return_sum else out


def check_norm_like(op: str, name: str, norm: NormLike | None, x: Tensor) -> None:
    if isinstance(norm, Norm):
        check_norm(op, name + ".", norm, x.shape[-1], dtypes_beside(x.dtype), x.device)
    elif not (norm is None or callable(norm)):
        raise TypeError(f"{op}: {name} must be an ff.Norm or a callable, not {type(norm).__name__}")
