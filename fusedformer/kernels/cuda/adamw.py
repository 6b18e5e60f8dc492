"""The launcher of csrc/adamw.cu."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels import runtime
from fusedformer.kernels.cuda import extension
from fusedformer.kernels.cuda.extension import pointer

_BLOCKS_PER_PROCESSOR = 12  # whole waves of both kernels: a processor holds 6 blocks of one and 4 of the other


class Slot(NamedTuple):
    """One parameter's tensors. All but `step` are dense, and share one dtype, device and layout."""

    param: Tensor
    grad: Tensor
    step: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    max_exp_avg_sq: Tensor | None = None


Group = tuple[Mapping[str, Any], Sequence[Slot]]


def update(
    groups: Sequence[Group], max_grad_norm: float | None, grad_scale: Tensor | None, found_inf: Tensor | None
) -> Tensor | None:
    """Update every slot in two launches. Returns the gradients' norm, if it clips."""
    first = groups[0][1][0].param
    device = first.device
    rates = [_rate(settings["lr"], device) for settings, _ in groups]
    table, tensors, chunks = extension.module().adamw_table(
        [
            (_describe_settings(settings, rate, device), [_describe_slot(slot) for slot in slots])
            for (settings, slots), rate in zip(groups, rates, strict=True)
        ]
    )
    table = _upload(torch.frombuffer(table, dtype=torch.uint8), device)
    blocks = max(min(chunks, _BLOCKS_PER_PROCESSOR * runtime.gpu_of(first).processors), 1)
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


def _rate(lr: Tensor | float, device: torch.device) -> Tensor | float:
    """A learning rate on the device is read there, so that a CUDA graph follows it."""
    return lr.float() if isinstance(lr, Tensor) and lr.device == device else float(lr)


def _describe_settings(settings: Mapping[str, Any], rate: Tensor | float, device: torch.device) -> tuple[Any, ...]:
    lr = (0.0, pointer(rate, torch.float32, device, 1)) if isinstance(rate, Tensor) else (rate, 0)
    return *lr, *map(float, settings["betas"]), settings["eps"], settings["weight_decay"], bool(settings["maximize"])


def _describe_slot(slot: Slot) -> tuple[Any, ...]:
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in slot]
    return *addresses, slot.param.numel(), extension.DTYPE_CODES[slot.param.dtype]


def _upload(table: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, so that the host does not wait. torch keeps such a block for a CUDA graph that reads it."""
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table
