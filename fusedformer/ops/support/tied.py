"""One gradient buffer for a weight that the embeddings and the loss share.

`embed(..., return_weight=True)` hands the weight on, so its backward receives what the later uses sent back, and only
has to add its own rows. But autograd may have given that same tensor to others. So it is written in place only if
one of our own backward passes made it and sent it straight there.
"""

from typing import Any

import torch
from torch import Tensor

from fusedformer import _torch_compat


def offer(ctx: Any, grad_weight: Tensor | None) -> Tensor | None:
    """In the backward of a Function whose first input is the weight: we made this gradient, and will not keep it."""
    if grad_weight is not None and not torch.compiler.is_compiling():
        receiver, _ = ctx.next_functions[0]
        if getattr(receiver, "hands_weight_on", False):
            grad_weight.is_offered = True  # type: ignore[attr-defined]
    return grad_weight


def take(grad_weight: Tensor) -> Tensor:
    """An incoming gradient as a buffer that may be written: itself if it was offered, else a copy."""
    if vars(grad_weight).pop("is_offered", False) and not _torch_compat.autograd_keeps(grad_weight):
        return grad_weight
    return grad_weight.clone(memory_format=torch.contiguous_format)
