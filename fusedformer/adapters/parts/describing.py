"""From a module and a call to a description that can run: observe, match, bind, and keep that behind the guard."""

import ctypes
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedformer import _torch_compat
from fusedformer.adapters.comparing import Example, find_mismatch, two_rows
from fusedformer.adapters.installing import Adapter, stock_class, stock_forward
from fusedformer.adapters.observing.graph import Observation
from fusedformer.adapters.observing.recorder import observe
from fusedformer.adapters.observing.signatures import Arguments, Signature, arguments_of, remember, signature_of
from fusedformer.adapters.observing.twins import follow, is_recording, must_be_called, recorded_keys
from fusedformer.adapters.refusal import Refusal, log_refusal, refusing_surprises
from fusedformer.ops.support.guard import Snapshot, can_afford_finding, state_of
from fusedformer.ops.support.library import run_at_trace_time

KEEPS_CHANGING = "its settings, its globals or its arguments keep changing"
_NOTHING_WATCHED = Snapshot(())
_confirmed: dict[str, None] = {}  # the plans that came out the same at other sizes


class Finding(NamedTuple):
    """A plan, or why there is none. It holds for as long as the globals that the code named stay as they are."""

    plan: Any
    watched: Snapshot


class Described(NamedTuple):
    """A module in one state and one kind of call."""

    description: Any  # what its part's `bind` returned, or a `Refusal`
    watched: Snapshot = _NOTHING_WATCHED
    kind: str = ""  # parts of one kind are compared with their stock code once
    recorded: tuple[str, ...] = ()  # what transformers may record of its children, which a description skips


@dataclasses.dataclass(frozen=True)
class Part(Adapter):
    """A module that is recognised by what it does."""

    check: bool = False  # compare the first call with the stock code

    @staticmethod
    def code(module: nn.Module) -> Callable[..., Any]:
        """Returns the function to observe."""
        return stock_forward(module)

    @staticmethod
    def observed(arguments: Arguments) -> Arguments:
        """Returns those that `code` is given."""
        return arguments

    @staticmethod
    def example(arguments: Arguments) -> Example:
        """Returns what to compare it with its stock code on."""
        return Example(two_rows(arguments))

    @staticmethod
    def match(observation: Observation) -> Any:
        """Returns a plan, or raises a `Refusal`."""
        raise NotImplementedError

    @staticmethod
    def bind(module: nn.Module, plan: Any) -> Any:
        """Returns the description: the plan with the module's own weights."""
        raise NotImplementedError

    def apply(self, module: nn.Module, description: Any, arguments: Arguments) -> Any:
        """Returns the call's result, or None to let the stock code run."""
        raise NotImplementedError

    def run(self, module: nn.Module, x: Tensor, arguments: dict[str, Any]) -> Any:
        given = arguments_of((x,), arguments)
        if is_dynamo_compiling():
            description = _describe_while_compiling(type(self), module, given)
            return None if description is None else self.apply(module, description, given)
        description, _, kind, recorded = describe(type(self), module, given)
        if isinstance(description, Refusal):
            log_refusal(module, str(description))
            return None
        if is_recording(recorded):
            return None
        if self.check:
            mismatch = find_mismatch(module, kind, x, lambda: self.example(given))
            if mismatch is not None:
                log_refusal(module, mismatch)
                return None
        return self.apply(module, description, given)


def describe(
    part: type[Part], module: nn.Module, arguments: Arguments, token_shape: Sequence[int] | None = None
) -> Described:
    """Return what is known for this state and kind of call, and observe the module only if that is nothing."""
    state = state_of(module)
    try:
        signature = signature_of(part.observed(arguments), 0, token_shape)
    except Refusal as refusal:
        return Described(refusal)
    key = part, signature
    described = state.descriptions.get(key)
    if described is not None and described.watched.holds():
        return described

    finding = state.findings.get(key)
    if finding is None or not finding.watched.holds():
        if token_shape is None and not can_afford_finding(module):  # a packed layer's stack has asked already
            return Described(Refusal(KEEPS_CHANGING))
        finding = find_plan(part, module, signature)
        remember(state.findings, key, finding)
    plan = finding.plan
    precision = signature.device, signature.autocast, arguments[0].dtype
    kind = repr((part.__name__, stock_class(module), _without_numbers(plan, int, float), *precision))
    if module.training or signature.grad_enabled:
        kind += " with gradients"
    description = plan if isinstance(plan, Refusal) else part.bind(module, plan)
    described = Described(description, finding.watched, kind, recorded_keys(_torch_compat.descendants(module)))
    remember(state.descriptions, key, described)
    return described


def find_plan(part: type[Part], module: nn.Module, signature: Signature, **options: Any) -> Finding:
    """Observe the module, and return its plan or why it has none. `options` are those of `observe`."""
    watched = _NOTHING_WATCHED
    try:
        observation = observe(module, part.code(module), signature, **options)
        watched = observation.watched
        match = refusing_surprises()(part.match)
        plan = match(observation)
        # A constant that was worked out from a size, such as 1 / length, shows only at other sizes.
        key = repr((stock_class(module), _without_numbers(plan, int)))
        if key not in _confirmed:
            if match(observe(module, part.code(module), signature, other_sizes=True, **options)) != plan:
                raise Refusal("its code depends on the batch size or the length")
            remember(_confirmed, key, None)
    except Refusal as refusal:
        return Finding(type(refusal)(*refusal.args), watched)  # without the traceback, which holds the module
    return Finding(plan, watched)


def _without_numbers(plan: object, *types: type) -> object:
    """Return the plan without its numbers of these types, in which like layers differ."""
    if isinstance(plan, tuple):
        return [_without_numbers(item, *types) for item in plan]
    return type(plan).__name__ if type(plan) in types else plan


# Under torch.compile, the module is observed while the compiler traces, and guarded by the compiler.


class _Traced:
    """Holds the plans. The compiler can guard what it reads from a global, but not a result from trace time."""


_traced = _Traced()


def _hand_to_compiler(plan: object) -> str:
    """Returns the name of the attribute of `_traced` that holds it."""
    plans = vars(_traced)
    name = next((name for name, known in plans.items() if known == plan), f"plan_{len(plans)}")
    plans.setdefault(name, plan)
    return name


def module_at(address: int) -> nn.Module:
    """The module with this `id`. Torch 2.11 hands no module to a function that runs at trace time."""
    return ctypes.cast(address, ctypes.py_object).value


def _describe_while_compiling(part: type[Part], module: nn.Module, arguments: Arguments) -> Any:
    if any(hasattr(value, "get_seq_length") for value in arguments.values()):
        return None
    for path, cls, has_hooks, settings in _facts(id(module)):  # reading each fact makes the compiler guard it
        inner = follow(module, path)
        if type(inner).__name__ != cls or not type(inner).forward.__name__:
            return None
        if path and must_be_called(inner) != has_hooks:
            return None
        if any(getattr(inner, name) != value for name, value in settings):
            return None
    name = _plan_at_trace_time(part, id(module), *signature_of(part.observed(arguments), 0))
    return None if name is None else part.bind(module, getattr(_traced, name))


@run_at_trace_time
def _facts(address: int) -> tuple[tuple[str, str, bool, tuple[tuple[str, Any], ...]], ...]:
    return tuple(
        (path, type(inner).__name__, must_be_called(inner), _scalars(inner))
        for path, inner in module_at(address).named_modules()
    )


def _scalars(module: nn.Module) -> tuple[tuple[str, Any], ...]:
    return tuple((name, value) for name, value in vars(module).items() if type(value) in (bool, int, float, str))


@run_at_trace_time
def _plan_at_trace_time(
    part: type[Part], address: int, arguments: Any, device: torch.device, autocast: Any, grad_enabled: bool
) -> str | None:
    module = module_at(address)
    plan = find_plan(part, module, Signature(arguments, device, autocast, grad_enabled)).plan
    if isinstance(plan, Refusal):
        log_refusal(module, str(plan))
        return None
    return _hand_to_compiler(plan) if getattr(plan, "can_compile", True) else None
