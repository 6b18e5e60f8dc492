"""All that a CUDA graph of some modules has built in. When any of it changes, the graph is stale."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fusedformer import _torch_compat
from fusedformer.ops.support.backends import forced_backend
from fusedformer.transformer.config import TransformerConfig

_SETTINGS = bool, int, float, str, TransformerConfig


def fingerprint(modules: Iterable[nn.Module], device: torch.device, modes: bool = True) -> list[object]:
    """Compare two with `==`. Weights count by their place in memory, since a graph reads their values anew.

    Without `modes`, training mode is left out.
    """
    matmul = torch.backends.cuda.matmul
    parts: list[object] = [
        torch.cuda.current_stream(device),
        forced_backend(),
        torch.are_deterministic_algorithms_enabled(),
        matmul.fp32_precision,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
    ]
    for module in modules:
        attributes = vars(module)
        parts.append(type(module))
        parts += [
            item for item in attributes.items() if type(item[1]) in _SETTINGS and (modes or item[0] != "training")
        ]
        parts += map(_place_of, _torch_compat.own_tensors(module))
    return parts


def _place_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad
