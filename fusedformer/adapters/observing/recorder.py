"""`observe`: run a module's twin on fake tensors, and note each torch function that its code calls."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedformer import _torch_compat
from fusedformer.adapters.gating import is_dense, this_thread
from fusedformer.adapters.observing.functions import ForeignCode, Tracker
from fusedformer.adapters.observing.graph import (
    Argument,
    Call,
    Fault,
    Node,
    Observation,
    Value,
    Weight,
    leaves,
    map_leaves,
)
from fusedformer.adapters.observing.signatures import Arguments, Signature, arguments_of, build_arguments, call_with
from fusedformer.adapters.observing.sizes import Primes, Size, Symbolic, choose_primes, plain
from fusedformer.adapters.observing.twins import in_isolation, must_be_called, twins_of
from fusedformer.adapters.refusal import Refusal, refusing_surprises

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_READS_SIZES = {"shape", "size", "numel", "nelement"}
_READS_VALUES = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "contains"}
_SIDE_EFFECTS = {"register_hook", "retain_grad", "backward", "set", "repr", "format"}
_CONVERSIONS = {"__bool__", "__int__", "__float__", "__index__"}
_OPERATORS = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "concat": "cat"}
_REFLECTED = {"add", "sub", "mul", "div", "truediv", "floordiv", "pow", "and", "or", "matmul"}


class FailedRun(Refusal):
    """The code raised an error. Its arguments may have been guessed wrongly."""


RealArgument = Callable[[Argument, tuple[int, ...], torch.dtype], Tensor | None]


@refusing_surprises()
def observe(
    module: nn.Module,
    function: Callable[..., Any],
    signature: Signature,
    *,
    training: bool | None = None,
    other_sizes: bool = False,
    real_argument: RealArgument | None = None,
    pairs_for_failures: bool = False,
) -> Observation:
    """What `function(module, ...)` does in a call of this kind. Raises a `Refusal` if it cannot be run.

    Args:
        training: the mode to observe, if not the module's own.
        other_sizes: use a second set of batch size and lengths.
        real_argument: gives values to the arguments that need some. All others are fake.
        pairs_for_failures: take a child that fails to return `(output, None)`, and not just its output.
    """
    if not _torch_compat.can_observe():
        raise Refusal("this torch lacks what it takes to observe it")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise Refusal("its parameters are not initialised yet")
    if any(map(_is_compiled, module.modules())):
        raise Refusal("a part of it is scripted or compiled")
    primes = choose_primes(_sizes_in(module, signature), second_set=other_sizes)
    recorder = _Recorder(primes, signature, pairs_for_failures)

    def run() -> Observation:
        with twins_of(module, recorder.fake_like) as twins:
            recorder.adopt(module, twins, training)
            arguments = build_arguments(signature, functools.partial(recorder.make_argument, real_argument))
            return recorder.run(module, twins[module], function, arguments)

    _torch_compat.fake_tensor_logger().addFilter(_is_outside_observation)
    return in_isolation(run)


def _is_outside_observation(_record: object) -> bool:
    """A wrong guess of a module's arguments fails, and is no news to the user."""
    return not this_thread.runs_stock


def _is_compiled(module: nn.Module) -> bool:
    return _torch_compat.is_scripted(module) or "_orig_mod" in dict(module.named_children())


def _sizes_in(module: nn.Module, signature: Signature) -> Iterator[int]:
    yield from leaves(signature.arguments, int)
    for inner in module.modules():
        yield from (value for value in vars(inner).values() if type(value) is int)
        yield from (size for tensor in _torch_compat.own_tensors(inner) for size in tensor.shape)


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":  # a property
        return getattr(function.__self__, "__name__", name)
    if name.startswith(("__i", "__r")) and name[3:-2] in _REFLECTED:
        name = name[3:]
    name = name.strip("_")
    return _OPERATORS.get(name, name)


class _Recorder(TorchFunctionMode):
    def __init__(self, primes: Primes, signature: Signature, pairs_for_failures: bool) -> None:
        self._primes = primes
        self._signature = signature
        self._pairs_for_failures = pairs_for_failures
        self._device = torch.device("cpu") if signature.device.type == "meta" else signature.device
        self._fake_mode = _torch_compat.fake_tensor_mode()
        self._tracker = Tracker(self)
        self._nodes: list[Node] = []
        self._calls: list[Call] = []
        self._open: list[Call] = []
        self._values: dict[int, tuple[Tensor, int | None, Value]] = {}  # by id: the tensor, its edit count, its value
        self._written: list[Value] = []  # in place

    # Before the run

    def fake_like(self, tensor: Tensor) -> Tensor:
        return self._fake(tuple(tensor.shape), tensor.dtype, tensor.requires_grad)

    def _fake(self, shape: tuple[int, ...], dtype: torch.dtype, requires_grad: bool = False) -> Tensor:
        return _torch_compat.fake_tensor(self._fake_mode, shape, dtype, self._device, requires_grad)

    def adopt(self, root: nn.Module, twins: dict[nn.Module, nn.Module], training: bool | None) -> None:
        for path, module in root.named_modules():
            twin = twins[module]
            if training is not None:
                vars(twin)["training"] = training
            _torch_compat.redirect_calls(twin, functools.partial(self._call_child, path, module, twin))
            for name, value in vars(twin).items():
                if name not in _OF_EVERY_MODULE:
                    self._tracker.protect(value)
            for name, tensor in _torch_compat.named_own_tensors(twin).items():
                self._track(tensor, Weight(f"{path}.{name}" if path else name))

    def make_argument(self, real_argument: RealArgument | None, place: Argument, kind: tuple[Any, ...]) -> Any:
        if kind[0] == "int":
            return Size(2, Symbolic(place), self._note_branch)
        if kind[0] == "cache":
            from fusedformer.adapters.huggingface.caches import observed_cache

            return observed_cache(place, has_cross_attention=kind[1])
        _, named_shape, dtype, requires_grad = kind
        shape = tuple(self._primes.get(size, size) for size in named_shape)
        tensor = None if real_argument is None else real_argument(place, shape, dtype)
        if tensor is None:
            tensor = self._fake(shape, dtype, requires_grad and self._signature.grad_enabled)
            tensor = tensor.clone() if tensor.requires_grad else tensor  # code may write to it, unless it is a leaf
        self._track(tensor, place)
        return tensor

    # The run

    def run(
        self, module: nn.Module, twin: nn.Module, function: Callable[..., Any], arguments: Arguments
    ) -> Observation:
        given = [(tensor, _torch_compat.edit_count(tensor)) for tensor, _, _ in self._values.values()]
        for value in arguments.values():
            if type(value) is dict:
                self._tracker.protect(value)
        root = self._enter("", module, arguments)
        autocast = self._signature.autocast
        try:
            with contextlib.ExitStack() as scopes:
                scopes.enter_context(torch.set_grad_enabled(self._signature.grad_enabled))
                scopes.enter_context(torch.random.fork_rng(devices=[]))
                if autocast is not None:
                    scopes.enter_context(torch.autocast(self._device.type, autocast, cache_enabled=False))
                if self._device.type != "cpu":  # on the CPU new tensors are real, so masks keep their values
                    scopes.enter_context(self._fake_mode)
                scopes.enter_context(self)
                result = self._run_tracked(twin, functools.partial(function, twin), arguments)
            self.leave(result)
        except Exception as error:
            raise _refusal_for(error) from None
        finally:
            if self._tracker.undo_writes():
                root.faults.append(Fault("write", "its code writes to a list or a dictionary"))
        if any(_torch_compat.edit_count(tensor) != count for tensor, count in given):
            root.faults.append(Fault("write", "its code changes an input or a weight in place"))
        names = frozenset(self._tracker.names)
        return Observation(self._nodes, self._calls, self._primes, autocast, self._tracker.snapshot(), names)

    def _run_tracked(self, twin: nn.Module, function: Callable[..., Any], arguments: Arguments) -> Any:
        call = self._open[-1]
        before = _state_of(twin)
        sys.setprofile(self._tracker)
        try:
            return call_with(function, arguments)
        finally:
            sys.setprofile(None)
            if _state_of(twin) != before:
                call.faults.append(Fault("write", "its code stores something in the module"))

    def _call_child(self, path: str, module: nn.Module, twin: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        sys.setprofile(None)
        arguments = arguments_of(args, kwargs)
        call = self._enter(path, module, arguments)
        if must_be_called(module):
            call.faults.append(Fault("hooks", f"its {path} has hooks"))
        try:
            result = self._run_tracked(twin, twin.forward, arguments)
        except Exception as error:
            del self._open[self._open.index(call) + 1 :]
            call.faults.append(
                Fault("foreign" if isinstance(error, ForeignCode) else "error", str(_refusal_for(error)))
            )
            result = self._guess_result(module, arguments)
        self.leave(result)
        sys.setprofile(self._tracker)
        return result

    def _guess_result(self, module: nn.Module, arguments: Arguments) -> Any:
        """For a child that cannot run on fake tensors: a tensor like its input. The child itself stays unknown."""
        tensors = leaves(arguments, Tensor)
        with _torch_compat.without_function_modes():
            if not tensors or not tensors[0].is_floating_point():
                raise FailedRun(self._open[-1].faults[-1].reason)
            x = tensors[0]
            result = self._fake((*x.shape[:-1], getattr(module, "out_features", x.shape[-1])), x.dtype)
            self._add_node("unobserved", None, tuple(tensors), {}, [result])
        return (result, None) if self._pairs_for_failures else result

    def _enter(self, path: str, module: nn.Module, arguments: Arguments, function: Any = None) -> Call:
        parent = self._open[-1] if self._open else None
        with _torch_compat.without_function_modes():
            call = Call(path, module, parent, map_leaves(self._noted, arguments), len(self._nodes), function)
        if function is None and not all(map(is_dense, _torch_compat.own_tensors(module))):
            call.faults.append(Fault("weights", "its weights are sharded or quantised"))
        self._calls.append(call)
        self._open.append(call)
        return call

    def enter_attention(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        caller = self._open[-1]
        self._enter(caller.path, caller.module, arguments_of(args[1:], kwargs), function)

    def skip_experts(self) -> None:
        self._open[-1].runs_experts = True
        raise Refusal("it is a mixture of experts, for which we have no kernel")

    def leave(self, result: Any) -> None:
        with _torch_compat.without_function_modes():
            noted = map_leaves(self._noted, result)
        call = self._open.pop()
        call.end = len(self._nodes)
        call.result = noted
        for value in leaves(noted, Value):
            value.returned_by.append(call)

    # Torch functions

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracker = sys.getprofile()
        sys.setprofile(None)
        try:
            return self._record(function, args, kwargs or {})
        finally:
            sys.setprofile(tracker)

    def _record(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = _name_of(function)
        if name in _READS_SIZES or name in ("dim", "ndim"):
            self._noted(args[0]).measured_by.append(self._open[-1])
        if name in _READS_SIZES:
            return self._with_sizes(function(*args, **kwargs))
        tensors = leaves((args, kwargs), Tensor)
        self._check(name, function, args, tensors)
        noted_args, noted_kwargs = map_leaves(self._noted, (args, kwargs))
        counts = list(map(_torch_compat.edit_count, tensors))
        result = function(*map_leaves(plain, args), **map_leaves(plain, kwargs))
        if name == "rand":  # so that LayerDrop keeps every layer
            result = torch.ones_like(result)
        written = [x for x, count in zip(tensors, counts, strict=True) if _torch_compat.edit_count(x) != count][:1]
        outputs = leaves(tuple(result) if isinstance(result, tuple) else result, Tensor)
        outputs = [*written, *(output for output in outputs if all(output is not tensor for tensor in tensors))]
        if outputs or name == "write_cache":
            node = self._add_node(name, function, noted_args, noted_kwargs, outputs)
            self._written += node.results[: len(written)]
        return result

    def _check(self, name: str, function: Any, args: tuple[Any, ...], tensors: list[Tensor]) -> None:
        has_fakes = any(map(_torch_compat.is_fake, tensors))
        if name in _READS_VALUES or getattr(function, "__name__", "") in _CONVERSIONS:
            self._open[-1].faults.append(Fault("value", "its code branches on a tensor's values"))
            if has_fakes:
                raise Refusal("its code branches on a tensor's values")
        elif name in _SIDE_EFFECTS:
            self._open[-1].faults.append(Fault("write", f"its code uses {name} on a tensor"))
        elif name == "getitem" and isinstance(args[1], str):  # torch would warn of a sequence as an index
            raise FailedRun("its code takes a dictionary")
        elif name == "len" and type(self._with_sizes(tensors[0].shape[0])) is Size:
            self._note_branch(is_corner=False)
        elif has_fakes and (name == "data_ptr" or _is_extension_op(function)):
            raise ForeignCode(f"its code runs a kernel of its own ({name})")
        elif tensors and id(tensors[0]) not in self._values and _writes_in_place(function):
            raise Refusal("its code changes a tensor from elsewhere")

    def _with_sizes(self, size: Any) -> Any:
        if isinstance(size, int):
            return Size.of(size, self._primes, self._note_branch)
        return torch.Size([self._with_sizes(each) for each in size])

    def _note_branch(self, is_corner: bool) -> None:
        if self._open:
            self._open[-1].faults.append(Fault("corner" if is_corner else "size", "its code branches on a size"))

    def _add_node(self, name: str, function: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> Node:
        args, kwargs = map_leaves(self._noted, (args, kwargs))
        hides_gradient = self._signature.grad_enabled and not torch.is_grad_enabled()
        node = Node(len(self._nodes), name, function, args, kwargs, self._open[-1], hides_gradient)
        node.operands = leaves((args, kwargs), Value)
        node.results = [self._track(output, node) for output in outputs]
        self._nodes.append(node)
        return node

    def _track(self, tensor: Tensor, origin: Node | Argument | Weight | None) -> Value:
        value = Value(tuple(tensor.shape), tensor.dtype, origin, None if _torch_compat.is_fake(tensor) else tensor)
        self._values[id(tensor)] = tensor, _torch_compat.edit_count(tensor), value
        return value

    def _noted(self, leaf: Any) -> Any:
        """What stands for an argument in the graph."""
        if type(leaf) is Size:
            return leaf.symbolic
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) not in self._values:
            if not _torch_compat.is_fake(leaf):
                return self._track(leaf, None)
            latest = [value for _, _, value in self._values.values()]  # TorchScript made it, of anything
            return self._add_node("unobserved", None, tuple(latest), {}, [leaf]).results[0]
        _, count, value = self._values[id(leaf)]
        if count == _torch_compat.edit_count(leaf):
            return value
        return self._add_node("changed through a view", None, (value, *self._written[-1:]), {}, [leaf]).results[0]


def _state_of(twin: nn.Module) -> list[int]:
    return list(map(id, (*vars(twin).values(), *_torch_compat.own_tensors(twin))))


def _is_extension_op(function: Any) -> bool:
    module = str(getattr(function, "__module__", ""))
    return module.startswith("torch._ops.") and module != "torch._ops.aten"


def _writes_in_place(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name[3:-2] in _REFLECTED)
    return name.endswith("_")


def _refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return type(error)(*error.args)  # without the traceback
    first_line = str(error).partition("\n")[0][:80]
    return FailedRun(f"its code fails on fake tensors ({type(error).__name__}: {first_line})")
