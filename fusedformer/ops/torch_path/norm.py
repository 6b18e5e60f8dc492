"""The torch path of the norms."""

import torch
from torch import Tensor

from fusedformer.kernels.calls import Norm, NormOptions
from fusedformer.ops.dropout import torch_dropout
from fusedformer.ops.support.precision import at_least_fp32, cast


def torch_add_norm(
    x: Tensor, residual: Tensor | None, norm: Norm, options: NormOptions
) -> Tensor | tuple[Tensor, Tensor]:
    summed = torch_dropout(x, options.dropout_p, residual)
    # In 16 bits, torch's CPU kernels also sum the parameters' gradients in 16 bits.
    dtype = at_least_fp32(summed.dtype)
    rows = cast(summed, dtype)
    weight = cast(norm.weight, dtype)
    bias = cast(norm.bias, dtype)
    if norm.weight_offset and weight is not None:
        weight = weight + norm.weight_offset
    if norm.rms:
        normed = torch.rms_norm(rows, x.shape[-1:], weight, norm.eps)
        normed = normed if bias is None else normed + bias
    else:
        normed = torch.layer_norm(rows, x.shape[-1:], weight, bias, norm.eps)
    normed = cast(normed, options.out_dtype or x.dtype)
    if not options.keep_sum:
        return normed
    return normed, x.clone() if summed is x else summed
