"""Casting and stacking a block's weights in one launch."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.launching import runtime, tiles
from fusedformer.kernels.launching.launch import launch


@triton.jit
def cast_together(sources: tl.tuple, targets: tl.tuple, sizes: tl.tuple, BLOCK: tl.constexpr) -> None:
    """One program copies BLOCK elements of one source to its target, in the target's dtype."""
    block = tl.program_id(0).to(tl.int64)
    for index in tl.static_range(len(sources)):
        block_count = (sizes[index] + BLOCK - 1) // BLOCK
        if (block >= 0) & (block < block_count):
            elements = block * BLOCK + tl.arange(0, BLOCK)
            inside = elements < sizes[index]
            tl.store(targets[index] + elements, tl.load(sources[index] + elements, inside), inside)
        block -= block_count


def cast_and_stack(stacks: Sequence[Tensor], tensors: Sequence[Tensor], counts: Sequence[int], _dtype: object) -> None:
    """Fill each of `stacks` with the next `counts[i]` of `tensors`, one below the other."""
    sources = []
    targets = []
    remaining = iter(tensors)
    for stack, count in zip(stacks, counts, strict=True):
        start = 0
        for _ in range(count):
            source = next(remaining)
            sources.append(source.contiguous() if stack.is_contiguous() else source)
            targets.append(stack[start : start + len(source)])
            start += len(source)
    sizes = tuple(source.numel() for source in sources)
    programs = sum(runtime.ceil_div(size, tiles.CAST.cols) for size in sizes)
    launch(cast_together, programs, tiles.CAST, stacks[0], tuple(sources), tuple(targets), sizes, tiles.CAST.cols)
