"""Launchers as opaque torch ops, which `torch.compile` and selective checkpointing treat as one node.

An op is written as an annotated function, and its schema is derived from that. An argument that is a NamedTuple
reaches torch field by field, and our code whole.
"""

import functools
import inspect
import itertools
import pkgutil
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusedformer import _torch_compat
from fusedformer.kernels.launching import replay

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("fusedformer", "DEF")


class _Signature:
    """Translates between a function's arguments and result, and the flat ones of its torch op."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._types = typing.get_type_hints(function)
        self._result = self._types.pop("return")
        self._is_group = tuple(map(_is_named_tuple, self._types.values()))
        self._result_is_group = _is_named_tuple(self._result)

    def schema(self, name: str, mutates: Sequence[str]) -> str:
        parameters: dict[str, Any] = {}
        for parameter, kind in self._types.items():
            if _is_named_tuple(kind):
                parameters |= {f"{parameter}_{field}": type_ for field, type_ in typing.get_type_hints(kind).items()}
            else:
                parameters[parameter] = kind

        def prototype() -> None: ...

        positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
        prototype.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [inspect.Parameter(name, positional, annotation=kind) for name, kind in parameters.items()],
            return_annotation=self._flat_result(),
        )
        return torch.library.infer_schema(prototype, mutates_args=mutates, op_name=name)

    def _flat_result(self) -> Any:
        """A schema cannot say that a result may be None, but an op can return None for any tensor."""
        if self._result_is_group:
            return tuple[(Tensor,) * len(self._result._fields)]  # type: ignore[misc]
        if typing.get_origin(self._result) is tuple:
            return tuple[(Tensor,) * len(typing.get_args(self._result))]  # type: ignore[misc]
        return None if self._result is type(None) else self._result

    def flatten(self, arguments: Sequence[Any]) -> list[Any]:
        flat: list[Any] = []
        for argument, is_group in zip(arguments, self._is_group, strict=True):
            if is_group:
                flat.extend(argument)
            else:
                flat.append(argument)
        return flat

    def unflatten(self, flat: Sequence[Any]) -> list[Any]:
        values = iter(flat)
        return [
            kind._make(itertools.islice(values, len(kind._fields))) if is_group else next(values)
            for kind, is_group in zip(self._types.values(), self._is_group, strict=True)
        ]

    def result(self, flat: Any) -> Any:
        return self._result(*flat) if self._result_is_group else flat


def _is_named_tuple(kind: object) -> bool:
    return hasattr(kind, "_fields")


def _register(
    name: str, signature: _Signature, run: Callable[..., Any], fake: Callable[..., Any], mutates: Sequence[str]
) -> Callable[..., Any]:
    _library.define(signature.schema(name, mutates))
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, lambda *flat: fake(*signature.unflatten(flat)), "Meta")
    return getattr(torch.ops.fusedformer, name).default


def define_op(name: str, implementation: Function, fake: Callable[..., Any], mutates: Sequence[str] = ()) -> Function:
    """`implementation` as the op `fusedformer::<name>`. `fake` takes the same arguments, and only allocates."""
    signature = _Signature(implementation)
    op = _register(name, signature, lambda *flat: implementation(*signature.unflatten(flat)), fake, mutates)

    def call(*arguments: Any) -> Any:
        return signature.result(op(*signature.flatten(arguments)))

    return typing.cast(Function, call)


def kernel_op(name: str, launcher: str, mutates: Sequence[str] = ()) -> Callable[[Function], Function]:
    """Turn a function that allocates an op's outputs into the op `fusedformer::<name>`, called by position.

    The function alone is the op's fake. The real op then calls `launcher(outputs, *arguments)`, named as
    "module:function" inside `fusedformer.kernels` so that Triton is imported by the first call.

    A call like an earlier one is replayed (see `kernels/launching/replay.py`), past the dispatcher if nothing
    listens there.
    """

    @functools.cache
    def fill() -> Callable[..., None]:
        return pkgutil.resolve_name(f"fusedformer.kernels.{launcher}")

    def register(allocate: Function) -> Function:
        signature = _Signature(allocate)

        def allocate_and_launch(flat: Sequence[Any]) -> Any:
            arguments = signature.unflatten(flat)
            outputs = allocate(*arguments)
            fill()(outputs, *arguments)
            return outputs

        recordings = replay.Recordings(allocate_and_launch)
        op = _register(name, signature, lambda *flat: recordings.run(flat), allocate, mutates)

        def call(*arguments: Any) -> Any:
            flat = signature.flatten(arguments)
            if not torch.compiler.is_compiling():
                outputs = recordings.replay(flat)
                if outputs is not replay.NOT_RECORDED:
                    return outputs
            return signature.result(op(*flat))

        return typing.cast(Function, call)

    return register


def recorded(function: Function) -> Function:
    """Replay a function that calls kernel ops as a whole, which spares its own host time too.

    It must keep the rules in `kernels/launching/replay.py`. Its arguments are tensors, or hashable and hold none.
    """
    recordings = replay.Recordings(lambda arguments: function(*arguments))

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*arguments)
        outputs = recordings.replay(arguments)
        return recordings.record(arguments) if outputs is replay.NOT_RECORDED else outputs

    return typing.cast(Function, call)


def round_size(size: int, significant_bits: int) -> int:
    """Round up, so that few shapes occur: recordings and matmul libraries' plans are kept for each shape."""
    step = 2 ** max(size.bit_length() - significant_bits, 0)
    return size + -size % step


def first_order_only(backward: Function) -> Function:
    """Marks a Function's backward that autograd cannot differentiate, and makes asking for that an error.

    `once_differentiable` stays silent unless the incoming gradient requires grad, which a loss's never does.
    """

    @functools.wraps(backward)
    def checked(ctx: Any, *gradients: Any) -> Any:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError(
                f"{backward.__qualname__}: the fused kernels have no second derivative, which create_graph=True "
                "asks for; run the forward pass inside `with ff.backend('torch'):`"
            )
        return backward(ctx, *gradients)

    return typing.cast(Function, checked)


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd will record a call on these. If not, ops skip their Function and save nothing."""
    if _torch_compat.in_forward_mode() and any(map(_has_tangent, tensors)):
        return True  # a Function refuses a tangent, which a bare op would silently drop
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _has_tangent(tensor: Tensor | None) -> bool:
    return tensor is not None and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def apply(function: type[torch.autograd.Function], *arguments: Any) -> Any:
    """`function.apply(*arguments)`. The compiler refuses one tensor in two places, so there a repeat becomes a view."""
    if not torch.compiler.is_compiling():
        return function.apply(*arguments)
    return function.apply(
        *[
            value.view_as(value)
            if isinstance(value, Tensor) and any(value is other for other in arguments[:index])
            else value
            for index, value in enumerate(arguments)
        ]
    )


def run_at_trace_time(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its second of importing the compiler."""
    return _torch_compat.mark_as_constant(function)
