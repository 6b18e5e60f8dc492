"""Logits that are never computed: they note what a model does to them, until it hands them to a cross-entropy."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.adapters.hf.heads import Reads
from fusedformer.ops.loss import linear_cross_entropy
from fusedformer.ops.support.checks import INDEX_DTYPES
from fusedformer.ops.support.precision import autocast_dtype

METHODS = {"contiguous", "flatten", "float", "reshape", "size", "tanh", "to", "view"}


@dataclasses.dataclass(eq=False)
class Logits:
    """`scale * linear(hidden)`, or with a soft cap `cap * tanh(scale * linear(hidden))`.

    Whatever does not keep that form computes them after all, and gives a tensor.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    losses: list[Tensor]  # those fused so far, from these logits or from any that were made of them
    reads: Reads | None  # if the model is unpadded
    scale: float = 1.0
    cap: float | None = None

    def _with(self, **changes: Any) -> "Logits":
        """`dataclasses.replace`, spelt out for the compiler of torch 2.11."""
        fields: Any = {"hidden": self.hidden, "bias": self.bias, "dtype": self.dtype, "scale": self.scale}
        return Logits(weight=self.weight, losses=self.losses, reads=self.reads, **fields | {"cap": self.cap} | changes)

    def compute(self) -> Tensor:
        out = F.linear(self.hidden, self.weight, self.bias).to(self.dtype)
        out = out if self.scale == 1 else out * self.scale
        return out if self.cap is None else out.tanh() * self.cap

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.hidden if name in ("device", "ndim") else self.compute(), name)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.hidden.shape[:-1], self.weight.shape[0]

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "Logits":
        return self

    def float(self) -> "Logits":
        return self._with(dtype=torch.float32)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and args in ((torch.float32,), (self.hidden.device,)):
            return self.float() if args[0] == torch.float32 else self
        return self.compute().to(*args, **kwargs)

    def view(self, *shape: Any) -> Any:
        if len(shape) < 2 or shape[-1] != self.weight.shape[0]:
            return self.compute().reshape(*shape)
        return self._with(hidden=self.hidden.reshape(*shape[:-1], self.hidden.shape[-1]))

    reshape = view

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Any:
        if end_dim in (-1, self.hidden.dim() - 1):
            return self.compute().flatten(start_dim, end_dim)
        return self._with(hidden=self.hidden.flatten(start_dim, end_dim))

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        slices = all(part is ... or isinstance(part, slice) for part in parts)
        reaches_last = len(parts) >= self.hidden.dim() or any(part is ... for part in parts)
        if slices and (not reaches_last or parts[-1] == slice(None)):
            return self._with(hidden=self.hidden[index])
        return self.compute()[index]

    def __mul__(self, factor: Any) -> Any:
        if isinstance(factor, Tensor) or factor <= 0:
            return self.compute() * factor
        return self._with(scale=self.scale * factor) if self.cap is None else self._with(cap=self.cap * factor)

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor)

    def __add__(self, bias: Any) -> Any:
        per_class = (
            isinstance(bias, Tensor) and bias.dim() in (1, 2) and bias.numel() == bias.shape[-1] == self.shape[-1]
        )
        if not per_class or self.scale != 1 or self.cap is not None:
            return self.compute() + bias
        total = bias.flatten() if self.bias is None else self.bias + bias.flatten()
        return self._with(bias=total.to(self.weight.dtype), dtype=torch.promote_types(self.dtype, bias.dtype))

    __rmul__, __radd__ = __mul__, __add__

    def tanh(self) -> Any:
        return self._with(cap=1.0) if self.cap is None else self.compute().tanh()

    def cross_entropy(
        self,
        target: Tensor,
        weight: Any = None,
        size_average: Any = None,
        ignore_index: int = -100,
        reduce: Any = None,
        reduction: str = "mean",
        label_smoothing: Any = 0.0,
    ) -> Tensor:
        """With torch's arguments."""
        options = {"weight": weight, "ignore_index": ignore_index, "reduction": reduction}
        options["label_smoothing"] = label_smoothing
        if self.hidden.dim() != 2 or target.dtype not in INDEX_DTYPES or size_average is not None or reduce is not None:
            return F.cross_entropy(self.compute(), target, size_average=size_average, reduce=reduce, **options)
        hidden = self.hidden
        if self.reads is not None and reduction != "none" and target.shape == hidden.shape[:1]:
            hidden, target = self.reads.labelled_rows(hidden, target, ignore_index)
        loss = linear_cross_entropy(
            hidden,
            self.weight,
            target,
            linear_bias=self.bias,
            softcap=self.cap,
            logit_scale=self.scale * (self.cap or 1.0),
            out_dtype=self.dtype if autocast_dtype(self.hidden) is None else torch.float32,
            **options,
        )
        self.losses.append(loss)
        return loss

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(args[0], Logits) and function in (F.cross_entropy, torch.tanh):
            return (args[0].tanh if function is torch.tanh else args[0].cross_entropy)(*args[1:], **(kwargs or {}))
        return function(*[computed(x) for x in args], **{name: computed(x) for name, x in (kwargs or {}).items()})


def computed(value: Any) -> Any:
    return value.compute() if isinstance(value, Logits) else value
