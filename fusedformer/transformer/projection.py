"""Linear maps whose weights are cast for autocast many at a time."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.ops.precision import product_dtype

Weights = dict[nn.Module, tuple[Tensor, Tensor]]
"""Each projection's weight and bias, in the dtype of the products."""


class Projection(nn.Module):
    """Holds what `nn.Linear` holds, and is never called: layers use the copies that `product_weights` makes."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.bias = nn.Parameter(torch.empty(out_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]} -> {self.weight.shape[0]}"


def product_weights(module: nn.Module) -> Weights:
    """The weights of all projections in `module`. Autocast would launch a cast for each, both ways."""
    projections = [child for child in module.modules() if isinstance(child, Projection)]
    tensors: Any = [tensor for projection in projections for tensor in (projection.weight, projection.bias)]
    dtype = product_dtype(tensors[0])
    if torch.compiler.is_compiling():
        tensors = [tensor.to(dtype) for tensor in tensors]
    elif dtype != tensors[0].dtype:
        tensors = _CastTogether.apply(dtype, *tensors)
    return {projection: (tensors[2 * index], tensors[2 * index + 1]) for index, projection in enumerate(projections)}


def _cast_together(tensors: tuple[Tensor, ...], dtype: torch.dtype) -> tuple[Tensor, ...]:
    copies = tuple(torch.empty_like(tensor, dtype=dtype) for tensor in tensors)
    torch._foreach_copy_(copies, tensors)
    return copies


class _CastTogether(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype = tensors[0].dtype
        copies = _cast_together(tensors, dtype)
        ctx.mark_non_differentiable(*(copy for copy, old in zip(copies, tensors, strict=True) if not old.requires_grad))
        return copies

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_cast_together(gradients, ctx.dtype)
