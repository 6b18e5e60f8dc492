"""What the two sublayers share: checking once for each kind of input, and the residual connection."""

import abc
from collections.abc import Hashable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from fusedformer.ops.blocks.residual import Residual
from fusedformer.ops.norm import Result, dtypes_beside
from fusedformer.ops.support.checks import check_tensor
from fusedformer.ops.support.precision import autocast_dtype, matmul_dtype
from fusedformer.ops.support.trees import Flat


class Checked(NamedTuple):
    """What follows from a sublayer's weights, for one kind of input."""

    dtype: torch.dtype  # of the matmuls
    fused: Flat | None = None  # the fused Function's parts, or None if the sublayer has to be composed
    lora_dropouts: int = 0
    head_size: int = 0  # of fused attention


class Sublayer(abc.ABC):
    """It holds its weights themselves, and copies nothing, so their values and `requires_grad` may change freely.

    Its owner builds a new one when their dtypes, shapes or devices change.
    """

    op: ClassVar[str]  # names it in errors

    def __init__(self, residual: Residual) -> None:
        self.residual = residual
        self._checked: dict[Hashable, Checked] = {}

    @abc.abstractmethod
    def _check(self, x: Tensor, dtype: torch.dtype, memory_width: int | None) -> None:
        """Raise unless the weights suit this input."""

    @abc.abstractmethod
    def _work_out(self, x: Tensor, dtype: torch.dtype, is_cross: bool) -> Checked:
        """Work out how the checked weights run."""

    def _checked_for(self, x: Tensor, residual: Tensor | None, memory_width: int | None = None) -> Checked:
        if residual is not None:
            check_tensor(self.op, "residual", residual, dtypes=dtypes_beside(x.dtype), shape=x.shape, device=x.device)
        is_compiling = torch.compiler.is_compiling()
        key = None if is_compiling else (x.dtype, autocast_dtype(x), x.device, x.shape[-1], memory_width)
        checked = None if is_compiling else self._checked.get(key)
        if checked is None:
            dtype = matmul_dtype(x)
            self.residual.check(self.op, x)
            self._check(x, dtype, memory_width)
            if is_compiling:  # the compiler gets the single ops, and fuses what lies between them itself
                return Checked(dtype)
            checked = self._checked[key] = self._work_out(x, dtype, memory_width is not None)
        return checked

    def _fused_result(self, out: Tensor, summed: Tensor | None) -> Result:
        if not self.residual.return_sum:
            return out
        return out, out if summed is None else summed

    def _composed_result(self, branch: Tensor, x: Tensor, residual: Tensor | None, seed: Tensor | None) -> Result:
        if branch.shape != x.shape:
            raise ValueError(
                f"{self.op}: the last projection gave shape {list(branch.shape)}, but x has {list(x.shape)}"
            )
        return self.residual.add(branch, x if residual is None else residual, seed, x.dtype)
