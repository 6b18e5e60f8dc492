"""Tensors whose values are computed only if something reads them.

They wait below autograd and autocast, which so treat them as any other tensor: views, changes in place, hooks and
custom Functions all keep their meaning.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer import _torch_compat
from fusedformer.ops.support.precision import without_autocast

aten = torch.ops.aten
_VIEWS = aten.view, aten.slice, aten.alias, aten.detach
_ELEMENTWISE = aten.add, aten.mul, aten.div, aten.tanh, aten.clone


class Pending:
    """A linear layer's output and the tensors made of it. One read computes them all, since it may also write."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.is_read = False
        self.tensors: list[weakref.ref[Deferred]] = []  # oldest first
        self.parameters = parameters  # the weight, and the bias if there is one
        self._edit_counts = [(parameter, _torch_compat.edit_count(parameter)) for parameter in parameters]

    def is_current(self) -> bool:
        """Whether the layer's parameters are as they were at its call."""
        return all(_torch_compat.edit_count(parameter) == count for parameter, count in self._edit_counts)

    def outlive_parameters(self) -> None:
        """Let an optimiser change them. That takes a copy, if someone has kept a tensor for later."""
        if any(tensor() is not None for tensor in self.tensors) and self.is_current():
            self.parameters[:] = [parameter.detach().clone() for parameter in self.parameters]
            self._edit_counts = []

    def compute(self) -> None:
        """Give its values to each tensor that is still in use."""
        self.is_read = True
        while self.tensors:
            tensor = self.tensors.pop(0)()
            if tensor is None:
                continue
            if not self.is_current():
                raise RuntimeError("swap: fuse_loss=True, but the output layer changed before its logits were used")
            with _torch_compat.without_subclass_functions(), torch.no_grad(), without_autocast(tensor):
                values = vars(tensor).pop("recipe")()
            with _torch_compat.kernels_alone():
                tensor.set_(values)


class Deferred(Tensor):
    """Has no memory until `pending` is read."""

    pending: Pending
    recipe: Callable[[], Tensor]

    @classmethod
    def like(cls, layout: Tensor, device: torch.device, pending: Pending, recipe: Callable[[], Tensor]) -> Tensor:
        """A tensor with the shape, strides and dtype of `layout`, which will hold what `recipe` returns."""
        tensor = _torch_compat.tensor_without_memory(cls, layout, device)
        tensor.pending = pending
        tensor.recipe = functools.cache(recipe)  # views of one tensor must share its memory
        pending.tensors.append(weakref.ref(tensor))
        return tensor

    @classmethod
    @_torch_compat.never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        found = [x for x in tensors_in((args, kwargs)) if isinstance(x, Deferred)]
        first = found[0]
        if len(found) == 1 and not first.pending.is_read and _can_wait(op, kwargs, first.device):
            return cls.like(_layout_of(op, args, kwargs), first.device, first.pending, _recipe_of(op, args, kwargs))
        for tensor in found:
            tensor.pending.compute()
        with _torch_compat.kernels_alone():
            if torch.Tag.inplace_view in op.tags:  # which changes the shape of this very tensor
                return op(*args, **kwargs)
            args, kwargs = map_tensors(lambda x: x.detach() if isinstance(x, Deferred) else x, (args, kwargs))
        return op(*args, **kwargs)

    def plain(self) -> Tensor:
        """Return the values in an ordinary tensor, through which gradients pass."""
        self.pending.compute()
        return self.view_as(self)

    # These read memory without an op.

    def data_ptr(self) -> int:
        return self.plain().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.plain().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self.plain().numpy(force=force)

    def tolist(self) -> Any:
        return self.plain().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)


def tensors_in(value: object) -> list[Tensor]:
    """Return those in nested tuples, lists and dicts."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def map_tensors(function: Callable[[Tensor], Tensor | None], value: Any) -> Any:
    """Return `value` with `function`'s result in the place of each tensor in its tuples, lists and dicts."""
    if type(value) in (tuple, list):
        return type(value)([map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {name: map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, dict) and dataclasses.is_dataclass(value):  # transformers' outputs
        return with_items(value, {name: map_tensors(function, item) for name, item in value.items()})
    return function(value) if isinstance(value, Tensor) else value


def with_items(output: Any, items: dict[str, Any]) -> Any:
    """Return one of transformers' outputs with other items. What a user's code has added to it stays."""
    if type(output) is dict:
        return items
    fields = type(output).__dataclass_fields__
    rebuilt = type(output)(**{name: item for name, item in items.items() if name in fields})
    for name, item in items.items():
        if name not in fields:
            rebuilt[name] = item
    if not torch.compiler.is_compiling():
        for name in vars(output).keys() - fields.keys() - items.keys():
            setattr(rebuilt, name, getattr(output, name))
    return rebuilt


def _can_wait(op: Any, kwargs: dict[str, Any], device: torch.device) -> bool:
    is_known = op.overloadpacket in (*_VIEWS, *_ELEMENTWISE, *_torch_compat.cast_and_reshape_ops())
    return is_known and "out" not in kwargs and kwargs.get("device", device) == device


def _recipe_of(op: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], Tensor]:
    """It holds its operand's recipe and not that tensor, whose `grad_fn` may hold the result in turn."""
    recipes = {index: x.recipe for index, x in enumerate(args) if isinstance(x, Deferred)}
    others = {index: x for index, x in enumerate(args) if index not in recipes}
    others |= {index: x.clone() for index, x in others.items() if isinstance(x, Tensor)}  # they may change meanwhile
    count = len(args)
    return lambda: op(*[recipes[i]() if i in recipes else others[i] for i in range(count)], **kwargs)


def _layout_of(op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Return the op's result on the meta device."""

    def on_meta(x: Tensor) -> Tensor:
        return torch.empty(0, dtype=x.dtype, device="meta").as_strided(x.shape, x.stride(), x.storage_offset())

    options = {name: value for name, value in kwargs.items() if name != "device"}
    return op(*map_tensors(on_meta, args), **options)


class DeferredLinear(torch.autograd.Function):
    """`F.linear` in `dtype`, as a tensor of `cls`. Its backward runs only if something has read the values."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, cls: type[Deferred]
    ) -> Tensor:
        parameters = [weight] if bias is None else [weight, bias]

        def recipe() -> Tensor:
            return F.linear(x.to(dtype), *(parameter.to(dtype) for parameter in parameters))

        ctx.save_for_backward(x, weight)
        layout = torch.empty(*x.shape[:-1], len(weight), dtype=dtype, device="meta")
        return cls.like(layout, x.device, Pending(parameters), recipe)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        grad_rows = grad_out.flatten(0, -2)
        with without_autocast(grad_out):
            grad_x = grad_out @ weight.to(grad_out.dtype) if needs_x else None
            grad_weight = grad_rows.T @ x.flatten(0, -2).to(grad_out.dtype) if needs_weight else None
            grad_bias = grad_rows.sum(0) if needs_bias else None
        return grad_x, grad_weight, grad_bias, None, None
