"""The launcher of csrc/cross_entropy.cu."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.cuda import extension
from fusedformer.kernels.cuda.extension import pointer
from fusedformer.kernels.launching import runtime

_VECTOR_BYTES = 16


class LossOptions(NamedTuple):
    ignore_index: int = -100
    label_smoothing: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0
    kernels: bool = True  # as against the torch path


def cross_entropy_rows(
    losses: Tensor,
    grad: Tensor | None,
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    upstream: Tensor | None,
    options: LossOptions,
) -> None:
    """Fill `losses` [rows] and, if given, `grad` with the gradient of `losses @ upstream`, or of their sum.

    `grad` may be `logits`.
    """
    rows, classes = logits.shape
    device = logits.device
    if grad is None:
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
    elif grad.shape != logits.shape or (classes > 1 and grad.stride(1) != 1):
        raise ValueError("cross_entropy_rows: grad needs the shape of logits, and contiguous rows")
    elif grad.stride() != logits.stride() or (grad.data_ptr() - logits.data_ptr()) % _VECTOR_BYTES:
        logits = grad.copy_(logits)  # the kernel cuts both into vectors at the same columns
    extension.launch(
        "cross_entropy",
        device,
        logits=pointer(logits, logits.dtype, device),
        grad=pointer(grad, logits.dtype, device),
        dtype=extension.DTYPE_CODES[logits.dtype],
        rows=rows,
        classes=classes,
        row_stride=logits.stride(0),
        target=pointer(target, torch.int64, device, rows),
        class_weight=pointer(class_weight, torch.float32, device, classes),
        upstream=pointer(upstream, torch.float32, device, rows),
        losses=pointer(losses, torch.float32, device, rows),
        ignore_index=options.ignore_index,
        smoothing=options.label_smoothing,
        logit_scale=options.logit_scale,
        softcap=options.softcap or 0.0,
        z_loss=options.z_loss,
        shared_memory=runtime.gpu_of(logits).shared_memory,
    )
