"""What surrounds either sublayer: `post_norm(dropout(sublayer(pre_norm(x))) + residual)`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.calls import Linear, Norm, NormOptions
from fusedformer.ops.norm import NormLike, add_norm, check_norm, dropout_add, dtypes_beside, normalise
from fusedformer.ops.support.checks import check_probability, check_rows, check_seed, check_tensor
from fusedformer.ops.support.modules import read_linear, read_norm
from fusedformer.ops.support.precision import matmul_dtype
from fusedformer.ops.torch_path.linear import linear

LinearLike = Linear | Callable[[Tensor], Tensor]


class Frame(NamedTuple):
    op: str
    x: Tensor
    residual: Tensor | None
    pre_norm: NormLike | None
    post_norm: NormLike | None
    dropout_p: float
    return_sum: bool
    dtype: torch.dtype  # of the matmuls

    def can_fuse(self) -> bool:
        """The compiler gets the single ops, and fuses what lies between them itself."""
        return not (callable(self.pre_norm) or callable(self.post_norm) or torch.compiler.is_compiling())

    def sublayer_input(self) -> Tensor:
        return self.x if self.pre_norm is None else normalise(self.op, self.pre_norm, self.x, self.dtype)

    def result(self, branch: Tensor, seed: Tensor | None) -> Any:
        """The block's result, composed from the single ops. `branch` is the sublayer's output."""
        op, x, post_norm = self.op, self.x, self.post_norm
        if branch.shape != x.shape:
            raise ValueError(f"{op}: the last projection gave shape {list(branch.shape)}, but x has {list(x.shape)}")
        residual = x if self.residual is None else self.residual
        if isinstance(post_norm, Norm):
            return add_norm(
                op, branch, residual, post_norm, NormOptions(self.dropout_p, x.dtype, self.return_sum), seed
            )
        summed = dropout_add(op, branch, residual, self.dropout_p, seed)
        out = summed if post_norm is None else post_norm(summed)
        return (out, summed) if self.return_sum else out


def checked_frame(
    op: str,
    x: Tensor,
    residual: Tensor | None,
    pre_norm: NormLike | None,
    post_norm: NormLike | None,
    dropout_p: float,
    return_sum: bool,
    seed: Tensor | None,
) -> Frame:
    check_rows(op, "x", x)
    if residual is not None:
        check_tensor(op, "residual", residual, dtypes=dtypes_beside(x.dtype), shape=x.shape, device=x.device)
    if seed is not None:
        check_seed(op, seed, x.device)
    check_probability(op, "dropout_p", dropout_p)
    pre_norm = None if pre_norm is None else checked_norm(op, "pre_norm", pre_norm, x)
    post_norm = None if post_norm is None else checked_norm(op, "post_norm", post_norm, x)
    return Frame(op, x, residual, pre_norm, post_norm, float(dropout_p), bool(return_sum), matmul_dtype(x))


def checked_norm(op: str, name: str, norm: NormLike, x: Tensor) -> NormLike:
    """A `Norm`, if that is given or can be read from a module, and otherwise the callable."""
    settings = norm if isinstance(norm, Norm) else read_norm(norm)
    if settings is not None:
        check_norm(op, name + ".", settings, x.shape[-1], dtypes_beside(x.dtype), x.device)
        return settings
    if not callable(norm):
        raise TypeError(f"{op}: {name} must be an ff.Norm or a callable, not {type(norm).__name__}")
    return norm


def checked_linear(
    frame: Frame, name: str, projection: LinearLike, in_features: int | str, out_features: int | str = "out"
) -> LinearLike:
    """A `Linear`, if that is given or can be read from a module, and otherwise the callable.

    A size that is a string may be anything.
    """
    tensors = projection if isinstance(projection, Linear) else read_linear(projection)
    if tensors is None:
        if not callable(projection):
            raise TypeError(f"{frame.op}: {name} must be an ff.Linear or a module, not {type(projection).__name__}")
        return projection
    weight, bias = tensors
    device = frame.x.device
    check_tensor(frame.op, name + ".weight", weight, shape=(out_features, in_features), device=device)
    if weight.dtype != frame.dtype and matmul_dtype(weight) != frame.dtype:
        raise TypeError(f"{frame.op}: {name}.weight has dtype {weight.dtype}, expected {frame.dtype}")
    if bias is not None:
        check_tensor(frame.op, name + ".bias", bias, dtypes=(weight.dtype,), shape=(weight.shape[0],), device=device)
    return tensors


def out_features_of(projection: LinearLike | None) -> int | str:
    """For `checked_linear`: unknown for a module that has to be called."""
    return projection.weight.shape[0] if isinstance(projection, Linear) else "any"


def project(projection: LinearLike, x: Tensor) -> Tensor:
    return linear(x, projection.weight, projection.bias) if isinstance(projection, Linear) else projection(x)
