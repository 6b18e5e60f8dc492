"""Every private name of torch that we use. Each is looked up when called, so a rename cannot break import."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.utils.module_tracker import ModuleTracker

# The dispatcher and autograd


def dispatcher_has_listeners() -> bool:
    """Whether a dispatch mode, a functorch transform or the JIT tracer expects to see each op."""
    return bool(
        torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    )


def in_functorch_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents."""
    return torch.autograd.forward_ad._current_level >= 0


def next_node_number() -> int:
    """Autograd numbers each thread's nodes in the order in which it makes them."""
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """None outside a backward pass."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def autograd_keeps(gradient: Tensor) -> bool:
    """In a backward: whether the engine holds an incoming gradient for something else too, such as its result."""
    return gradient._use_count() > (2 if torch.__version__ < "2.12" else 1)  # type: ignore[attr-defined]


def mark_as_constant(function: Callable[..., Any]) -> None:
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def compiler_has_memory_budget() -> bool:
    """While `torch.compile` traces: whether a budget for activations is set, for the program or for this region."""
    from torch._functorch import config

    annotations = torch.fx.traceback.get_current_meta()
    is_annotated = any("memory_budget" in key for key in (*annotations, *annotations.get("custom", ())))
    return is_annotated or config.activation_memory_budget < 1


def mark_length_as_varying(tensor: Tensor) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def varying_int(value: int) -> int:
    """An int that `torch.compile` does not take for a constant."""
    return torch.fx.experimental.sym_node.DynamicInt(value)


def assert_on_device(holds: Tensor, message: str) -> None:
    torch._assert_async(holds, message)


# Kernels with no public name


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def softmax_or_zeros(scores: Tensor) -> Tensor:
    """Over the last axis. A row that is all -inf gives zeros, and no gradient."""
    return torch.ops.aten._safe_softmax(scores, -1)


def norm_of_each(tensors: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors, 2, dtype=dtype)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def lerp_each(tensors: list[Tensor], targets: list[Tensor], weight: float) -> None:
    torch._foreach_lerp_(tensors, targets, weight)


def divide_each(tensors: list[Tensor], divisor: Tensor) -> None:
    torch._foreach_div_(tensors, divisor)


# CUDA, as Inductor's generated code reaches it: without the Python objects of `torch.cuda`


def current_device() -> int:
    return torch._C._cuda_getDevice()


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def gpu_allocator() -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """`empty_strided(shape, strides, dtype)` on the current device."""
    return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def fp32_matmul_precision() -> str:
    """`torch.backends.cuda.matmul.fp32_precision`, in a tenth of its time."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul")


def end_capture(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    """`graph.capture_end()`. When that fails, torch 2.11 goes on allocating for it, and `empty_cache` frees nothing."""
    try:
        graph.capture_end()
    except RuntimeError:
        with contextlib.suppress(RuntimeError):  # later versions have seen to it
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
        raise


# Modules


def has_hooks(module: nn.Module) -> bool:
    """Its own hooks, or those registered for every module."""
    return bool(module._forward_hooks) or _has_other_hooks(module)


def forward_hooks_alone(module: nn.Module) -> list[Any] | None:
    """The module's own forward hooks, or None if a hook of any other kind applies to it."""
    return None if _has_other_hooks(module) else list(module._forward_hooks.values())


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


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """A module's parameters by name, without `Module.__getattr__`, which costs a microsecond each time."""
    return module._parameters


def member(owner: Any, name: str, default: Any) -> Any:
    """`getattr`, which finds a module's children and parameters without `Module.__getattr__`."""
    if isinstance(owner, nn.Module):
        if name in owner._modules:
            return owner._modules[name]
        if name in owner._parameters:
            return owner._parameters[name]
    return getattr(owner, name, default)


def descendants(module: nn.Module) -> list[nn.Module]:
    """`modules()` but for the module itself, without building each one's name."""
    found = [module]
    for parent in found:
        found += [child for child in parent._modules.values() if child is not None]
    return found[1:]


def edit_count(tensor: Tensor) -> int | None:
    """Rises with each change in place. Tensors made in inference mode have none."""
    return None if tensor.is_inference() else tensor._version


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


def autocast_covers(op: str) -> bool:
    """Whether CUDA's autocast has a rule for this ATen op."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", "AutocastCUDA")


def own_tensors(module: nn.Module) -> list[Tensor]:
    """Its parameters and buffers, but not its children's."""
    return [tensor for tensor in (*module._parameters.values(), *module._buffers.values()) if tensor is not None]


def is_compiled(module: nn.Module) -> bool:
    """In place, by `module.compile()`."""
    return module._compiled_call_impl is not None


def parameters_replaced(module: nn.Module, parameters: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """`functional_call` as a scope, so that it also covers what backward recomputes."""
    return torch.nn.utils.stateless._reparametrize_module(module, parameters, tie_weights=True)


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
    return nn.functional._canonical_mask(mask, "mask", None, "", x.dtype, check_other=False)


def is_causal_mask(mask: Tensor, x: Tensor, batch_first: bool) -> bool:
    """As torch's encoder decides it, where the caller has not said."""
    transformer = nn.modules.transformer
    return transformer._detect_is_causal_mask(as_float_mask(mask, x), None, transformer._get_seq_len(x, batch_first))


# torch.compile


def allows_graph_breaks() -> bool:
    """Of the trace in progress: False under `fullgraph=True`."""
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.error_on_graph_break)
