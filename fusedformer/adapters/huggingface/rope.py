"""A function `(q, k, cos, sin) -> (q, k)` that is observed to be RoPE, on the fused op."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.adapters.gating import is_dense, should_fuse
from fusedformer.adapters.matching.rotations import RotaryFunctionPlan, match_rotary_function
from fusedformer.adapters.observing.recorder import observe
from fusedformer.adapters.observing.signatures import Signature, remember
from fusedformer.adapters.observing.sizes import BATCH, LENGTH
from fusedformer.adapters.parts.describing import Finding
from fusedformer.adapters.parts.rope import one_column_per_pair
from fusedformer.adapters.refusal import Refusal
from fusedformer.ops.rotary import rope
from fusedformer.ops.support.guard import Snapshot, is_plain
from fusedformer.ops.support.precision import autocast_dtype

_findings: dict[Hashable, Finding] = {}


def try_rotary_function(function: Any) -> bool | None:
    """True for RoPE that we can fuse, False for another function of heads and tables, and None for all else."""
    takes_four = inspect.isfunction(function) and len(inspect.signature(function).parameters) >= 4
    if not takes_four and not isinstance(function, nn.Module):  # the `kernels` package turns functions into modules
        return None
    found = [_find(function, 8, width, torch.float32, torch.float32, ()) for width in (8, 4)]
    if any(isinstance(finding.plan, RotaryFunctionPlan) for finding in found):
        return True
    return False if any(finding.plan is not None for finding in found) else None


def _find(
    function: Callable[..., Any],
    head_size: int,
    table_width: int,
    dtype: torch.dtype,
    table_dtype: torch.dtype,
    keywords: tuple[tuple[str, Any], ...],
) -> Finding:
    """Its plan is a `Refusal` if the function computes something else, and None if it cannot be called like this."""
    key = function, head_size, table_width, dtype, table_dtype, keywords
    finding = _findings.get(key)
    if finding is None or not finding.watched.holds():
        q, k = (("tensor", (BATCH, heads, LENGTH, head_size), dtype, True) for heads in (4, 2))
        table = "tensor", (BATCH, LENGTH, table_width), table_dtype, False
        signature = Signature((*enumerate((q, k, table, table)), *keywords), torch.device("cpu"), None, True)
        finding = Finding(None, Snapshot(()))
        try:
            observation = observe(nn.Module(), lambda _, *args, **kwargs: function(*args, **kwargs), signature)
            finding = Finding(Refusal(), observation.watched)
            finding = Finding(match_rotary_function(observation), observation.watched)
        except Refusal:
            pass
        remember(_findings, key, finding)
    return finding


def apply_rotary(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """`stock(q, k, cos, sin)`"""
    if len(args) != 4 or not _fits(*args) or not all(type(value) is int for value in kwargs.values()):
        return stock(*args, **kwargs)
    if isinstance(stock, nn.Module) and not is_plain(stock):
        return stock(*args, **kwargs)
    q, k, cos, sin = args
    plan = _find(stock, q.shape[-1], cos.shape[-1], q.dtype, cos.dtype, tuple(kwargs.items())).plan
    if not isinstance(plan, RotaryFunctionPlan):
        return stock(*args, **kwargs)
    cos, sin = (one_column_per_pair(table, plan.rotation.layout) for table in (cos, sin))
    if cos is None or sin is None:
        return stock(*args, **kwargs)
    q, k = rope(q, k, cos, sin, interleaved=plan.rotation.interleaved)
    if torch.is_grad_enabled() and autocast_dtype(q):  # otherwise a KV cache may count on the stock dtype
        return q, k
    return q.to(plan.dtype), k.to(plan.dtype)


def _fits(q: Any, k: Any, cos: Any, sin: Any) -> bool:
    """The compiler fuses the stock function by itself."""
    return (
        isinstance(q, Tensor)
        and len(shape := q.shape) == 4
        and should_fuse("rope", q, shape[1] * shape[3])
        and not torch.compiler.is_compiling()
        and all(x is not None and is_dense(x) for x in (k, cos, sin))
        and (q.shape[0], q.shape[2:], q.dtype) == (k.shape[0], k.shape[2:], k.dtype)
        and (cos.shape, cos.dtype) == (sin.shape, sin.dtype)
        and cos.shape[:-1] in ((1, q.shape[2]), (q.shape[0], q.shape[2]))
    )
