"""The tiles that are tried in place of a kernel's current one."""

import itertools

from fusedformer.kernels.attn import tiling
from fusedformer.kernels.runtime import Tile
from fusedformer.kernels.tiles import ELEMENTWISE


def candidates(kernel: str, current: Tile) -> list[Tile]:
    if kernel.startswith("attention"):
        return tiling.candidates(kernel, current)
    if kernel.startswith("norm"):
        sizes = itertools.product((1024, 2048, 4096, 8192), (8, 16, 32))
        return [
            Tile(elements // current.cols, current.cols, warps=elements // (32 * per_thread))
            for elements, per_thread in sizes
            if current.cols <= elements <= 512 * per_thread
        ]
    if kernel.startswith("rope"):
        shapes = (512, 2), (1024, 2), (1024, 4), (2048, 4), (2048, 8), (4096, 8)
        return [Tile(max(pairs // current.cols, 1), current.cols, warps) for pairs, warps in shapes]
    if kernel.startswith("embed"):
        sizes = itertools.product((current.rows, 2 * current.rows), (current.cols // 2, current.cols), (2, 4))
        return [Tile(*size) for size in sizes]
    if kernel.startswith("ffn"):
        shapes = (64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 64, 8), (128, 128, 4), (128, 128, 8), (128, 256, 8)
        fused = [Tile(*shape, stages, depth) for shape in shapes for stages, depth in ((3, 64), (4, 32))]
        return [ELEMENTWISE, *fused, Tile(128, 128, 8, 3, 64, registers=128)]
    return []
