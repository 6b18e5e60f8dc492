"""How a kernel finds a tensor's elements: any strides, 64-bit offsets, and 128-bit accesses where possible."""

import functools
import math
from typing import NamedTuple, overload

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.launching.runtime import next_power_of_2

# Triton compares constants at each launch, in Python unless they are the same object.
constant = functools.lru_cache(maxsize=None, typed=True)(tl.constexpr)

_Layout = tuple[tuple[int, ...], int, tl.constexpr, tl.constexpr, tl.constexpr]


class Strided(NamedTuple):
    """A tensor with its strides, as a kernel argument.

    Triton compiles anew for each pattern of arguments that 16 divides, and vectorises only on those. So an
    outer stride travels as `stride / unit * 16`: 16 always divides that, and multiplying by the constant
    `unit` in the kernel proves the alignment of a width such as 1000.
    """

    pointer: tl.tensor
    outer_strides: tuple[tl.tensor, ...]
    col_stride: tl.tensor
    unit: tl.constexpr
    width: tl.constexpr  # of the last axis
    block: tl.constexpr  # the tile width that covers it


@overload
def strided(tensor: Tensor, *, fixed_width: bool = True, vectorise: bool = True) -> Strided: ...
@overload
def strided(tensor: Tensor | None, *, fixed_width: bool = True, vectorise: bool = True) -> Strided | None: ...
def strided(tensor: Tensor | None, *, fixed_width: bool = True, vectorise: bool = True) -> Strided | None:
    """Describe `tensor` to a kernel. Where its last axis is a length, `fixed_width` must be False."""
    if tensor is None:
        return None
    return Strided(tensor, *_layout(tensor.stride(), tensor.shape[-1] if fixed_width else 0, vectorise))


@functools.lru_cache(maxsize=4096)
def _layout(strides: tuple[int, ...], width: int, vectorise: bool) -> _Layout:
    """Returns the fields of `Strided` that follow its pointer."""
    *outer, col_stride = strides
    unit = 8 if vectorise and math.gcd(*outer) % 8 == 0 else 1
    outer_strides = tuple(stride // unit * 16 for stride in outer)
    return outer_strides, col_stride, constant(unit), constant(width), constant(max(next_power_of_2(width), 16))


@triton.jit
def offset(tensor: Strided, AXIS: tl.constexpr, index: tl.tensor) -> tl.tensor:
    """Returns how many elements lie before `index` along an outer axis."""
    return tl.cast(index, tl.int64) * (tensor.outer_strides[AXIS] // 16) * tensor.unit


@triton.jit
def col_offset(tensor: Strided, cols: tl.tensor) -> tl.tensor:
    return tl.cast(cols, tl.int64) * tensor.col_stride


@triton.jit
def load_tile(matrix: Strided, rows: tl.tensor, cols: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Returns `matrix[rows, cols]` for indices that broadcast to a tile; zeros where `inside` is False."""
    return tl.load(matrix.pointer + offset(matrix, 0, rows) + col_offset(matrix, cols), inside, other=0.0)


@triton.jit
def store_tile(matrix: Strided, rows: tl.tensor, cols: tl.tensor, inside: tl.tensor, tile: tl.tensor) -> None:
    """Write a tile in the matrix's dtype, unless the matrix is None."""
    if matrix is not None:
        tl.store(matrix.pointer + offset(matrix, 0, rows) + col_offset(matrix, cols), tile, inside)


@triton.jit
def rounded_to(matrix: Strided, tile: tl.tensor) -> tl.tensor:
    """Returns an fp32 tile as it would read back from `matrix`."""
    return tile.to(matrix.pointer.dtype.element_ty).to(tl.float32)
