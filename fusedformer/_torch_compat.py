"""Every private name of torch that we use, and what stands in for it on a torch that has dropped it.

Each function is declared with `_uses`. Where torch has its names, it is left as it is, and costs nothing more.
"""

import contextlib
import functools
import itertools
import logging
import math
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.utils.module_tracker import ModuleTracker

from fusedformer.log import log_once

Function = TypeVar("Function", bound=Callable[..., Any])

# These take a second to import, so their names are looked for at the first call, which only the compiler makes.
_COMPILER_MODULES = "torch._dynamo", "torch._functorch", "torch.fx.experimental"
_OWNERS_OF_A_FREE_GRADIENT = 2 if torch.__version__ < "2.12" else 1


def mark_as_constant(function: Function) -> Function:
    """`torch.compile` then calls it while tracing. Were the mark ignored, it would trace into it or break the graph."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _uses(*names: str, otherwise: Callable[..., Any], costs: str) -> Callable[[Function], Function]:
    """Declare a function's private names. If one is gone, `otherwise` runs in its place, and one log line says so.

    `otherwise` gives the cautious answer, or the same one more slowly. `costs` names what the user loses by that.
    """

    def declare(function: Function) -> Function:
        if all(not name.startswith(_COMPILER_MODULES) and _exists(name) for name in names):
            return function

        @functools.wraps(function)
        def checked(*arguments: Any) -> Any:
            return otherwise(*arguments) if _report_missing(names, costs) else function(*arguments)

        return cast(Function, checked)

    return declare


@mark_as_constant
def _report_missing(names: tuple[str, ...], costs: str) -> bool:
    """Whether one of the names is gone. Logs the first."""
    for name in names:
        if not _exists(name):
            log_once(f"torch {torch.__version__} has no {name}, which costs {costs}")
            return True
    return False


@functools.cache
def _exists(name: str) -> bool:
    """An attribute of a class's instances counts if the class annotates it."""
    owner_name, _, attribute = name.rpartition(".")
    try:
        owner = pkgutil.resolve_name(owner_name)
    except (ImportError, AttributeError):
        return False
    bases = owner.__mro__ if isinstance(owner, type) else ()
    return hasattr(owner, attribute) or any(attribute in getattr(base, "__annotations__", ()) for base in bases)


def _answering(answer: object) -> Callable[..., Any]:
    return lambda *_arguments: answer


# The dispatcher and autograd


@_uses(
    "torch._C._len_torch_dispatch_stack",
    "torch._C._are_functorch_transforms_active",
    "torch._C._is_tracing",
    otherwise=_answering(True),
    costs="launch replay, and some speed on a CPU",
)
def dispatcher_has_listeners() -> bool:
    """Whether a dispatch mode, a functorch transform or the JIT tracer expects to see each op."""
    return bool(
        torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    )


@_uses(
    "torch._C._are_functorch_transforms_active",
    otherwise=_answering(True),
    costs="swapped layers their kernels, and the torch path some speed",
)
def in_functorch_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


@_uses(
    "torch.autograd.forward_ad._current_level", otherwise=_answering(True), costs="the torch path some speed and memory"
)
def in_forward_mode() -> bool:
    """Whether tensors may carry tangents."""
    return torch.autograd.forward_ad._current_level >= 0


_NODE_NUMBERS = (
    "torch.autograd._get_sequence_nr",
    "torch._C._current_autograd_node",
    "torch.autograd.graph.Node._sequence_nr",
)
_RECOMPUTATION_CHECK = "the error for a checkpoint that is recomputed under the other backend"


@_uses(*_NODE_NUMBERS, otherwise=_answering(0), costs=_RECOMPUTATION_CHECK)
def next_node_number() -> int:
    """Autograd numbers each thread's nodes in the order in which it makes them."""
    return torch.autograd._get_sequence_nr()


@_uses(*_NODE_NUMBERS, otherwise=_answering(None), costs=_RECOMPUTATION_CHECK)
def running_node_number() -> int | None:
    """None outside a backward pass."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


@_uses("torch.Tensor._use_count", otherwise=_answering(True), costs="a copy of a tied embedding's gradient")
def autograd_keeps(gradient: Tensor) -> bool:
    """In a backward: whether the engine holds an incoming gradient for something else too, such as its result."""
    return gradient._use_count() > _OWNERS_OF_A_FREE_GRADIENT


@_uses(
    "torch._functorch.config.activation_memory_budget", otherwise=_answering(True), costs="compiled dropout some speed"
)
def compiler_has_memory_budget() -> bool:
    """While `torch.compile` traces: whether a budget for activations is set, for the program or for this region."""
    from torch._functorch import config

    annotations = torch.fx.traceback.get_current_meta()
    is_annotated = any("memory_budget" in key for key in (*annotations, *annotations.get("custom", ())))
    return is_annotated or config.activation_memory_budget < 1


@_uses("torch._dynamo.maybe_mark_dynamic", otherwise=_answering(None), costs="one more compilation")
def mark_length_as_varying(tensor: Tensor) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


@_uses("torch.fx.experimental.sym_node.DynamicInt", otherwise=int, costs="one more compilation")
def varying_int(value: int) -> int:
    """An int that `torch.compile` does not take for a constant."""
    return torch.fx.experimental.sym_node.DynamicInt(value)


def _assert_by_indexing(holds: Tensor, _message: str) -> None:
    holds.reshape(1).index_select(0, (~holds).long().reshape(1))  # out of range unless it holds


@_uses("torch._assert_async", otherwise=_assert_by_indexing, costs="device-side assertions their messages")
def assert_on_device(holds: Tensor, message: str) -> None:
    torch._assert_async(holds, message)


# Tensors whose values are computed late


@_uses(
    "torch.Tensor._make_wrapper_subclass",
    "torch._C.DisableTorchFunctionSubclass",
    "torch._C.DisableTorchFunction",
    "torch._C._DisableTorchDispatch",
    "torch._C._AutoDispatchBelowADInplaceOrView",
    "torch._C._autograd._top_saved_tensors_default_hooks",
    "torch.ops.aten._to_copy",
    "torch.ops.aten._unsafe_view",
    otherwise=_answering(False),
    costs="a swapped model its fused loss",
)
def can_defer_values() -> bool:
    """Whether the other functions of this section may be called."""
    return True


def saved_tensors_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The pair in force, as inside a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def tensor_without_memory(cls: type[Tensor], layout: Tensor, device: torch.device) -> Any:
    """An instance of `cls`, which has `__torch_dispatch__`, with the shape, strides and dtype of `layout`."""
    offset = layout.storage_offset()
    return Tensor._make_wrapper_subclass(cls, layout.shape, layout.stride(), offset, dtype=layout.dtype, device=device)


def without_subclass_functions() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


@contextlib.contextmanager
def kernels_alone() -> Iterator[None]:
    """Ops go straight to their kernels: past subclasses, modes and autograd, and they count as no edit."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def cast_and_reshape_ops() -> tuple[Any, ...]:
    """What `to`, and a `reshape` that has to copy, dispatch."""
    return torch.ops.aten._to_copy, torch.ops.aten._unsafe_view


# Kernels with no public name


@_uses("torch.ops.mkldnn._linear_pointwise", otherwise=nn.functional.linear, costs="some CPUs their faster matmuls")
def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


_VARLEN_KERNELS = "torch.ops.aten._flash_attention_forward", "torch.ops.aten._efficient_attention_forward"


@_uses(*_VARLEN_KERNELS, otherwise=_answering(False), costs="long or fp32 packed attention some speed")
def has_varlen_attention() -> bool:
    return True


@_uses(*_VARLEN_KERNELS, otherwise=_answering(None), costs="long or fp32 packed attention some speed")
def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, causal: bool, scale: float
) -> Tensor:
    """Differentiable self-attention on packed [T, H, D] heads, by the kernels that nested tensors use."""
    if q.dtype != torch.float32:
        flash = torch.ops.aten._flash_attention_forward
        return flash(q, k, v, offsets, offsets, longest, longest, 0.0, causal, False, scale=scale)[0]
    efficient = torch.ops.aten._efficient_attention_forward
    is_training = q.requires_grad or k.requires_grad or v.requires_grad
    sizes = offsets, offsets, longest, longest
    return efficient(q[None], k[None], v[None], None, *sizes, 0.0, int(causal), is_training, scale=scale)[0].squeeze(0)


def _softmax_by_masking(scores: Tensor) -> Tensor:
    is_hidden = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(is_hidden, 0).softmax(-1).masked_fill(is_hidden, 0)


@_uses("torch.ops.aten._safe_softmax", otherwise=_softmax_by_masking, costs="the torch path some speed")
def softmax_or_zeros(scores: Tensor) -> Tensor:
    """Over the last axis. A row that is all -inf gives zeros, and no gradient."""
    return torch.ops.aten._safe_softmax(scores, -1)


@_uses(
    "torch._foreach_norm",
    otherwise=lambda tensors, dtype: [torch.linalg.vector_norm(tensor, dtype=dtype) for tensor in tensors],
    costs="a launch for each tensor",
)
def norm_of_each(tensors: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors, 2, dtype=dtype)


@_uses(
    "torch._foreach_copy_",
    otherwise=lambda targets, sources: list(map(Tensor.copy_, targets, sources)),
    costs="a launch for each tensor",
)
def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


@_uses(
    "torch._foreach_lerp_",
    otherwise=lambda tensors, targets, weight: list(map(Tensor.lerp_, tensors, targets, itertools.repeat(weight))),
    costs="a launch for each tensor",
)
def lerp_each(tensors: list[Tensor], targets: list[Tensor], weight: float) -> None:
    torch._foreach_lerp_(tensors, targets, weight)


@_uses(
    "torch._foreach_div_",
    otherwise=lambda tensors, divisor: [tensor.div_(divisor) for tensor in tensors],
    costs="a launch for each tensor",
)
def divide_each(tensors: list[Tensor], divisor: Tensor) -> None:
    torch._foreach_div_(tensors, divisor)


# CUDA, as Inductor's generated code reaches it: without the Python objects of `torch.cuda`


@_uses("torch._C._cuda_getDevice", otherwise=torch.cuda.current_device, costs="some host time")
def current_device() -> int:
    return torch._C._cuda_getDevice()


@_uses(
    "torch._C._cuda_getCurrentRawStream",
    otherwise=lambda device: torch.cuda.current_stream(device).cuda_stream,
    costs="some host time",
)
def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def _empty_strided_on_gpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


@_uses(
    "torch._C._dynamo.guards._empty_strided_cuda", otherwise=_answering(_empty_strided_on_gpu), costs="some host time"
)
def gpu_allocator() -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """`empty_strided(shape, strides, dtype)` on the current device."""
    return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def strided_view(base: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Tensor:
    """`as_strided`, with an offset in elements from the start of `base`."""
    return base.as_strided(shape, strides, base.storage_offset() + offset)


@_uses("torch._C._dynamo.guards._reinterpret_tensor", otherwise=_answering(strided_view), costs="some host time")
def untracked_viewer() -> Callable[[Tensor, tuple[int, ...], tuple[int, ...], int], Tensor]:
    """`strided_view` in a fifth of its time. Autograd does not know that the result shares memory with `base`."""
    return torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


@_uses(
    "torch._C._get_fp32_precision_getter",
    otherwise=lambda: torch.backends.cuda.matmul.fp32_precision,
    costs="some host time",
)
def fp32_matmul_precision() -> str:
    """`torch.backends.cuda.matmul.fp32_precision`, in a tenth of its time."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul")


@_uses(
    "torch._C._cuda_endAllocateToPool",
    "torch._C._cuda_releasePool",
    otherwise=lambda graph, _pool: graph.capture_end(),
    costs="the memory of a capture that fails",
)
def end_capture(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    """`graph.capture_end()`. When that fails, torch 2.11 goes on allocating for it, and `empty_cache` frees nothing."""
    try:
        graph.capture_end()
    except RuntimeError:
        with contextlib.suppress(RuntimeError):  # later versions have seen to it
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
        raise


@_uses(
    "torch._C._construct_storage_from_data_pointer",
    "torch.nn.Module._modules",
    "torch.nn.Module._parameters",
    otherwise=_answering(False),
    costs="a swapped model its CUDA graphs",
)
def can_graph_layers() -> bool:
    """Whether the next two functions, and `saved_tensors_hooks`, may be called."""
    return can_defer_values()


def borrowed(tensor: Tensor) -> Tensor:
    """The same memory without owning it, so that a later capture in its pool may use it too."""
    owned = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owned.data_ptr(), tensor.device, owned.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def copies_with_parameters(modules: Sequence[nn.Module], parameters: dict[int, nn.Parameter]) -> list[nn.Module]:
    """Shallow copies of the modules and their descendants. `parameters` has replacements, by the original's id."""
    copies = {module: object.__new__(type(module)) for root in modules for module in root.modules()}
    for module, copy in copies.items():
        vars(copy).update(vars(module))
        vars(copy)["_modules"] = {name: None if x is None else copies[x] for name, x in module._modules.items()}
        vars(copy)["_parameters"] = {name: parameters.get(id(x), x) for name, x in module._parameters.items()}
    return [copies[module] for module in modules]


# Modules


def is_managed_by_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


_MODULE_HOOKS = (
    "torch.nn.Module._forward_hooks",
    "torch.nn.Module._forward_pre_hooks",
    "torch.nn.Module._backward_hooks",
    "torch.nn.Module._backward_pre_hooks",
    "torch.nn.modules.module._global_forward_hooks",
    "torch.nn.modules.module._global_forward_pre_hooks",
    "torch.nn.modules.module._global_backward_hooks",
    "torch.nn.modules.module._global_backward_pre_hooks",
)
_HOOKS_COST = "the fusion of modules: each is called, in case it has hooks"


@_uses(*_MODULE_HOOKS, otherwise=_answering(True), costs=_HOOKS_COST)
def has_hooks(module: nn.Module) -> bool:
    """Its own hooks, or those registered for every module."""
    return bool(module._forward_hooks) or _has_other_hooks(module)


@_uses(*_MODULE_HOOKS, otherwise=_answering(None), costs=_HOOKS_COST)
def forward_hooks_alone(module: nn.Module) -> list[Any] | None:
    """The module's own forward hooks, or None if a hook of any other kind applies to it."""
    return None if _has_other_hooks(module) else list(module._forward_hooks.values())


@_uses(*_MODULE_HOOKS, otherwise=_answering(()), costs=_HOOKS_COST)
def global_hooks() -> Sequence[dict[int, Any]]:
    """The dictionaries of the hooks that are registered for every module."""
    return (
        all_modules._global_forward_hooks,
        all_modules._global_forward_pre_hooks,
        all_modules._global_backward_hooks,
        all_modules._global_backward_pre_hooks,
    )


@_uses(*_MODULE_HOOKS, otherwise=_answering([None]), costs=_HOOKS_COST)
def own_hooks(module: nn.Module) -> list[Any]:
    """Of every kind."""
    kinds = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return [hook for hooks in kinds for hook in hooks.values()]


def _has_other_hooks(module: nn.Module) -> bool:
    may_have_global = all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks
    return bool(
        module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or (may_have_global and _has_global_forward_hooks())
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )


def _has_global_forward_hooks() -> bool:
    """But for `FlopCounterMode`'s, which only name the running module: it should count what runs without it."""
    hooks = *all_modules._global_forward_hooks.values(), *all_modules._global_forward_pre_hooks.values()
    return any(type(getattr(hook, "__self__", None)) is not ModuleTracker for hook in hooks)


@_uses(
    "torch.nn.Module._parameters",
    otherwise=lambda module: dict(module.named_parameters(recurse=False)),
    costs="some host time",
)
def own_parameters(module: nn.Module) -> dict[str, Any]:
    """A module's parameters by name, without `Module.__getattr__`, which costs a microsecond each time."""
    return module._parameters


@_uses("torch.nn.Module._modules", otherwise=lambda module: list(module.modules())[1:], costs="some host time")
def descendants(module: nn.Module) -> list[nn.Module]:
    """`modules()` but for the module itself, without building each one's name."""
    found = [module]
    for parent in found:
        found += [child for child in parent._modules.values() if child is not None]
    return found[1:]


_edits = itertools.count()


@_uses(
    "torch.Tensor._version", otherwise=lambda _tensor: next(_edits), costs="a new reading of each mask in each layer"
)
def edit_count(tensor: Tensor) -> int | None:
    """Rises with each change in place. Tensors made in inference mode have none."""
    return None if tensor.is_inference() else tensor._version


@_uses("torch.Tensor._version", otherwise=_answering(None), costs="the error for a weight that changes before backward")
def edit_counts(parameters: Sequence[Tensor]) -> list[int] | None:
    """The same for many that are being trained, in less time than saving them for backward takes."""
    return [parameter._version for parameter in parameters]


@_uses(
    "torch.utils._python_dispatch.TorchDispatchMode",
    otherwise=lambda _namespace: contextlib.nullcontext([]),
    costs="the swap's report its list of ops",
)
@contextlib.contextmanager
def ops_called(namespace: str) -> Iterator[list[str]]:
    """Yields the names of the ops of this namespace that are dispatched inside."""
    from torch.utils._python_dispatch import TorchDispatchMode

    names = []

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if op.namespace == namespace:
                names.append(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    with Listener():
        yield names


@_uses(
    "torch.nn.Module._parameters",
    "torch.nn.Module._buffers",
    otherwise=lambda module: [*module.parameters(recurse=False), *module.buffers(recurse=False)],
    costs="some host time",
)
def own_tensors(module: nn.Module) -> list[Tensor]:
    """Its parameters and buffers, but not its children's."""
    return [tensor for tensor in (*module._parameters.values(), *module._buffers.values()) if tensor is not None]


# TorchScript's names are public, but torch has begun to drop them.
@_uses("torch.jit.ScriptModule", otherwise=_answering(False), costs="nothing")
def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


@_uses("torch.jit.is_tracing", otherwise=_answering(False), costs="nothing")
def is_jit_tracing() -> bool:
    return torch.jit.is_tracing()


@_uses("torch.nn.Module._compiled_call_impl", otherwise=_answering(True), costs="generation its CUDA graphs")
def is_compiled(module: nn.Module) -> bool:
    """In place, by `module.compile()`."""
    return module._compiled_call_impl is not None


@contextlib.contextmanager
def _parameters_reassigned(module: nn.Module, parameters: dict[str, Any]) -> Iterator[None]:
    new_by_old = {module.get_parameter(name): new for name, new in parameters.items()}
    places = [
        (owner, name, old)
        for owner in module.modules()
        for name, old in owner.named_parameters(recurse=False, remove_duplicate=False)
    ]
    try:
        for owner, name, old in places:
            setattr(owner, name, new_by_old.get(old, old))
        yield
    finally:
        for owner, name, old in places:
            setattr(owner, name, old)


@_uses("torch.nn.utils.stateless._reparametrize_module", otherwise=_parameters_reassigned, costs="some host time")
def parameters_replaced(module: nn.Module, parameters: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """`functional_call` as a scope, so that it also covers what backward recomputes."""
    return torch.nn.utils.stateless._reparametrize_module(module, parameters, tie_weights=True)


@_uses(
    "torch.optim.Optimizer._optimizer_step_pre_hooks",
    "torch.optim.Optimizer._optimizer_step_post_hooks",
    "torch.optim.optimizer._global_optimizer_pre_hooks",
    "torch.optim.optimizer._global_optimizer_post_hooks",
    "torch.Tensor._backward_hooks",
    "torch.Tensor._post_accumulate_grad_hooks",
    otherwise=_answering(True),
    costs="training steps their CUDA graphs",
)
def update_has_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """On its step, or on the gradient of one of its parameters."""
    everyones: Any = sys.modules[torch.optim.Optimizer.__module__]
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or everyones._global_optimizer_pre_hooks
        or everyones._global_optimizer_post_hooks
        or any(
            parameter._backward_hooks or parameter._post_accumulate_grad_hooks
            for group in optimizer.param_groups
            for parameter in group["params"]
        )
    )


def as_float_mask(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """A mask as torch's encoder passes it on: 0 or -inf in place of a boolean."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=x.dtype).masked_fill_(mask, -math.inf)


@_uses(
    "torch.nn.modules.transformer._detect_is_causal_mask",
    "torch.nn.modules.transformer._get_seq_len",
    otherwise=_answering(False),
    costs="torch's encoder the causal kernels, unless it is given is_causal",
)
def is_causal_mask(mask: Tensor, x: Tensor, batch_first: bool) -> bool:
    """As torch's encoder decides it, where the caller has not said."""
    transformer = nn.modules.transformer
    return transformer._detect_is_causal_mask(as_float_mask(mask, x), None, transformer._get_seq_len(x, batch_first))


# Observing a module on fake tensors

_OBSERVING = (
    "torch._subclasses.fake_tensor.FakeTensor",
    "torch._subclasses.fake_tensor.FakeTensorMode",
    "torch._C.DisableTorchFunction",
    "torch.Tensor._version",
    "torch.nn.Module._call_impl",
    "torch.nn.Module._compiled_call_impl",
    "torch.nn.Module._parameters",
    "torch.nn.Module._buffers",
    "torch.nn.Module._modules",
)


@_uses(*_OBSERVING, otherwise=_answering(False), costs="the swap all parts that it has to observe")
def can_observe() -> bool:
    """Whether the other functions of this section may be called."""
    return True


def fake_tensor_mode() -> Any:
    return _fake_tensor_mode_class()(allow_non_fake_inputs=True)


@functools.cache
def _fake_tensor_mode_class() -> type:
    """Without a GPU, torch's own class gives the whole process a fake CUDA device, which we have no use for.

    On torch 2.11 that device is freed when the thread that made it ends, and its next use crashes.
    """
    return type("FakeTensorMode", (torch._subclasses.fake_tensor.FakeTensorMode,), {"avoid_device_init": False})


def fake_tensor_logger() -> logging.Logger:
    """It prints a traceback for each op that fails."""
    return logging.getLogger(torch._subclasses.fake_tensor.__name__)


def fake_tensor(mode: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device, trains: bool) -> Tensor:
    meta = torch.empty(shape, dtype=dtype, device="meta", requires_grad=trains)
    return torch._subclasses.fake_tensor.FakeTensor(mode, meta, device)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.fake_tensor.FakeTensor)


def without_function_modes() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def copy_without_hooks(module: nn.Module, twin: nn.Module, convert: Callable[[Any], Any]) -> None:
    """Give the blank `twin` the module's attributes, children and tensors, each passed through `convert`."""
    no_hooks = {name: value for name, value in vars(nn.Module()).items() if "hook" in name}
    vars(twin).update({name: convert(value) for name, value in vars(module).items()} | no_hooks)
    for name in ("_parameters", "_buffers", "_modules"):
        vars(twin)[name] = {key: convert(value) for key, value in vars(module)[name].items()}


def redirect_calls(module: nn.Module, function: Callable[..., Any]) -> None:
    """Have `Module.__call__` call `function`, in place of the hooks and `forward`."""
    vars(module).update(_call_impl=function, _compiled_call_impl=None)


def named_own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters, buffers and plain tensors, but not its children's."""
    members = vars(module) | module._parameters | module._buffers
    return {name: value for name, value in members.items() if isinstance(value, Tensor)}


# torch.compile


@_uses("torch._disable_dynamo", otherwise=lambda function: torch.compiler.disable(function), costs="time at import")
def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, which imports the compiler only at the first call."""
    return cast(Function, torch._disable_dynamo(function))


@_uses(
    "torch._dynamo.symbolic_convert.InstructionTranslator.current_tx",
    otherwise=_answering(False),
    costs="compiled models their unpadding",
)
def allows_graph_breaks() -> bool:
    """Of the trace in progress: False under `fullgraph=True`."""
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return not (getattr(tracer, "one_graph", True) or getattr(tracer, "error_on_graph_break", False))
