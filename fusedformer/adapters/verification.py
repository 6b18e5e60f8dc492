"""Comparing a model before and after a swap: its outputs and, on request, its speed."""

import contextlib
import copy
import inspect
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.adapters.conditions import fusing_every_size
from fusedformer.ops.support.precision import autocast_dtype

# On an output's relative error, by the coarsest dtype in use: a deep model's rounding, with room to spare.
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2}
_TF32_TOLERANCE, _FP32_TOLERANCE = 1e-2, 1e-4
_WARM_UP_STEPS, _TIMED_STEPS = 3, 9


def observe(model: nn.Module, inputs: Any, language_models: Sequence[nn.Module], unpad: bool) -> dict[str, Tensor]:
    """The model's outputs by name, without dropout. A loss that is fused only in training gets a call of its own."""
    if not isinstance(inputs, Tensor | tuple | list | Mapping):
        raise TypeError(
            f"swap: verify must be example inputs (a tensor, a tuple or a dict), not {type(inputs).__name__}"
        )
    with _comparable(model):
        outputs = dict(_tensors(_call(model, inputs), "output"))
        if language_models:
            for language_model in language_models:
                language_model.training = True
            losses = [x for _, x in _tensors(_call(model, inputs), "") if x.dim() == 0]
            outputs |= {f"training loss {index}": loss for index, loss in enumerate(losses)}
    if not outputs:
        raise ValueError("swap: the model returned no tensor for the inputs in verify, so there is nothing to compare")
    masks = _real_tokens(model, inputs) if unpad else []
    return {name: _without_padding(output, masks) for name, output in outputs.items()}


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
        with torch.no_grad(), fusing_every_size():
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


def seconds_per_step(model: nn.Module, inputs: Any) -> float:
    """Forward, and in training mode backward too. It leaves the gradients and the buffers as they were."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad and model.training]
    gradients, buffers = [x.grad for x in trained], [(x, x.clone()) for x in model.buffers()]
    gpus = {x.device for x in model.parameters() if x.is_cuda}
    times = []
    try:
        for _ in range(_WARM_UP_STEPS + _TIMED_STEPS):
            for parameter in trained:
                parameter.grad = None
            for gpu in gpus:
                torch.cuda.synchronize(gpu)
            times.append(time.perf_counter())
            with torch.set_grad_enabled(bool(trained)):
                outputs = [x for _, x in _tensors(_call(model, inputs), "") if x.requires_grad]
                if trained and outputs:
                    outputs[0].sum().backward()
            del outputs
            for gpu in gpus:
                torch.cuda.synchronize(gpu)
            times[-1] = time.perf_counter() - times[-1]
    finally:
        for parameter, gradient in zip(trained, gradients, strict=True):
            parameter.grad = gradient
        for buffer, value in buffers:
            buffer.detach().copy_(value)
    return statistics.median(times[_WARM_UP_STEPS:])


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


def mismatch(model: nn.Module, before: dict[str, Tensor], after: dict[str, Tensor]) -> str | None:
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
