"""The autograd Function behind both blocks.

    x ─ pre-norm ─ projections ─ core ─ output projection ─ dropout + add + post-norm

A `Core` is the part that differs: attention, or an activation. Writing the whole backward out saves the launches
that autograd would put between the single ops:

- one kernel casts all the weights, and cuBLAS writes their gradients in the parameters' own dtype;
- the output projection's bias gradient is summed by the norm's backward kernel, which has that tile in registers;
- the residual's gradient is added by the last matmul, or by the pre-norm's backward kernel;
- one launch finishes the gradients of all biases and norm weights.

Tensors travel in dictionaries, by name, because most of them are optional. That bookkeeping runs once for each kind
of call: later ones replay its launches and matmuls (see `kernels/launching/replay.py`).
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fusedformer.kernels.calls import Linear, Norm, NormOptions, NormWanted
from fusedformer.ops.blocks.frame import Frame
from fusedformer.ops.blocks.stacks import Gradients, Stack, Tensors, add_stack, prepare
from fusedformer.ops.norm import NO_NORM, norm_backward, norm_forward
from fusedformer.ops.projections import as_rows, linear
from fusedformer.ops.support.library import apply, first_order_only, needs_gradient, recorded
from fusedformer.ops.support.precision import cast, without_autocast


class Core(Protocol):
    @property
    def stacks(self) -> tuple[Stack, ...]:
        """Its projections; the first is of the block's input."""

    def forward(
        self, rows: Tensor, weights: dict[str, list[Linear]], tensors: Tensors, saved: Tensors | None
    ) -> Tensor:
        """The output projection's input. It adds what its backward needs to `saved`, unless that is None."""

    def backward(self, grad_branch: Tensor, out: Stack, saved: Tensors, gradients: Gradients) -> Tensor | None:
        """From the gradient of the output projection's result to that of the first stack's, if anything needs it.

        On the way it finds the gradients of the output projection's weight and of its own biases and other inputs.
        """


class Plan(NamedTuple):
    """All of a call but its tensors. The norms are here without their parameters."""

    core: Core
    out: Stack
    pre_norm: Norm | None
    post_norm: Norm | None
    dropout_p: float
    return_sum: bool
    dtype: torch.dtype
    names: tuple[str, ...]  # of the tensors


class BackwardPlan(NamedTuple):
    plan: Plan
    saved: tuple[str, ...]
    wanted: tuple[tuple[str, torch.dtype], ...]  # the inputs that want a gradient
    shape: torch.Size  # of x


def run_block(frame: Frame, core: Core, tensors: Tensors, out: Linear, seed: Tensor | None) -> Any:
    """A fused block's result. `tensors` holds the core's own inputs."""
    tensors["x"] = frame.x
    if frame.residual is not None:
        tensors["residual"] = frame.residual
    if seed is not None:
        tensors["seed"] = seed
    plan = Plan(
        core,
        add_stack(tensors, {"out": out}),
        _add_norm(tensors, "pre_norm", frame.pre_norm),
        _add_norm(tensors, "post_norm", frame.post_norm),
        frame.dropout_p,
        frame.return_sum and frame.post_norm is not None,
        frame.dtype,
        tuple(tensors),
    )
    if needs_gradient(*tensors.values()):
        result = apply(Block, plan, *tensors.values())
    else:
        normed, summed = _forward_pass(plan, None, *tensors.values())
        result = (normed, summed) if plan.return_sum else normed
    return (result, result) if frame.return_sum and frame.post_norm is None else result


def _add_norm(tensors: Tensors, name: str, norm: Any) -> Norm | None:
    if norm is None:
        return None
    if norm.weight is not None:
        tensors[name + ".weight"] = norm.weight
    if norm.bias is not None:
        tensors[name + ".bias"] = norm.bias
    return Norm(None, None, norm.eps, norm.rms, norm.weight_offset)


def _find_norm(tensors: Tensors, name: str, norm: Norm) -> Norm:
    return Norm(tensors.get(name + ".weight"), tensors.get(name + ".bias"), norm.eps, norm.rms, norm.weight_offset)


def _forward(plan: Plan, tensors: Tensors, saved: Tensors | None) -> tuple[Any, Any]:
    """The result, and the sum if that is asked for."""
    x, dtype = tensors["x"], plan.dtype
    activations = ("memory",) if plan.pre_norm else ("memory", "x")
    tensors, weights, for_backward = prepare((*plan.core.stacks, plan.out), tensors, activations, dtype)

    source: Any = tensors["x"]
    if plan.pre_norm:
        norm = _find_norm(tensors, "pre_norm", plan.pre_norm)
        source, _, statistics = norm_forward(x, None, norm, None, NormOptions(0.0, dtype, False))
        for_backward |= {"x": x, "pre_norm.statistics": statistics, "pre_norm.weight": norm.weight}
    rows = for_backward["rows"] = as_rows(source)
    branch = linear(plan.core.forward(rows, weights, tensors, saved), *weights[plan.out.name][0])

    residual, seed = tensors.get("residual", x), tensors.get("seed")
    dropout_seed = seed if plan.dropout_p else None
    if plan.post_norm:
        norm = _find_norm(tensors, "post_norm", plan.post_norm)
        options = NormOptions(plan.dropout_p, x.dtype, plan.return_sum or saved is not None)
        out, summed, statistics = norm_forward(branch, residual, norm, dropout_seed, options)
        for_backward |= {"summed": summed, "post_norm.statistics": statistics, "post_norm.weight": norm.weight}
    else:
        out = norm_forward(branch, residual, NO_NORM, dropout_seed, NormOptions(plan.dropout_p, None, True)).summed
    if saved is not None:
        saved.update(for_backward, seed=seed)
    return out, summed if plan.return_sum else None


def _backward_through_add(
    plan: Plan, saved: Tensors, gradients: Gradients, grad_out: Any, grad_summed: Any, residual_dtype: Any
) -> tuple[Any, Any]:
    """The gradients of the sublayer's output and of the residual. Without dropout they may be one tensor."""
    if grad_out is None and not plan.dropout_p and grad_summed.dtype == plan.dtype:
        grad_branch = as_rows(grad_summed).contiguous()
        gradients.sum_biases(plan.out, grad_branch)
        return grad_branch, grad_summed

    is_normed = grad_out is not None
    shares_gradient = not plan.dropout_p and residual_dtype == plan.dtype
    wanted = NormWanted(
        x=plan.dtype,
        residual=residual_dtype if is_normed and not shares_gradient else None,
        weight=is_normed and gradients.wants("post_norm.weight"),
        bias=is_normed and gradients.wants("post_norm.bias"),
        x_bias=gradients.wants_any(plan.out.biases),
    )
    norm = _find_norm(saved, "post_norm", plan.post_norm) if plan.post_norm else NO_NORM
    found = norm_backward(
        grad_out,
        grad_summed,
        saved.get("summed"),
        saved.get("post_norm.statistics"),
        norm,
        saved["seed"] if plan.dropout_p else None,
        plan.dropout_p,
        wanted,
    )
    gradients.sum_columns("post_norm.weight", found.weight)
    gradients.sum_columns("post_norm.bias", found.bias)
    gradients.sum_biases(plan.out, found.x_bias)
    assert found.x is not None
    return as_rows(found.x), grad_summed if not is_normed else found.x if shares_gradient else found.residual


def _backward(plan: Plan, saved: Tensors, gradients: Gradients, grad_out: Any, grad_summed: Any) -> None:
    x_is_residual = "residual" not in plan.names
    x_dtype = gradients.dtypes.get("x")
    residual_dtype = x_dtype if x_is_residual else gradients.dtypes.get("residual")
    grad_branch, grad_residual = _backward_through_add(plan, saved, gradients, grad_out, grad_summed, residual_dtype)
    if not x_is_residual:
        gradients.found["residual"], grad_residual = grad_residual, None

    first = plan.core.stacks[0]
    grad_projected = plan.core.backward(grad_branch, plan.out, saved, gradients)
    if grad_projected is None:
        return
    gradients.of_weights(first, grad_projected, saved.get("rows"))

    if plan.pre_norm:
        wanted = NormWanted(x_dtype, None, gradients.wants("pre_norm.weight"), gradients.wants("pre_norm.bias"))
        if any(wanted):
            grad_normed = first.source_gradient(grad_projected, saved, plan.dtype)
            norm, statistics = _find_norm(saved, "pre_norm", plan.pre_norm), saved["pre_norm.statistics"]
            found = norm_backward(grad_normed, grad_residual, saved["x"], statistics, norm, None, 0.0, wanted)
            gradients.found["x"] = found.x
            gradients.sum_columns("pre_norm.weight", found.weight)
            gradients.sum_columns("pre_norm.bias", found.bias)
    elif x_dtype:
        add = None if grad_residual is None else as_rows(cast(grad_residual, x_dtype))
        is_ours = grad_residual is not grad_summed  # an incoming gradient is not ours to overwrite
        gradients.found["x"] = first.source_gradient(grad_projected, saved, x_dtype, add, in_place=is_ours)


@recorded
def _forward_pass(plan: Plan, needs_grad: tuple[bool, ...] | None, *inputs: Tensor) -> tuple[Any, ...]:
    """(result, sum) and, if gradients are needed, backward's plan and tensors."""
    tensors = dict(zip(plan.names, inputs, strict=True))
    if needs_grad is None:
        return _forward(plan, tensors, None)
    wanted = {name: tensors[name].dtype for name, needs in zip(plan.names, needs_grad, strict=True) if needs}
    saved: Tensors = {}
    out, summed = _forward(plan, tensors, saved)
    if wanted.keys().isdisjoint(plan.core.stacks[0].weights):
        del saved["rows"]
    return out, summed, BackwardPlan(plan, tuple(saved), tuple(wanted.items()), tensors["x"].shape), *saved.values()


@recorded
def _backward_pass(
    backward_plan: BackwardPlan, grad_out: Tensor | None, grad_summed: Tensor | None, *saved: Tensor | None
) -> list[Tensor | None]:
    """The gradient of each of forward's tensors."""
    plan, saved_names, wanted, shape = backward_plan
    if plan.post_norm is None:
        grad_out, grad_summed = None, grad_out
    gradients = Gradients(dict(wanted))
    _backward(plan, dict(zip(saved_names, saved, strict=True)), gradients, grad_out, grad_summed)
    found = gradients.finish()
    if found.get("x") is not None and len(shape) != found["x"].dim():
        found["x"] = found["x"].view(shape)
    return [found.get(name) if gradients.wants(name) else None for name in plan.names]


class Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *inputs: Tensor) -> Any:
        out, summed, ctx.plan, *saved = _forward_pass(plan, ctx.needs_input_grad[1:], *inputs)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return (out, summed) if plan.return_sum else out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_out: Tensor | None, grad_summed: Tensor | None = None) -> tuple[Tensor | None, ...]:
        incoming = grad_summed if grad_out is None else grad_out
        if incoming is None:
            return (None,) * len(ctx.needs_input_grad)
        with without_autocast(incoming):
            return None, *_backward_pass(ctx.plan, grad_out, grad_summed, *ctx.saved_tensors)
