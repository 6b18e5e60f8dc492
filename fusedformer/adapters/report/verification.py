"""Comparing a model before and after a swap: its outputs and, on request, its speed."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer._torch_compat import ops_called
from fusedformer.adapters.gating import comparing, this_thread
from fusedformer.adapters.installing import STOCK_CLASSES, adapters_of, change_class, has_adapter
from fusedformer.adapters.loss.language_model import LanguageModel
from fusedformer.adapters.report.rows import has_kernels
from fusedformer.ops.support.precision import autocast_dtype
from fusedformer.timing import time_in_turns

# On an output's relative error, by the coarsest dtype in use: a deep model's rounding, with room to spare.
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2}
_TF32_TOLERANCE, _FP32_TOLERANCE = 1e-2, 1e-4


def verify(model: nn.Module, inputs: Any) -> str:
    """Returns a note that says what was compared. Raises if the swapped model's outputs are not the stock code's."""
    if not isinstance(inputs, Tensor | tuple | list | Mapping):
        raise TypeError(
            f"swap: verify must be example inputs (a tensor, a tuple or a dict), not {type(inputs).__name__}"
        )
    is_unpadded = any(type(each).__name__ == "Unpadded" for module in model.modules() for each in adapters_of(module))
    masks = _real_tokens(model, inputs) if is_unpadded else []
    language_models = [module for module in model.modules() if has_adapter(module, LanguageModel)]
    with _stock_classes(model):
        before = _outputs(model, inputs, language_models)
    packed_before = this_thread.packed_calls
    with ops_called("fusedformer") as ops:
        after = _outputs(model, inputs, language_models)
    before, after = ({name: _without_padding(x, masks) for name, x in each.items()} for each in (before, after))
    problem = _mismatch(model, before, after)
    if problem is not None:
        raise RuntimeError(f"swap: undone, because {problem}")

    compared = "the outputs and the training loss" if "training loss 0" in after else "the outputs"
    kernels = ", ".join(sorted({name.removesuffix("_forward") for name in ops}))
    if kernels and any(has_kernels(output) for output in after.values()):
        note = f"verify: {compared} agree, with these kernels running: {kernels}."
    else:
        note = f"verify: {compared} agree, but no kernel ran, so none was checked. Verify on a GPU."
    if this_thread.packed_calls > packed_before:
        return f"{note} Unpadding ran, and was compared at the real tokens."
    return f"{note} This example ran padded, so unpadding was not checked." if is_unpadded else note


def time_both(model: nn.Module, inputs: Any) -> tuple[str, float]:
    """Returns a note, and stock's time over ours. It leaves the gradients and the buffers as they were."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad and model.training]
    gradients = [parameter.grad for parameter in trained]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    masks = _real_tokens(model, inputs)

    def step() -> None:
        for parameter in trained:
            parameter.grad = None
        with torch.set_grad_enabled(bool(trained)):
            outputs = [x for _, x in _tensors(_call(model, inputs), "") if x.requires_grad]
            if trained and outputs:
                _without_padding(outputs[0], masks).sum().backward()

    def stock_step() -> None:
        with _stock_classes(model):
            step()

    try:
        device = next(model.parameters(), torch.empty(0)).device
        stock, swapped = (
            each.median_ms for each in time_in_turns({"stock": stock_step, "swapped": step}, device).values()
        )
    finally:
        for parameter, gradient in zip(trained, gradients, strict=True):
            parameter.grad = gradient
        for buffer, value in buffers:
            buffer.detach().copy_(value)
    work = "forward and backward" if model.training else "forward"
    return f"timed, {work}: stock {stock:.3g} ms, swapped {swapped:.3g} ms, {stock / swapped:.2f}x.", stock / swapped


def _outputs(model: nn.Module, inputs: Any, language_models: list[nn.Module]) -> dict[str, Tensor]:
    """By name, without dropout. A loss that is fused only in training gets a call of its own."""
    with _comparable(model):
        outputs = dict(_tensors(_call(model, inputs), "output"))
        if language_models:
            for language_model in language_models:
                language_model.training = True
            losses = [x for _, x in _tensors(_call(model, inputs), "") if x.dim() == 0]
            outputs |= {f"training loss {index}": loss for index, loss in enumerate(losses)}
    if not outputs:
        raise ValueError("swap: the model returned no tensor for the inputs in verify, so there is nothing to compare")
    return outputs


def _stock_classes(model: nn.Module) -> contextlib.ExitStack:
    """Returns a scope in which the model is the stock one."""
    undo = contextlib.ExitStack()
    for module in model.modules():
        if type(module) in STOCK_CLASSES:
            change_class(module, STOCK_CLASSES[type(module)], undo)
    return undo


def _real_tokens(model: nn.Module, inputs: Any) -> list[Tensor]:
    """What the example's masks and labels say of where padding may be. Unpadding changes the outputs there."""
    if not isinstance(inputs, Mapping):
        inputs = inspect.signature(model.forward).bind(*([inputs] if isinstance(inputs, Tensor) else inputs)).arguments
    named = [(name, x) for name, x in _tensors(inputs, "") if x.dim() == 2]
    return [x != 0 if "mask" in name else x != -100 for name, x in named if "mask" in name or "labels" in name]


def _without_padding(output: Tensor, masks: list[Tensor]) -> Tensor:
    for mask in masks:
        if output.dim() == 3 and output.shape[:2] == mask.shape:
            output = output.where(mask[..., None].to(output.device), 0)
    return output


@contextlib.contextmanager
def _comparable(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    shortcut = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # it would go around the fused layers
    for module in modes:
        module.training = False
    try:
        with torch.no_grad(), comparing():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(shortcut)
        for module, training in modes.items():
            module.training = training


def _call(model: nn.Module, inputs: Any) -> Any:
    """Each call gets the same random numbers, and its own copy of what it might change, such as a cache."""

    def fresh(value: Any) -> Any:
        return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)

    with torch.random.fork_rng({x.device.index for x in model.parameters() if x.is_cuda}):
        if isinstance(inputs, Mapping):
            return model(**{name: fresh(value) for name, value in inputs.items()})
        return model(*map(fresh, [inputs] if isinstance(inputs, Tensor) else inputs))


def _tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{name}[{key!r}]")
    elif hasattr(value, "__dataclass_fields__"):
        yield from _tensors(vars(value), name)


def _tolerance(model: nn.Module, output: Tensor) -> float:
    dtypes = {output.dtype, autocast_dtype(output), *(parameter.dtype for parameter in model.parameters())}
    tf32 = output.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    coarse = [tolerance for dtype, tolerance in _TOLERANCES.items() if dtype in dtypes]
    return max(coarse, default=_TF32_TOLERANCE if tf32 else _FP32_TOLERANCE)


def _mismatch(model: nn.Module, before: dict[str, Tensor], after: dict[str, Tensor]) -> str | None:
    if before.keys() != after.keys():
        return f"the outputs changed from {list(before)} to {list(after)}"
    for name, old in before.items():
        new = after[name]
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            return f"{name} changed from {old.dtype} {list(old.shape)} to {new.dtype} {list(new.shape)}"
        agrees = (new == old) | (new.isnan() & old.isnan())
        error = torch.where(agrees, 0, new.float() - old.float()).norm()
        size, tolerance = old.float().nan_to_num(0, 0, 0).norm(), _tolerance(model, old)
        if not error <= tolerance * size:
            return f"{name} has a relative error of {error / size:.2g}, and {tolerance:g} is allowed"
    return None
