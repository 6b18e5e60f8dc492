"""The MLP, and the feed-forward sublayer around it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.kernels.calls import FeedForwardOptions
from fusedformer.ops import ffn
from fusedformer.ops.blocks import projection
from fusedformer.ops.blocks.fused import residual as fused_residual
from fusedformer.ops.blocks.fused.feed_forward import FEED_FORWARD, FusedFeedForward
from fusedformer.ops.blocks.fused.function import Fused, run_fused
from fusedformer.ops.blocks.projection import Projection, ProjectionLike, check_dtype, check_projection, project
from fusedformer.ops.blocks.residual import Dropout, Residual, drop, rate_of
from fusedformer.ops.blocks.sublayer import Checked, Sublayer
from fusedformer.ops.dropout import seed_for
from fusedformer.ops.norm import Result
from fusedformer.ops.support.backends import use_kernels
from fusedformer.ops.support.checks import check_choice, check_probability
from fusedformer.ops.support.matmuls import in_shape_of
from fusedformer.ops.support.precision import autocast_dtype, cast, matmul_dtype
from fusedformer.ops.support.trees import flatten

_OP = "feed_forward"
_DENSE = Tensor, nn.Parameter


class Mlp(NamedTuple):
    """`down(dropout(activation(up(x))))` or, with a gate, `down(dropout(activation(gate(x)) * up(x)))`."""

    up: ProjectionLike
    down: ProjectionLike
    activation: str | Callable[[Tensor], Tensor]  # the kernels' name for it, or a function that has to be called
    gate: ProjectionLike | None = None
    gate_first: bool | None = None  # if `up` yields the gate too: whether in the first half of its outputs
    dropout: Dropout = 0.0

    def run(self, x: Tensor) -> Tensor:
        """Return the MLP of `x`, with no residual: fused where it can be."""
        dtype = matmul_dtype(x)
        self.check(_OP, x, dtype, "out")
        return self.run_checked(x, dtype)

    def run_checked(self, x: Tensor, dtype: torch.dtype, seed: Tensor | None = None) -> Tensor:
        """`run`, once `check` has passed for matmuls in `dtype`."""
        if not use_kernels(_OP, x):
            return self.compose(x)
        mlp = self
        if torch.compiler.is_compiling():  # which fuses casts and LoRA's small ops with their neighbours itself
            if any(isinstance(each, Projection) and each.lora is not None for each in self._layers()):
                return self.compose(x, seed)
            gate = None if self.gate is None else _cast(self.gate)
            mlp = self._replace(up=_cast(self.up), down=_cast(self.down), gate=gate)
            x = cast(x, dtype)
        fused = mlp.fused(mlp.work_out(dtype, None), x, 0.0)
        if fused is None:
            return self.compose(x, seed)
        out, _ = run_fused([fused], x, None, [seed])
        return in_shape_of(x, out)

    def check(self, op: str, x: Tensor, dtype: torch.dtype, out_features: int | str) -> None:
        width = x.shape[-1]
        check_projection(op, "up", self.up, x, width, "hidden")
        check_dtype(op, "up", self.up, dtype)
        hidden = self.up.out_features if isinstance(self.up, Projection) else "hidden"
        if self.gate is not None:
            if self.gate_first is not None:
                raise ValueError(f"{op}: gate_first says that up holds the gate, but gate was given too")
            check_projection(op, "gate", self.gate, x, width, hidden)
            check_dtype(op, "gate", self.gate, dtype)
        elif self.gate_first is not None and not isinstance(hidden, str):
            if hidden % 2:
                raise ValueError(f"{op}: gate_first needs an even number of outputs from up, not {hidden}")
            hidden //= 2
        if hidden == 0:
            raise ValueError(f"{op}: up has no outputs")
        check_projection(op, "down", self.down, x, hidden, out_features)
        if _wider_weight_dtype(self.down, x) is None:
            check_dtype(op, "down", self.down, dtype)
        if not callable(self.activation):
            check_choice(op, "activation", self.activation, ffn.ACTIVATIONS)
        if not callable(self.dropout):
            check_probability(op, "activation_dropout_p", self.dropout)

    def work_out(self, dtype: torch.dtype, residual: fused_residual.FusedResidual | None) -> Checked:
        """Work out how the checked weights run."""
        fused = projection.as_fused(self._layers(), dtype)
        if fused is None or not self._has_kernel():
            return Checked(dtype)
        is_gated = self.gate is not None or self.gate_first is not None
        options = self._options()._replace(gate_first=self.gate_first is not False)
        block = FusedFeedForward(fused[:-1], fused[-1], is_gated, options, residual)
        return Checked(dtype, flatten(block), projection.count_lora_dropouts(fused))

    def fused(self, checked: Checked, x: Tensor, output_dropout: Dropout) -> Fused | None:
        """Return the MLP as the fused Function takes it, or None if it has to be composed."""
        if checked.fused is None:
            return None
        structure = checked.fused.structure, ffn.prefers_cublas(x, str(self.activation))
        has_dropout = bool(self.dropout or output_dropout)
        return Fused(FEED_FORWARD, checked.dtype, structure, checked.fused.tensors, has_dropout, checked.lora_dropouts)

    def compose(self, x: Tensor, seed: Tensor | None = None) -> Tensor:
        """Return the checked MLP of `x`, from the single ops."""
        gates = None if self.gate is None else project(self.gate, x)
        ups = project(self.up, x)
        if self.gate_first is not None:
            ups, gates = ffn.halves(ups, -1, self.gate_first)
        if gates is not None:
            if gates.shape != ups.shape:
                raise ValueError(f"feed_forward_block: gate gave shape {list(gates.shape)}, but up {list(ups.shape)}")
            wider = torch.promote_types(ups.dtype, gates.dtype)
            ups = cast(ups, wider)
            gates = cast(gates, wider)

        if self._has_kernel() and type(ups) in _DENSE:
            hidden = ffn.activate(ups, gates, self._options(), seed)
        else:
            function = ffn.ACTIVATIONS[self.activation] if isinstance(self.activation, str) else self.activation
            hidden = drop(self.dropout, function(ups) if gates is None else function(gates) * ups)
        return project(self.down, cast(hidden, _wider_weight_dtype(self.down, x) or hidden.dtype))

    def _layers(self) -> tuple[ProjectionLike, ...]:
        return (self.up, self.down) if self.gate is None else (self.gate, self.up, self.down)

    def _has_kernel(self) -> bool:
        """Whether one kernel does the activation and its dropout."""
        return not (callable(self.activation) or callable(self.dropout))

    def _options(self) -> FeedForwardOptions:
        return FeedForwardOptions(str(self.activation), rate_of(self.dropout))


def _cast(layer: ProjectionLike) -> ProjectionLike:
    """Return a projection as autocast would pass it to a matmul, and anything else as it is."""
    if not isinstance(layer, Projection):
        return layer
    dtype = matmul_dtype(layer.weight)
    return Projection(cast(layer.weight, dtype), cast(layer.bias, dtype), None, layer.transposed)


def _wider_weight_dtype(down: ProjectionLike, x: Tensor) -> torch.dtype | None:
    """Return fp32 where the down projection stays in that beside 16-bit activations, as T5's does."""
    weight = getattr(down, "weight", None)
    if weight is None or type(weight) not in _DENSE or weight.dtype != torch.float32:
        return None
    return torch.float32 if x.element_size() == 2 and autocast_dtype(x) is None else None


class FeedForwardSublayer(Sublayer):
    """`post_norm(dropout(mlp(pre_norm(x))) + residual)`"""

    op = "feed_forward_block"

    def __init__(self, mlp: Mlp, residual: Residual) -> None:
        super().__init__(residual)
        self.mlp = mlp

    def run(self, x: Tensor, residual: Tensor | None = None, seed: Tensor | None = None) -> Result:
        """`residual` is by default `x`. Without a `seed` for the kernels' dropout masks, one is drawn."""
        if use_kernels(self.op, x):
            fused = self.fused(x, residual)
            if fused is not None:
                return self._fused_result(*run_fused([fused], x, residual, [seed]))
            seed = seed_for(rate_of(self.residual.dropout) or rate_of(self.mlp.dropout), x, seed)
        dtype = self._checked_for(x, residual).dtype
        branch = self.mlp.run_checked(self.residual.branch_input(x, dtype), dtype, seed)
        return self._composed_result(branch, x, residual, seed)

    def fused(self, x: Tensor, residual: Tensor | None) -> Fused | None:
        """Return the sublayer as the fused Function takes it, or None if it has to be composed."""
        return self.mlp.fused(self._checked_for(x, residual), x, self.residual.dropout)

    def _check(self, x: Tensor, dtype: torch.dtype, memory_width: int | None) -> None:
        self.mlp.check(self.op, x, dtype, x.shape[-1])

    def _work_out(self, x: Tensor, dtype: torch.dtype, is_cross: bool) -> Checked:
        residual = fused_residual.as_fused(self.residual)
        return Checked(dtype) if residual is None else self.mlp.work_out(dtype, residual)
