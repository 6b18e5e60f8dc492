"""The launcher of csrc/adamw.cu."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.cuda import extension
from fusedformer.kernels.cuda.extension import pointer
from fusedformer.kernels.launching import runtime

_BLOCKS_PER_SM = 12  # whole waves of both kernels: an SM holds 6 blocks of one and 3 or 4 of the other


class Group(NamedTuple):
    """A parameter group's settings, and its tensors in parallel lists.

    A parameter, its gradient and its moments are dense, and share one device and layout. The gradient has the
    parameter's dtype, and the moments its `moment_dtype`.
    """

    settings: Mapping[str, Any]
    params: list[Tensor]
    grads: list[Tensor]
    steps: list[Tensor]
    moments: list[list[Tensor]]  # exp_avg, exp_avg_sq and, with AMSGrad, max_exp_avg_sq


def moment_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns fp32 for fp16, in which a small gradient's square is zero, and the update would divide by it."""
    return torch.float32 if dtype == torch.float16 else dtype


def update(
    groups: Sequence[Group], max_grad_norm: float | None, grad_scale: Tensor | None, found_inf: Tensor | None
) -> Tensor | None:
    """Update every parameter in two launches. Returns the gradients' norm, if it clips."""
    first = groups[0].params[0]
    device = first.device
    scheduled = [_scheduled(group.settings, device) for group in groups]  # holds any casts until the launch
    table, tensors, chunks = extension.module().adamw_table(
        [
            (_describe_settings(group.settings, values), _describe_tensors(group))
            for group, values in zip(groups, scheduled, strict=True)
        ]
    )
    table = _upload(torch.frombuffer(table, dtype=torch.uint8), device)
    blocks = max(min(chunks, _BLOCKS_PER_SM * runtime.gpu_of(first).sm_count), 1)
    clips = max_grad_norm is not None
    partial_sums = runtime.empty((blocks,), first, torch.float32) if clips else None
    norm = runtime.empty((), first, torch.float32) if clips else None
    extension.launch(
        "adamw",
        device,
        table=pointer(table, torch.uint8, device),
        tensors=tensors,
        chunks=chunks,
        blocks=blocks,
        max_norm=max_grad_norm or 0.0,
        partial_sums=pointer(partial_sums, torch.float32, device),
        norm=pointer(norm, torch.float32, device),
        grad_scale=pointer(grad_scale, torch.float32, device, 1),
        found_inf=pointer(found_inf, torch.float32, device, 1),
    )
    return norm


def _scheduled(settings: Mapping[str, Any], device: torch.device) -> list[Tensor | float]:
    """Returns the learning rate and the betas. One on the device is read there, so that a CUDA graph follows it."""
    beta1, beta2 = settings["betas"]
    return [
        value.to(dtype).reshape(()) if isinstance(value, Tensor) and value.device == device else float(value)
        for value, dtype in ((settings["lr"], torch.float32), (beta1, torch.float64), (beta2, torch.float64))
    ]


def _describe_settings(settings: Mapping[str, Any], scheduled: Sequence[Tensor | float]) -> tuple[object, ...]:
    address_or_value = [(value.data_ptr(), 0.0) if isinstance(value, Tensor) else (0, value) for value in scheduled]
    return *address_or_value, settings["eps"], settings["weight_decay"], bool(settings["maximize"])


def _describe_tensors(group: Group) -> list[tuple[int, ...]]:
    """Returns, for each parameter, its tensors' addresses, its size and its dtype."""
    params = group.params
    addresses = [list(map(Tensor.data_ptr, tensors)) for tensors in (params, group.grads, group.steps, *group.moments)]
    if not group.settings["amsgrad"]:
        addresses.append([0] * len(params))
    dtypes = [extension.DTYPE_CODES[param.dtype] for param in params]
    return list(zip(*addresses, map(Tensor.numel, params), dtypes, strict=True))


def _upload(table: Tensor, device: torch.device) -> Tensor:
    """Copies from pinned memory, so that the host does not wait. torch keeps that block for a graph that reads it."""
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table
