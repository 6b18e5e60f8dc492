"""Any module that computes an MLP, plain or gated, on the feed-forward op."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.adapters.adapter import Adapter, Fusions, fall_back
from fusedformer.adapters.conditions import class_path, is_bare, is_dense
from fusedformer.adapters.known_code import is_own_code
from fusedformer.adapters.norms import Dropout, drop, dropout_rate
from fusedformer.adapters.symbols import Symbol, Untraceable
from fusedformer.adapters.tracing import ALL_DTYPES, Path, Recogniser, Trace, follow
from fusedformer.ops.feed_forward import feed_forward
from fusedformer.ops.ffn import ACTIVATIONS, FeedForwardOptions, activate
from fusedformer.ops.support.backends import KERNEL_DTYPES
from fusedformer.ops.support.library import run_at_trace_time
from fusedformer.ops.support.modules import read_linear
from fusedformer.ops.support.precision import autocast_dtype


def linear_parameters(layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """(weight, bias) as `nn.Linear` holds them, also of GPT-2's Conv1D. None if the layer has to be called."""
    cls = type(layer)
    if cls is nn.Linear or class_path(cls) != "transformers.pytorch_utils.Conv1D":
        return read_linear(layer)
    weight, bias = layer.weight, layer.bias
    readable = is_bare(layer) and is_own_code(cls.forward, "transformers.") and is_dense(weight) and is_dense(bias)
    return (weight.T, bias) if readable else None


class Mlp(NamedTuple):
    """`output_dropout(down(dropout(activation(up(x)))))`, or with a gate `activation(gate(x)) * up(x)` inside."""

    up: nn.Module
    activation: str | Callable[..., Tensor]  # the kernels' name for it, or the model's own
    down: Any
    dropout: Dropout = 0.0
    gate: nn.Module | None = None
    gate_first: bool | None = None  # if `up` yields the gate too: whether in its first half
    output_dropout: Dropout = 0.0

    def run(self, x: Tensor) -> Tensor:
        name, rate = activation_name(self.activation), dropout_rate(self.dropout)
        up, down = linear_parameters(self.up), linear_parameters(self.down)
        gate: Any = (None, None) if self.gate is None else linear_parameters(self.gate)
        if not (name and up and down and gate) or rate is None or (down[0].dtype != x.dtype and not autocast_dtype(x)):
            return drop(self.output_dropout, self._call_layers(x, name, rate))
        if self.gate_first is not None:
            gate, up = zip(*(self._halves(tensor, 0) for tensor in up), strict=True)
        out = feed_forward(x, up[0], up[1], *down, activation=name, w_gate=gate[0], b_gate=gate[1], dropout_p=rate)
        return drop(self.output_dropout, out)

    def _halves(self, stacked: Tensor | None, dim: int) -> Any:
        """(the gate's, the other)"""
        return (None, None) if stacked is None else stacked.chunk(2, dim)[:: 1 if self.gate_first else -1]

    def _call_layers(self, x: Tensor, name: str | None, rate: float | None) -> Tensor:
        gate = None if self.gate is None else self.gate(x)
        linear = self.up(x)
        if self.gate_first is not None:
            gate, linear = self._halves(linear, -1)
        if name is None or rate is None or not is_dense(linear) or (gate is not None and gate.dtype != linear.dtype):
            function: Any = self.activation if name is None else ACTIVATIONS[name]
            hidden = drop(self.dropout, function(linear) if gate is None else function(gate) * linear)
        else:
            hidden = activate(linear, gate, FeedForwardOptions(name, float(rate)))
        weight: Any = getattr(self.down, "weight", None)  # T5 keeps it in fp32 in a half-precision model
        if type(weight) in (Tensor, nn.Parameter) and weight.dtype in KERNEL_DTYPES and autocast_dtype(x) is None:
            hidden = hidden.to(weight.dtype)
        return self.down(hidden)

    def fusions(self) -> Fusions:
        if activation_name(self.activation) is None:
            name = getattr(self.activation, "__name__", type(self.activation).__name__)
            return {"feed-forward": f"the activation {name} has hooks, or is none of {', '.join(ACTIVATIONS)}"}
        if dropout_rate(self.dropout) is None:
            return {"feed-forward": "its dropout is replaced or has hooks"}
        if all(layer is None or linear_parameters(layer) for layer in (self.up, self.gate, self.down)):
            return {"feed-forward": None}
        return {
            "activation": None,
            "projections": "they are called, since one is no plain nn.Linear: it has LoRA or hooks, or is a subclass",
        }


def _activate(name: str, x: Symbol) -> Symbol:
    return Trace(ACTIVATIONS[name]).apply(x)


def _match_activation(trace: Trace) -> tuple[str]:
    runs = [trace.run(dtypes) for dtypes in ALL_DTYPES]
    for name in ACTIVATIONS:
        if all(out.formula == _activate(name, x).formula for x, out in runs):
            return (name,)
    raise Untraceable("computes an activation that has no kernel")


_activation_of = Recogniser(_match_activation)


def activation_name(activation: Any) -> str | None:
    """The kernels' name for an activation, or None if it has to be called."""
    if isinstance(activation, str):
        return activation
    if not isinstance(activation, nn.Module):
        return _function_name(activation) if type(activation) in _FUNCTIONS else None
    found = _activation_of(activation)
    return None if isinstance(found, str) or not is_bare(activation) else found[0]


@run_at_trace_time
def _function_name(function: Any) -> str | None:
    found = _activation_of(function)
    return None if isinstance(found, str) else found[0]


_FUNCTIONS = type(activation_name), type(torch.relu)
_DropoutSite = Path | tuple[float, Path] | None  # a module; or a rate, and the path of the flag that turns it on


class _Plan(NamedTuple):
    up: Path
    activation: str
    down: Path
    dropout: _DropoutSite
    gate: Path | None
    gate_first: bool | None
    output_dropout: _DropoutSite


def _match(trace: Trace) -> _Plan:
    plan = _plan_in(*trace.run(ALL_DTYPES[0]))
    if trace.calls != sum(isinstance(part, tuple) and isinstance(part[0], str) for part in plan):
        raise Untraceable("calls a layer twice, or for nothing")
    for dtypes in ALL_DTYPES:
        x, out = trace.run(dtypes)
        if (dtypes.autocast or dtypes.x == dtypes.weight) and (_plan_in(x, out), out.dtype) != (plan, dtypes.matmul):
            raise Untraceable("computes or returns something else in another dtype")
    return plan


def _plan_in(x: Symbol, out: Symbol) -> _Plan:
    """Peels the formula from the outside, and tries each activation on what is left."""
    output_dropout, out = _peel(out, "dropout")
    down, hidden = _peel(out, "projection")
    dropout, hidden = _peel(hidden, "dropout")
    layers = {atom.detail: x.through("projection", atom.detail) for atom in hidden.atoms("projection")}
    # (up's path, gate's path, gate_first, what the activation takes, what multiplies its result)
    forms: list[Any] = [(up, gate, None, layers[gate], layers[up]) for up, gate in itertools.permutations(layers, 2)]
    for up, linear in layers.items():
        first, second = linear.chunk(2, -1)
        forms += [(up, None, None, linear, 1), (up, None, True, first, second), (up, None, False, second, first)]
    for (up, gate, gate_first, inner, factor), name in itertools.product(forms, ACTIVATIONS):
        if down is not None and (_activate(name, inner) * factor).formula == hidden.formula:
            return _Plan(up, name, down, dropout, gate, gate_first, output_dropout)
    raise Untraceable("computes something other than linear, activation, linear")


def _peel(symbol: Symbol, kind: str) -> tuple[Any, Symbol]:
    atom = symbol.as_atom(kind)
    return (None, symbol) if atom is None else (atom.detail, atom.operand)


_plan_of = Recogniser(_match)


def _read(module: nn.Module) -> Mlp | str:
    plan = _plan_of(module)
    if isinstance(plan, str):
        return plan
    up, down = follow(module, plan.up), follow(module, plan.down)
    gate = None if plan.gate is None else follow(module, plan.gate)
    dropout, output_dropout = _dropout(module, plan.dropout), _dropout(module, plan.output_dropout)
    return Mlp(up, plan.activation, down, dropout, gate, plan.gate_first, output_dropout)


def _dropout(module: nn.Module, site: Any) -> Dropout:
    if site is None:
        return 0.0
    if isinstance(site[0], str):
        return follow(module, site)
    return site[0] if follow(module, site[1]) else 0.0


def read_mlp(module: nn.Module) -> Mlp | None:
    """An MLP module's parts, for a block to fuse. None if it has to be called."""
    mlp = _read(module)
    return None if isinstance(mlp, str) or not is_bare(module) else mlp


@dataclass(frozen=True)
class MlpAdapter(Adapter):
    def fusions(self, module: Any) -> Fusions:
        mlp = _read(module)
        return {"feed-forward": mlp} if isinstance(mlp, str) else mlp.fusions()

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        mlp = _read(module)
        return fall_back(module, mlp) if isinstance(mlp, str) else mlp.run(x)


def recognise_mlp(module: nn.Module) -> MlpAdapter | str:
    plan = _plan_of(module)
    return plan if isinstance(plan, str) else MlpAdapter()
