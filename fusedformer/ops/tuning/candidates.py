"""The tiles that are tried in place of a kernel's current one."""

import itertools

from fusedformer.kernels.attn import tiling
from fusedformer.kernels.launching.runtime import Tile
from fusedformer.kernels.launching.tiles import ELEMENTWISE


def candidates(kernel: str, current: Tile) -> list[Tile]:
    family = kernel.partition("_")[0]
    if family == "attention":
        return tiling.candidates(kernel, current)
    return {"norm": _for_norm, "rope": _for_rope, "embed": _for_embedding, "ffn": _for_ffn}[family](current)


def _for_norm(current: Tile) -> list[Tile]:
    return [
        Tile(elements // current.cols, current.cols, warps=elements // (32 * per_thread))
        for elements, per_thread in itertools.product((1024, 2048, 4096, 8192), (8, 16, 32))
        if current.cols <= elements <= 512 * per_thread
    ]


def _for_rope(current: Tile) -> list[Tile]:
    shapes = (512, 2), (1024, 2), (1024, 4), (2048, 4), (2048, 8), (4096, 8)
    return [Tile(max(pairs // current.cols, 1), current.cols, warps) for pairs, warps in shapes]


def _for_embedding(current: Tile) -> list[Tile]:
    sizes = itertools.product((current.rows, 2 * current.rows), (current.cols // 2, current.cols), (2, 4))
    return [Tile(*size) for size in sizes]


def _for_ffn(_current: Tile) -> list[Tile]:
    shapes = (64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 64, 8), (128, 128, 4), (128, 128, 8), (128, 256, 8)
    fused = [Tile(*shape, stages, block_k) for shape in shapes for stages, block_k in ((3, 64), (4, 32))]
    return [ELEMENTWISE, *fused, Tile(128, 128, 8, 3, 64, registers=128)]
