"""Logits that note what a model does to them, so that its cross-entropy can start from the hidden states.

They are the real logits to every use. What saves their time and memory is that nothing may need their values: eager
code defers those until they are read, and the compiler drops what is never read.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer import _torch_compat
from fusedformer.adapters.loss.deferred import Deferred, DeferredLinear, Pending, map_tensors, tensors_in
from fusedformer.adapters.loss.formula import RULES, Formula
from fusedformer.adapters.unpadding.heads import Reads
from fusedformer.ops.loss import linear_cross_entropy
from fusedformer.ops.support.checks import INDEX_DTYPES
from fusedformer.ops.support.library import define_op
from fusedformer.ops.support.precision import at_least_fp32, autocast_dtype, matmul_dtype

_ANSWERS = int, tuple, torch.dtype, torch.device  # what questions about a tensor return
_KNOWN_KEYWORDS = {"dtype", "device", "start_dim", "end_dim"}


def autograd_state() -> tuple[Any, ...]:
    """Differs inside `no_grad`, a custom Function and a checkpoint, whose backward would not run the same code."""
    hooks = None if torch.compiler.is_dynamo_compiling() else _torch_compat.saved_tensors_hooks()
    return torch.is_grad_enabled(), hooks


class Origin:
    """One call of an output layer. All the logits that are made of its result share it."""

    def __init__(self, hidden: Tensor, pending: Pending | None, reads: Reads | None) -> None:
        self.autocast_dtype = autocast_dtype(hidden)
        self.autograd_state = autograd_state()
        self.reads = reads  # if the model is unpadded
        self.has_fused_loss = False
        self._pending = pending  # None under the compiler
        self._has_unknown_use = False

    def is_unread(self) -> bool:
        """Whether each use so far was a known one, so that the formulas hold and nothing has needed the values."""
        pending = self._pending
        return not self._has_unknown_use and (pending is None or (not pending.is_read and pending.is_current()))

    def note_unknown_use(self) -> None:
        """It may have changed the values in place."""
        self._has_unknown_use = True
        if self._pending is not None:
            self._pending.compute()

    def close(self) -> bool:
        """End the model's call, and return whether the loss was fused and the logits spared."""
        is_spared = self.has_fused_loss and self.is_unread()
        self._has_unknown_use = True
        if self._pending is not None:
            self._pending.outlive_parameters()
        return is_spared


class Logits(Tensor):
    """A tensor with a formula, which holds until its origin meets an unknown use."""

    origin: Origin
    formula: Formula | None = None

    def has_formula(self) -> bool:
        return self.formula is not None and self.origin.is_unread()

    def plain(self) -> Tensor:
        """The values in an ordinary tensor, through which gradients pass."""
        raise NotImplementedError

    @classmethod
    def holding(cls, values: Any) -> "Logits":
        """The result of a known use, as an instance."""
        raise NotImplementedError

    @classmethod
    def call(cls, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`function`, on the values of its arguments."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first: Any = args[0] if args else None
        is_known = isinstance(first, Logits) and first.has_formula() and first.origin.autograd_state == autograd_state()
        if is_known and function is F.cross_entropy:
            loss = _cross_entropy(*args, **kwargs)
            if loss is not None:
                return loss
        result = cls.call(function, args, kwargs)
        if is_known and function in RULES and kwargs.keys() <= _KNOWN_KEYWORDS and result is not NotImplemented:
            formula = RULES[function](first.formula, result, (*args[1:], *kwargs.values()))
            keeps_precision = result.dtype in (first.dtype, at_least_fp32(first.dtype))
            if formula is not None and keeps_precision and first.has_formula():
                return _with_formula(cls.holding(result), formula, first.origin)
        if not isinstance(result, _ANSWERS) or tensors_in(result):
            for logits in tensors_in((args, kwargs)):
                if isinstance(logits, Logits) and logits.formula is not None:
                    logits.origin.note_unknown_use()
        return result


class EagerLogits(Logits, Deferred):
    """They get their values when they are first read."""

    plain = Deferred.plain

    @classmethod
    def holding(cls, values: Any) -> Logits:
        return values

    @classmethod
    def call(cls, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    @classmethod
    @_torch_compat.never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch_compat.without_subclass_functions():
            return super().__torch_function__(function, types, args, kwargs)


class CompiledLogits(Logits):
    """An alias of the real logits, inside one graph."""

    underlying: Tensor

    def has_formula(self) -> bool:
        # The compiler lets some functions, such as `torch.clamp_`, go past `__torch_function__`.
        return super().has_formula() and _edits_as_length(self.underlying).shape[0] == 0

    def plain(self) -> Tensor:
        return self.underlying

    @classmethod
    def holding(cls, values: Any) -> Logits:
        logits = values.as_subclass(CompiledLogits)
        logits.underlying = values
        return logits

    @classmethod
    def call(cls, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_tensors(lambda x: x.plain() if isinstance(x, Logits) else x, (args, kwargs))
        return function(*args, **kwargs)


def _one_row_for_each_edit(tensor: Tensor) -> Tensor:
    """A shape is the one thing about a tensor's history that traced code can branch on."""
    return tensor.new_empty(_torch_compat.edit_count(tensor) or 0, 0)


_edits_as_length = define_op("edits_as_length", _one_row_for_each_edit, _one_row_for_each_edit)


def _with_formula(logits: Logits, formula: Formula, origin: Origin) -> Logits:
    logits.formula = formula
    logits.origin = origin
    return logits


def logits_of(hidden: Tensor, weight: Tensor, bias: Tensor | None, reads: Reads | None) -> Logits:
    """`F.linear(hidden, weight, bias)`, as `Logits`."""
    hidden = hidden.clone()  # the model may go on to change it in place
    formula = Formula(hidden, weight, bias)
    if torch.compiler.is_dynamo_compiling():
        logits = CompiledLogits.holding(F.linear(hidden, weight, bias))
        return _with_formula(logits, formula, Origin(hidden, None, reads))
    deferred = DeferredLinear.apply(hidden, weight, bias, matmul_dtype(hidden), EagerLogits)
    return _with_formula(deferred, formula, Origin(hidden, deferred.pending, reads))


def _cross_entropy(
    logits: Any,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """`F.cross_entropy` from the hidden states, or None for a form of it that the fused loss does not have."""
    origin = logits.origin
    hidden, linear_weight, bias, scale, cap = logits.formula
    has_class_labels = type(target) is Tensor and target.dtype in INDEX_DTYPES and target.shape == hidden.shape[:-1]
    if hidden.dim() != 2 or not has_class_labels or size_average is not None or reduce is not None:
        return None
    origin.has_fused_loss = True
    if origin.reads is not None and reduction != "none":
        hidden, target = origin.reads.labelled_rows(hidden, target, ignore_index)
    out_dtype = logits.dtype if autocast_dtype(hidden) is None else at_least_fp32(logits.dtype)
    with torch.autocast(hidden.device.type, origin.autocast_dtype, enabled=origin.autocast_dtype is not None):
        return linear_cross_entropy(
            hidden,
            linear_weight,
            target,
            linear_bias=bias,
            weight=weight,
            reduction=reduction,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            logit_scale=scale * (cap or 1.0),
            softcap=cap,
            out_dtype=out_dtype,
        )
