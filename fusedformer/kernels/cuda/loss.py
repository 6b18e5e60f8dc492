"""The launcher of csrc/cross_entropy.cu."""

import torch
from torch import Tensor

from fusedformer.kernels import runtime
from fusedformer.kernels.cuda import extension
from fusedformer.kernels.cuda.extension import pointer

_VECTOR_BYTES = 16


def cross_entropy_rows(
    losses: Tensor,
    grad: Tensor | None,
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    upstream: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
) -> None:
    """Fill `losses` [rows] and, if given, `grad` with the gradient of `losses @ upstream`. `grad` may be `logits`."""
    rows, classes = logits.shape
    device = logits.device
    if grad is None:
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
    elif grad.shape != logits.shape or (classes > 1 and grad.stride(1) != 1) or upstream is None:
        raise ValueError("cross_entropy_rows: grad needs the shape of logits, contiguous rows and an upstream gradient")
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
        ignore_index=ignore_index,
        smoothing=label_smoothing,
        shared_memory=runtime.gpu_of(logits).shared_memory,
    )
