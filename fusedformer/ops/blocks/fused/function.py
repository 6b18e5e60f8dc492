"""The autograd Function that runs a forward and a backward pass written on named tensors."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.ops.support.library import apply, first_order_only, needs_gradient, recorded
from fusedformer.ops.support.matmuls import column_sums, common_dtype
from fusedformer.ops.support.precision import without_autocast
from fusedformer.ops.support.trees import Interned, flatten, intern, unflatten


class Call(NamedTuple):
    """The tensors that differ from one call of a sublayer to the next."""

    x: Tensor
    residual: Tensor | None = None  # None where it is x
    memory: Tensor | None = None
    seed: Tensor | None = None
    lora_seeds: Tensor | None = None  # a row for each LoRA with dropout


class Outputs(NamedTuple):
    out: Tensor
    summed: Tensor | None  # what entered the post-norm, if the caller asks for that
    saved: tuple[Any, ...]  # for the backward pass


class Passes(NamedTuple):
    """A fused op's two halves. `parts` are its weights and settings, as nested tuples.

    `forward(call, *parts, dtype, is_training)` returns `Outputs`. `backward(call, *parts, saved, grad_out,
    grad_summed, sums)` gets a `Leaf` in the place of each tensor of `call` and `parts`, and sets their `grad`.
    """

    forward: Callable[..., Outputs]
    backward: Callable[..., None]


class Leaf:
    """Stands for an input in the backward pass, which so keeps no tensor that it does not read."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, requires_grad: bool) -> None:
        self.shape = shape
        self.dtype = dtype
        self.requires_grad = requires_grad
        self.grad: Tensor | None = None


def is_trainable(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


class ColumnSums:
    """The gradients of a block's biases and norm weights, which wait so that one launch sums them all."""

    def __init__(self) -> None:
        self._pending: list[tuple[Tensor, Sequence[Tensor | None], Sequence[int]]] = []

    def add(self, matrix: Tensor | None, parameters: Sequence[Tensor | None], widths: Sequence[int] = ()) -> None:
        """The sum of the rows of `matrix` is the gradient of `parameters`, which lie side by side in these widths."""
        if matrix is None or not any(is_trainable(parameter) for parameter in parameters):
            return
        if matrix.dim() == 1:  # its kernel has summed it already
            _hand_out(matrix, parameters, widths)
        else:
            self._pending.append((matrix, parameters, widths))

    def finish(self) -> None:
        if not self._pending:
            return
        everything = [parameter for _, parameters, _ in self._pending for parameter in parameters]
        dtype = common_dtype([each.dtype for each in everything if each is not None and each.requires_grad])
        totals = column_sums([matrix for matrix, _, _ in self._pending], dtype)
        for (_, parameters, widths), total in zip(self._pending, totals, strict=True):
            _hand_out(total, parameters, widths)


def _hand_out(total: Tensor, parameters: Sequence[Tensor | None], widths: Sequence[int]) -> None:
    pieces = [total] if len(parameters) == 1 else total.split_with_sizes(widths)
    for parameter, piece in zip(parameters, pieces, strict=True):
        if parameter is not None:
            parameter.grad = piece


class _Program(NamedTuple):
    """All of a call but its tensors."""

    passes: Passes
    structure: Hashable  # of the parts
    dtype: torch.dtype  # of the matmuls


class _BackwardProgram(NamedTuple):
    program: _Program
    inputs: tuple[tuple[Sequence[int], torch.dtype, bool] | None, ...]  # what makes each input's `Leaf`
    saved_structure: Hashable


def run_fused(
    passes: Passes, dtype: torch.dtype, call: Call, structure: Hashable, tensors: Sequence[Tensor]
) -> tuple[Tensor, Tensor | None]:
    """Return `out` and `summed`. `structure` and `tensors` are the flattened parts."""
    program = _Program(passes, structure, dtype)
    if not needs_gradient(*call, *tensors):
        return _forward(program, None, *call, *tensors)
    result = apply(Block, program, *call, *tensors)
    return result if isinstance(result, tuple) else (result, None)


def _call_and_parts(program: _Program, inputs: Sequence[Any]) -> tuple[Any, ...]:
    count = len(Call._fields)
    return Call(*inputs[:count]), *unflatten(program.structure, iter(inputs[count:]))


@recorded
def _forward(program: _Program, needs_grad: tuple[bool, ...] | None, *inputs: Tensor | None) -> tuple[Any, ...]:
    """Return `out` and `summed` and, if gradients are needed, the backward pass's program and tensors."""
    is_training = needs_grad is not None
    out, summed, saved = program.passes.forward(*_call_and_parts(program, inputs), program.dtype, is_training)
    if needs_grad is None:
        return out, summed
    described = [
        None if tensor is None else (tensor.shape, tensor.dtype, needs)
        for tensor, needs in zip(inputs, needs_grad, strict=True)
    ]
    saved_structure, saved_tensors = flatten(saved)
    return out, summed, intern(_BackwardProgram(program, tuple(described), saved_structure)), *saved_tensors


@recorded
def _backward(
    interned: Interned[_BackwardProgram],
    _fp16_accumulation: bool,
    grad_out: Tensor | None,
    grad_summed: Tensor | None,
    *saved_tensors: Tensor,
) -> list[Tensor | None]:
    """Return the gradient of each input. The matmuls depend on torch's setting, so recordings are kept apart by it."""
    backward = interned.value
    leaves = [None if described is None else Leaf(*described) for described in backward.inputs]
    saved = unflatten(backward.saved_structure, iter(saved_tensors))
    sums = ColumnSums()
    backward.program.passes.backward(*_call_and_parts(backward.program, leaves), saved, grad_out, grad_summed, sums)
    sums.finish()
    return [leaf.grad if leaf is not None and leaf.requires_grad else None for leaf in leaves]


class Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: _Program, *inputs: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
        out, summed, ctx.program, *saved = _forward(program, ctx.needs_input_grad[1:], *inputs)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return out if summed is None else (out, summed)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_out: Tensor | None, grad_summed: Tensor | None = None) -> tuple[Tensor | None, ...]:
        incoming = grad_summed if grad_out is None else grad_out
        if incoming is None:
            return (None,) * len(ctx.needs_input_grad)
        is_fp16 = not torch.compiler.is_compiling() and ctx.program.value.program.dtype == torch.float16
        fp16_accumulation = is_fp16 and torch.backends.cuda.matmul.allow_fp16_accumulation
        with without_autocast(incoming):
            return None, *_backward(ctx.program, fp16_accumulation, grad_out, grad_summed, *ctx.saved_tensors)
