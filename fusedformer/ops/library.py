"""Launchers as opaque torch ops, which `torch.compile` and selective checkpointing treat as one node."""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusedformer.kernels import runtime

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("fusedformer", "DEF")


def define_op(schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Register `fusedformer::<schema>`, and return it."""
    name = _library.define(schema)
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    _library.impl(name, fake, "Meta")
    return getattr(torch.ops.fusedformer, name).default


def kernel_op(schema: str, launcher: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn a function that allocates an op's outputs into that op.

    The function alone is the op's fake. The real op then calls `launcher(outputs, *arguments)`, named as
    "module:function" inside `fusedformer.kernels` so that Triton is imported by the first call.
    """

    @functools.cache
    def fill() -> Callable[..., None]:
        return pkgutil.resolve_name(f"fusedformer.kernels.{launcher}")

    def register(allocate: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            runtime.gpu_of(arguments[0])  # raises for a CPU tensor that outlived interpret()
            outputs = allocate(*arguments)
            fill()(outputs, *arguments)
            return outputs

        return define_op(schema, run, allocate)

    return register


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd will record a call on these. If not, ops skip their Function and save nothing."""
    if forward_ad._current_level >= 0 and any(map(_has_tangent, tensors)):
        return True  # a Function refuses a tangent, which a bare op would silently drop
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _has_tangent(tensor: Tensor | None) -> bool:
    return tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None


def distinct(*tensors: Tensor | None) -> Sequence[Any]:
    """A Function's inputs. The compiler refuses one tensor in two places, so there a repeat becomes a view."""
    if not torch.compiler.is_compiling():
        return tensors
    return [
        tensor.view_as(tensor) if tensor is not None and any(tensor is other for other in tensors[:index]) else tensor
        for index, tensor in enumerate(tensors)
    ]


def run_at_trace_time(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its second of importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
