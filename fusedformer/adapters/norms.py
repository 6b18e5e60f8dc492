"""Any module that computes LayerNorm or RMSNorm, on the norm kernel."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.adapters.adapter import Adapter, Fusions, fall_back
from fusedformer.adapters.conditions import engages, is_bare, is_dense
from fusedformer.adapters.known_code import is_own_code
from fusedformer.adapters.symbols import Atom, Symbol, Untraceable
from fusedformer.adapters.tracing import ALL_DTYPES, Path, Recogniser, Trace, follow
from fusedformer.ops.norm import add_layer_norm, add_rms_norm
from fusedformer.ops.support.modules import Norm
from fusedformer.ops.support.precision import autocast_dtype

Dropout = nn.Module | float
"""A dropout module, or the rate that holds for this call."""


class _Plan(NamedTuple):
    weight: Path | None
    bias: Path | None
    eps: float
    rms: bool
    weight_offset: float
    out_dtypes: tuple[torch.dtype, ...]  # what the stock code returns in each of ALL_DTYPES


def _match(trace: Trace) -> _Plan:
    x, out = trace.run(ALL_DTYPES[0])
    parameters = {atom.detail for atom in out.atoms("weight")}
    eps = next((atom.operand.terms.get(frozenset(), 0) for atom in out.atoms("base")), -1)
    roles = itertools.permutations([*parameters, None, None], 2) if eps >= 0 and not trace.calls else ()
    for (weight, bias), rms, offset in itertools.product(roles, (True, False), (0, 1)):
        if not (rms and bias) and _formula(x, weight, bias, eps, rms, offset).formula == out.formula:
            break
    else:
        raise Untraceable("computes something other than LayerNorm or RMSNorm")
    outs = [trace.run(dtypes)[1] for dtypes in ALL_DTYPES]
    if any(other.formula != out.formula for other in outs):
        raise Untraceable("computes something else in another dtype")
    if any(follow(trace.root, path).dim() != 1 for path in parameters):
        raise Untraceable("has a weight with several axes")
    return _Plan(weight, bias, float(eps), rms, float(offset), tuple(other.dtype for other in outs))


def _formula(x: Symbol, weight: Path | None, bias: Path | None, eps: float, rms: bool, offset: int) -> Symbol:
    normed = (x if rms else x - x.mean(-1, True)).rms_norm([None], eps=eps)
    scaled = normed if weight is None else normed * (offset + x.of(Atom("weight", weight)))
    return scaled if bias is None else scaled + x.of(Atom("weight", bias))


_plan_of = Recogniser(_match)
_DTYPES_INDEX = {tuple(dtypes): index for index, dtypes in enumerate(ALL_DTYPES)}


@dataclass(frozen=True)
class NormAdapter(Adapter):
    width: int | None = None  # the model's, for a norm of each head

    def takes(self, module: Any, x: Any) -> bool:
        return engages("swap", x, width=self.width)

    def fusions(self, module: Any) -> Fusions:
        plan = _plan_of(module)
        return {"norm": plan if isinstance(plan, str) else None}

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        found = _read(module, x, x.dtype)
        if isinstance(found, str):
            return fall_back(module, found)
        return _run(found[0], x, None, out_dtype=found[1])


def recognise_norm(module: nn.Module, width: int | None = None) -> NormAdapter | str:
    plan = _plan_of(module)
    return plan if isinstance(plan, str) else NormAdapter(width)


def _read(module: nn.Module, x: Tensor, dtype: torch.dtype) -> tuple[Norm, torch.dtype] | str:
    plan = _plan_of(module)
    if isinstance(plan, str):
        return plan
    weight = None if plan.weight is None else follow(module, plan.weight)
    bias = None if plan.bias is None else follow(module, plan.bias)
    if not (is_dense(weight) and is_dense(bias)):
        return "its weights are sharded or quantised"
    if weight is None and x.shape[-1:] != tuple(getattr(module, "normalized_shape", x.shape[-1:])):
        return "its input has another width"
    weight_dtype = dtype if weight is None else weight.dtype
    index = _DTYPES_INDEX.get((dtype, weight_dtype, x.is_cuda and autocast_dtype(x) is not None))
    if index is None or (bias is not None and bias.dtype != weight_dtype):
        return "no kernel takes its mix of dtypes"
    return Norm(weight, bias, plan.eps, plan.rms, plan.weight_offset), plan.out_dtypes[index]


def as_norm(module: nn.Module, x: Tensor, dtype: torch.dtype | None = None) -> tuple[Norm, torch.dtype] | None:
    """(a norm module as data, the dtype that it returns for rows like `x` in `dtype`); None if it has to be called."""
    found = _read(module, x, dtype or x.dtype) if is_bare(module) else ""
    return None if isinstance(found, str) else found


def norm_obstacle(module: nn.Module) -> str | None:
    """Why a block must call this norm as a module, if it must."""
    if isinstance(_plan_of(module), str):
        return f"{type(module).__name__} is no plain LayerNorm or RMSNorm"
    return None if is_bare(module) else "the norm has hooks"


def add_and_norm(module: nn.Module, x: Tensor, residual: Tensor, dropout: Dropout, return_sum: bool = False) -> Any:
    """`module(dropout(x) + residual)`, and with `return_sum` that sum too."""
    rate = dropout_rate(dropout)
    if rate is None:
        x, rate = drop(dropout, x), 0.0
    if (
        residual.shape == x.shape
        and is_dense(x)
        and is_dense(residual)
        and (x.dtype, residual.dtype, False) in _DTYPES_INDEX
    ):
        found = as_norm(module, x, torch.promote_types(x.dtype, residual.dtype))
        result = found and _run(found[0], x, residual, dropout_p=rate, return_sum=return_sum, out_dtype=found[1])
        if result is not None:
            return result
    summed = residual + drop(rate, x)
    return (module(summed), summed) if return_sum else module(summed)


def _run(norm: Norm, x: Tensor, residual: Tensor | None, **options: Any) -> Any:
    """None where the stock code would broadcast, or raise its own error."""
    for parameter in (norm.weight, norm.bias):
        if parameter is not None and parameter.shape[0] != x.shape[-1]:
            return None
    if norm.rms:
        return add_rms_norm(x, residual, norm.weight, eps=norm.eps, weight_offset=norm.weight_offset, **options)
    return add_layer_norm(
        x, residual, norm.weight, norm.bias, eps=norm.eps, weight_offset=norm.weight_offset, **options
    )


def dropout_rate(dropout: Dropout) -> float | None:
    """None if the module has to be called."""
    if not isinstance(dropout, nn.Module):
        return dropout
    if type(dropout) is not nn.Dropout or not is_bare(dropout) or not is_own_code(nn.Dropout.forward, "torch."):
        return None
    return dropout.p if dropout.training else 0.0


def drop(dropout: Dropout, x: Tensor) -> Tensor:
    if isinstance(dropout, nn.Module):
        return dropout(x)
    return F.dropout(x, dropout) if dropout else x
