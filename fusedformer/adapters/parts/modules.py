"""Modules that are one norm, one MLP, or BERT's projection with its add and norm."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.adapters.gating import is_ordinary, should_fuse
from fusedformer.adapters.installing import Fusions
from fusedformer.adapters.matching.layers import OutputPlan, match_output
from fusedformer.adapters.matching.mlps import MlpModulePlan, MlpPlan, match_mlp
from fusedformer.adapters.matching.norms import NormPlan, match_norm
from fusedformer.adapters.matching.reader import ProjectionPlan
from fusedformer.adapters.observing.signatures import Arguments
from fusedformer.adapters.observing.twins import follow
from fusedformer.adapters.parts.describing import Part
from fusedformer.ops.blocks import Mlp, Projection, ProjectionLike, Residual, drop, project, read_projection
from fusedformer.ops.norm import Norm, normalise


def bind_norm(module: nn.Module, plan: NormPlan | None) -> Norm | None:
    if plan is None:
        return None
    weight = None if plan.weight is None else follow(module, plan.weight)
    bias = None if plan.bias is None else follow(module, plan.bias)
    return Norm(weight, bias, plan.eps, plan.rms, plan.weight_offset)


def bind_projection(module: nn.Module, plan: ProjectionPlan, is_packed: bool = False) -> ProjectionLike:
    if plan.module is not None:
        layer = follow(module, plan.module)
        return read_projection(layer) or _Called(layer, is_packed)
    assert plan.weight is not None
    bias = None if plan.bias is None else follow(module, plan.bias)
    return Projection(follow(module, plan.weight), bias, None, plan.transposed)


class _Called:
    """A linear layer that has to be called. Packed rows reach it as one sequence, since it was observed on those."""

    def __init__(self, layer: nn.Module, on_packed_rows: bool) -> None:
        self.on_packed_rows = on_packed_rows
        self.layer = layer
        self.weight = getattr(layer, "weight", None)  # for its dtype

    def __call__(self, x: Tensor) -> Tensor:
        return self.layer(x.unsqueeze(0)).squeeze(0) if self.on_packed_rows else self.layer(x)


def bind_mlp(module: nn.Module, plan: MlpPlan, is_packed: bool = False) -> Mlp:
    up = bind_projection(module, plan.up, is_packed)
    down = bind_projection(module, plan.down, is_packed)
    gate = None if plan.gate is None else bind_projection(module, plan.gate, is_packed)
    return Mlp(up, down, plan.activation, gate, plan.gate_first, plan.dropout_p)


def mlp_fusions(mlp: Mlp) -> Fusions:
    if all(layer is None or isinstance(layer, Projection) for layer in (mlp.up, mlp.gate, mlp.down)):
        return {"feed-forward": None}
    return {"activation": None, "projections": "they are called, since one has hooks, or is no nn.Linear or plain LoRA"}


@dataclasses.dataclass(frozen=True)
class NormModule(Part):
    width: int | None = None  # the model's, for a norm of each head

    match = staticmethod(match_norm)

    @staticmethod
    def bind(module: nn.Module, plan: NormPlan) -> tuple[Norm | None, torch.dtype]:
        return bind_norm(module, plan), plan.dtype

    def takes(self, module: nn.Module, x: Any) -> bool:
        return should_fuse("swap", x, self.width)

    def apply(self, module: nn.Module, description: tuple[Norm, torch.dtype], arguments: Arguments) -> Tensor | None:
        norm, dtype = description
        x = arguments[0]
        if not _suits(norm, x.dtype) or dtype not in (x.dtype, torch.float32):
            return None
        return normalise("norm", norm, x, dtype)


def _suits(norm: Norm, dtype: torch.dtype) -> bool:
    """The kernel takes weights in the dtype of its input, or in fp32."""
    return all(each is None or each.dtype in (dtype, torch.float32) for each in (norm.weight, norm.bias))


@dataclasses.dataclass(frozen=True)
class MlpModule(Part):
    match = staticmethod(match_mlp)

    @staticmethod
    def bind(module: nn.Module, plan: MlpModulePlan) -> tuple[Mlp, float]:
        return bind_mlp(module, plan.mlp), plan.dropout_p

    def apply(self, module: nn.Module, description: tuple[Mlp, float], arguments: Arguments) -> Tensor:
        mlp, dropout_p = description
        return drop(dropout_p, mlp.run(arguments[0]))


@dataclasses.dataclass(frozen=True)
class OutputModule(Part):
    width: int | None = None  # the model's, which is not its input's

    match = staticmethod(match_output)

    @staticmethod
    def bind(module: nn.Module, plan: OutputPlan) -> tuple[ProjectionLike, Residual, torch.dtype]:
        residual = Residual(None, bind_norm(module, plan.norm), plan.dropout_p)
        return bind_projection(module, plan.projection), residual, plan.norm.dtype

    def takes(self, module: nn.Module, x: Any) -> bool:
        return should_fuse("swap", x, token_width=self.width)

    def apply(
        self, module: nn.Module, description: tuple[ProjectionLike, Residual, torch.dtype], arguments: Arguments
    ) -> Any:
        projection, residual, dtype = description
        x, added = [value for value in arguments.values() if isinstance(value, Tensor)]
        if x.shape[:-1] != added.shape[:-1] or not is_ordinary(added) or added.dtype not in (x.dtype, torch.float32):
            return None
        return residual.add(project(projection, x), added, dtype=dtype)
