"""When the host may look at a tensor's values."""

import torch
from torch import Tensor


def can_read_values(tensor: Tensor) -> bool:
    """False while `torch.compile` or a CUDA graph records: shapes and branches cannot depend on the data then."""
    return not (torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))
