"""The autograd Function that runs a layer's fused sublayers, whose passes are written on named tensors."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.ops.dropout import draw_seeds
from fusedformer.ops.support.library import apply, first_order_only, needs_gradient, recorded
from fusedformer.ops.support.matmuls import column_sums, common_dtype
from fusedformer.ops.support.precision import without_autocast
from fusedformer.ops.support.trees import Interned, flatten, intern, unflatten


class Call(NamedTuple):
    """The tensors that differ from one call of a sublayer to the next."""

    x: Tensor
    residual: Tensor | None  # None where it is x
    memory: Tensor | None
    seed: Tensor | None
    lora_seeds: Iterator[Tensor]  # gives one for each LoRA with dropout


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


class Fused(NamedTuple):
    """A sublayer that is ready to run on one batch."""

    passes: Passes
    dtype: torch.dtype  # of the matmuls
    structure: tuple[Hashable, ...]  # of its flattened parts
    tensors: Sequence[Tensor]  # likewise
    has_dropout: bool = False
    lora_dropouts: int = 0
    memory: Tensor | None = None


class _Program(NamedTuple):
    """All of a call but its tensors."""

    sublayers: tuple[tuple[Passes, tuple[Hashable, ...], bool], ...]  # with whether each takes a seed that is drawn
    dtype: torch.dtype


class _BackwardProgram(NamedTuple):
    program: _Program
    inputs: tuple[tuple[Sequence[int], torch.dtype, bool] | None, ...]  # what makes each input's `Leaf`
    sum_dtypes: tuple[torch.dtype | None, ...]  # of the sum that each sublayer hands on, if it does
    saved_structure: Hashable


def run_fused(
    sublayers: Sequence[Fused], x: Tensor, residual: Tensor | None, seeds: Sequence[Tensor | None]
) -> tuple[Tensor, Tensor | None]:
    """Run the sublayers in turn, as one Function, and return the last one's `out` and `summed`.

    Each gets the `out` and `summed` of the one before as its `x` and residual; that `out` has the shape and dtype of
    the first `x`. One launch draws LoRA's seeds, and those that are needed but None.
    """
    kinds = []
    inputs = [x, residual, None]
    draws = 0
    for sublayer, seed in zip(sublayers, seeds, strict=True):
        draws_seed = sublayer.has_dropout and seed is None
        draws += draws_seed + sublayer.lora_dropouts
        kinds.append((sublayer.passes, sublayer.structure, draws_seed))
        inputs += sublayer.memory, seed if sublayer.has_dropout else None
        inputs += sublayer.tensors
    if draws:
        inputs[2] = draw_seeds(draws, x.device)
    program = _Program(tuple(kinds), sublayers[0].dtype)
    if not needs_gradient(*inputs):
        return _forward(program, None, *inputs)
    result = apply(Block, program, *inputs)
    return result if isinstance(result, tuple) else (result, None)


class _Unflattened(NamedTuple):
    passes: Passes
    call: Call  # with the first sublayer's `x` and residual
    parts: tuple[Any, ...]
    draws_seed: bool


def _unflatten_sublayers(program: _Program, inputs: Sequence[Any]) -> list[_Unflattened]:
    x, residual, _, *others = inputs
    remaining = iter(others)
    sublayers = []
    for passes, structure, draws_seed in program.sublayers:
        call = Call(x, residual, memory=next(remaining), seed=next(remaining), lora_seeds=iter(()))
        sublayers.append(_Unflattened(passes, call, unflatten(structure, remaining), draws_seed))
    return sublayers


@recorded
def _forward(program: _Program, needs_grad: tuple[bool, ...] | None, *inputs: Any) -> tuple[Any, ...]:
    """Return `out` and `summed` and, if gradients are needed, the backward pass's program and tensors."""
    out, summed, drawn = inputs[:3]
    seeds = iter(() if drawn is None else drawn.unbind())
    saved = []
    sum_dtypes = []
    for passes, call, parts, draws_seed in _unflatten_sublayers(program, inputs):
        call = Call(out, summed, call.memory, next(seeds) if draws_seed else call.seed, seeds)
        out, summed, own_saved = passes.forward(call, *parts, program.dtype, needs_grad is not None)
        saved.append(own_saved)
        sum_dtypes.append(None if summed is None else summed.dtype)
    if needs_grad is None:
        return out, summed
    described = [
        None if tensor is None else (tensor.shape, tensor.dtype, needs)
        for tensor, needs in zip(inputs, needs_grad, strict=True)
    ]
    saved_structure, saved_tensors = flatten(tuple(saved))
    backward = _BackwardProgram(program, tuple(described), tuple(sum_dtypes), saved_structure)
    return out, summed, intern(backward), *saved_tensors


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
    sublayers = _unflatten_sublayers(backward.program, leaves)
    saved = unflatten(backward.saved_structure, iter(saved_tensors))
    sums = ColumnSums()
    for index in reversed(range(len(sublayers))):
        passes, call, parts, _ = sublayers[index]
        if index > 0:
            call = _between_sublayers(call, backward.sum_dtypes[index - 1])
        passes.backward(call, *parts, saved[index], grad_out, grad_summed, sums)
        grad_out = call.x.grad
        grad_summed = None if call.residual is None else call.residual.grad
    sums.finish()
    return [leaf.grad if leaf is not None and leaf.requires_grad else None for leaf in leaves]


def _between_sublayers(call: Call, sum_dtype: torch.dtype | None) -> Call:
    """Return the call with new leaves for `x` and the residual, which receive the gradients for the sublayer before."""
    x: Any = Leaf(call.x.shape, call.x.dtype, True)
    residual: Any = None if sum_dtype is None else Leaf(call.x.shape, sum_dtype, True)
    return call._replace(x=x, residual=residual)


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
