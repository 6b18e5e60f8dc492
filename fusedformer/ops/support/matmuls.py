"""What a hand-written backward needs of linear layers: grouped casts, and gradients in the parameters' own dtype."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.launching import runtime
from fusedformer.ops.support.library import kernel_op


def as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])


def in_shape_of(tensor: Tensor, rows: Tensor) -> Tensor:
    """Return `rows` with the leading axes of `tensor`."""
    return rows if len(tensor.shape) == 2 else rows.view(*tensor.shape[:-1], rows.shape[1])


def _is_transposed(matrix: Tensor) -> bool:
    """Whether this is the transpose of a contiguous matrix, as GPT-2's weights are."""
    return matrix.dim() == 2 and matrix.stride() == (1, matrix.shape[0])


@kernel_op("cast_and_stack", launcher="casts:cast_and_stack")
def cast_and_stack(tensors: list[Tensor], counts: list[int], dtype: torch.dtype) -> list[Tensor]:
    """Return `torch.cat(group).to(dtype)` for each group of `counts[i]` tensors, in one launch."""
    stacks = []
    start = 0
    for count in counts:
        first, *_ = group = tensors[start : start + count]
        start += count
        if count == 1 and _is_transposed(first):
            stacks.append(runtime.fresh(torch.empty_like(first, dtype=dtype)))
        else:
            stacks.append(runtime.empty((sum(tensor.shape[0] for tensor in group), *first.shape[1:]), first, dtype))
    return stacks


@kernel_op("column_sums", launcher="column_sums:sum_columns")
def column_sums(matrices: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Return `matrix.sum(0)` for each, in one launch."""
    return [runtime.empty(matrix.shape[1:], matrix, dtype) for matrix in matrices]


def common_dtype(dtypes: Iterable[torch.dtype | None]) -> torch.dtype:
    """Return the dtype for several parameters' gradients: theirs if they agree, or fp32, which autograd narrows."""
    distinct = {dtype for dtype in dtypes if dtype is not None}
    return distinct.pop() if len(distinct) == 1 else torch.float32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return runtime.call(F.linear, x, weight, bias)


def linear_into(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """`out` may be some of the columns of a wider matrix."""
    runtime.call(_linear_into, out, x, weight.T, bias)


def _linear_into(out: Tensor, x: Tensor, transposed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(x, transposed, out=out) if bias is None else torch.addmm(bias, x, transposed, out=out)


def scaled_matmul(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """Return `scale * left @ right`, from one launch."""
    return runtime.call(_scaled_matmul_into, runtime.empty((left.shape[0], right.shape[1]), left), left, right, scale)


def _scaled_matmul_into(out: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    return out.addmm_(left, right, beta=0, alpha=scale)


def matmul(
    left: Tensor, right: Tensor, dtype: torch.dtype, add: Tensor | None = None, in_place: bool = False
) -> Tensor:
    """Return `left @ right + add` in `dtype`, which may be fp32 for 16-bit factors. `in_place` overwrites `add`."""
    if dtype == left.dtype:
        if add is None:
            return runtime.call(torch.mm, left, right)
        return runtime.call(_addmm_in_place if in_place else torch.addmm, add, left, right)
    if dtype == torch.float32 and can_write_fp32(left):
        if add is None:
            return runtime.call(torch.mm, left, right, dtype)
        if in_place:
            return runtime.call(_wide_addmm_in_place, add, left, right)
        return runtime.call(torch.addmm, add, left, right, dtype)
    wide = runtime.call(Tensor.to, runtime.call(torch.mm, left, right), dtype)
    return wide if add is None else runtime.call(Tensor.add_, wide, add)


def can_write_fp32(factor: Tensor) -> bool:
    """Whether cuBLAS can write its accumulator as it is. With `allow_fp16_accumulation` there is no fp32 one."""
    if not factor.is_cuda or torch.version.hip:
        return False
    return factor.dtype != torch.float16 or not torch.backends.cuda.matmul.allow_fp16_accumulation


def _addmm_in_place(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return total.addmm_(left, right)


def _wide_addmm_in_place(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
