"""A linear layer as a value, with any LoRA."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.ops.blocks.fused.function import Fused, run_fused
from fusedformer.ops.blocks.fused.projections import PROJECTIONS
from fusedformer.ops.dropout import torch_dropout
from fusedformer.ops.support.backends import use_kernels
from fusedformer.ops.support.checks import check_probability, check_tensor
from fusedformer.ops.support.matmuls import in_shape_of
from fusedformer.ops.support.precision import autocast_dtype, cast, matmul_dtype
from fusedformer.ops.support.trees import flatten
from fusedformer.ops.torch_path.linear import linear


class Lora(NamedTuple):
    """Adds `scale * dropout(x) @ a.T @ b.T` to a projection. `a` and `b` may be fp32 beside a 16-bit weight."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float
    dropout_p: float


class Projection(NamedTuple):
    """`x @ weight.T + bias`, plus any LoRA. One that is kept must hold parameters, and no views of them."""

    weight: Tensor
    bias: Tensor | None = None
    lora: Lora | None = None
    transposed: bool = False  # `weight` is [in, out], as in GPT-2's Conv1D

    @property
    def matrix(self) -> Tensor:
        """The weight as [out, in]."""
        return self.weight.T if self.transposed else self.weight

    @property
    def out_features(self) -> int:
        return self.weight.shape[1 if self.transposed else 0]

    @property
    def in_features(self) -> int:
        return self.weight.shape[0 if self.transposed else 1]

    @property
    def is_trainable(self) -> bool:
        lora = () if self.lora is None else (self.lora.a, self.lora.b)
        return any(tensor is not None and tensor.requires_grad for tensor in (self.weight, self.bias, *lora))


ProjectionLike = Projection | Callable[[Tensor], Tensor]  # a callable, such as a hooked or quantised module, is called


def check_projection(
    op: str, name: str, projection: ProjectionLike, x: Tensor, in_features: int | str, out_features: int | str = "out"
) -> None:
    """Require a projection that suits activations like `x`. A size that is a string may be anything."""
    if not isinstance(projection, Projection):
        if not callable(projection):
            raise TypeError(f"{op}: {name} must be an ff.Linear or a module, not {type(projection).__name__}")
        return
    weight, bias, lora, transposed = projection
    device = x.device
    shape = (in_features, out_features) if transposed else (out_features, in_features)
    check_tensor(op, name + ".weight", weight, shape=shape, device=device)
    if bias is not None:
        check_tensor(op, name + ".bias", bias, dtypes=(weight.dtype,), shape=(projection.out_features,), device=device)
    if lora is not None:
        check_tensor(op, name + ".lora.a", lora.a, shape=("rank", projection.in_features), device=device)
        shape = projection.out_features, lora.a.shape[0]
        check_tensor(op, name + ".lora.b", lora.b, dtypes=(lora.a.dtype,), shape=shape, device=device)
        check_probability(op, name + ".lora.dropout_p", lora.dropout_p)


def check_dtype(op: str, name: str, projection: ProjectionLike | None, dtype: torch.dtype) -> None:
    """Require a weight that has, or that autocast would give, the dtype of the matmuls."""
    if isinstance(projection, Projection) and not _runs_in(projection.weight, dtype):
        raise TypeError(f"{op}: {name}.weight has dtype {projection.weight.dtype}, expected {dtype}")


def _runs_in(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype == dtype or matmul_dtype(tensor) == dtype


def as_fused(projections: Sequence[ProjectionLike | None], dtype: torch.dtype) -> tuple[Projection, ...] | None:
    """Return the projections if the fused blocks can run them all in `dtype`."""
    fused = []
    for each in projections:
        if not (isinstance(each, Projection) and _runs_in(each.weight, dtype)):
            return None
        # bf16 has the range of fp32 adapters. In fp16, and with no loss scale, their gradients would underflow.
        if each.lora is not None and not (dtype == torch.bfloat16 or _runs_in(each.lora.a, dtype)):
            return None
        fused.append(each)
    return tuple(fused)


def count_lora_dropouts(projections: Iterable[Projection]) -> int:
    return sum([each.lora is not None and each.lora.dropout_p > 0 for each in projections])


def project(projection: ProjectionLike, x: Tensor) -> Tensor:
    """Return one checked projection of `x`."""
    if not isinstance(projection, Projection):
        return projection(x)
    if projection.lora is None:
        return linear(x, projection.matrix, projection.bias)
    fused = _project_fused([projection], x)
    if fused is not None:
        return fused
    a, b, scale, dropout_p = projection.lora
    out = linear(x, projection.matrix, projection.bias)
    source = x if autocast_dtype(x) is not None else cast(x, a.dtype)
    update = linear(linear(torch_dropout(source, dropout_p), a), b)
    return cast(torch.add(out, update, alpha=scale), out.dtype)


def project_each(projections: Sequence[ProjectionLike], x: Tensor) -> Sequence[Tensor]:
    """Return several checked projections of one source, from one matmul where that is the quicker."""
    group = [each for each in projections if isinstance(each, Projection)]
    together = None
    if len(group) == len(projections) > 1:
        if any(each.lora is not None for each in group):
            together = _project_fused(group, x)
        elif not _has_few_rows(x):
            together = _project_concatenated(group, x)
    if together is None:
        return [project(each, x) for each in projections]
    return together.split([each.out_features for each in group], -1)


def _has_few_rows(x: Tensor) -> bool:
    """Whether copying the weights together would cost much beside their matmul."""
    return not torch.compiler.is_compiling() and math.prod(x.shape[:-1]) < x.shape[-1]


def _project_concatenated(group: Sequence[Projection], x: Tensor) -> Tensor:
    bias = None
    if any(each.bias is not None for each in group):
        bias = torch.cat(
            [each.weight.new_zeros(each.out_features) if each.bias is None else each.bias for each in group]
        )
    return linear(x, torch.cat([each.matrix for each in group]), bias)


def _project_fused(group: Sequence[Projection], x: Tensor) -> Tensor | None:
    """Return the outputs side by side, or None where the fused Function does not apply."""
    dtype = matmul_dtype(x)
    if torch.compiler.is_compiling() or as_fused(group, dtype) is None or not use_kernels("LoRA", x):
        return None
    structure, tensors = flatten(tuple(group))
    fused = Fused(PROJECTIONS, dtype, (structure,), tensors, lora_dropouts=count_lora_dropouts(group))
    out, _ = run_fused([fused], x, None, [None])
    return in_shape_of(x, out)
