"""Attention's tile sizes, and the candidates that `fusedformer tune` tries. Imports no Triton."""

import functools
import itertools

from fusedformer.kernels.runtime import Gpu, Tile
from fusedformer.kernels.tiles import choose

# Attention: (queries, keys, warps, stages) for heads of up to 64, 128 and 256.

_ATTENTION = {
    "attention_forward": (Tile(64, 64, 4, 3), Tile(64, 32, 4, 3), Tile(32, 32, 4, 2)),
    "attention_backward_queries": (Tile(64, 32, 4, 3), Tile(128, 32, 8, 3), Tile(32, 32, 8, 2)),
    "attention_backward_keys": (Tile(32, 64, 4, 2), Tile(16, 128, 8, 2), Tile(16, 32, 8, 2)),
    "attention_backward_bias": (Tile(64, 64, 4), Tile(64, 64, 8), Tile(32, 32, 8)),
    "attention_short_forward": (Tile(32, 32, 4, registers=128), Tile(32, 32, 4), Tile(16, 32, 8)),
    "attention_short_backward": (Tile(32, 32, 4, registers=168), Tile(32, 32, 8), Tile(16, 32, 8)),
    "attention_decode": (Tile(16, 64, 4, 3), Tile(16, 64, 4, 2), Tile(16, 32, 4, 2)),
}
# With no dropout, masks, bias or soft cap there are registers for larger tiles, given the shared memory.
_PLAIN_ATTENTION = _ATTENTION | {
    "attention_forward": (Tile(128, 64, 4, 3), Tile(128, 64, 8, 3), Tile(128, 32, 8, 2)),
    "attention_backward_queries": (Tile(128, 64, 8, 3), Tile(128, 32, 8, 3), Tile(32, 32, 8, 2)),
    "attention_backward_keys": (Tile(64, 128, 8, 3), Tile(32, 128, 8, 3), Tile(32, 32, 8, 2)),
    "attention_short_backward": (Tile(32, 32, 2), Tile(32, 32, 8), Tile(16, 16, 4)),
}
_FP32_ATTENTION = (Tile(32, 32, 4), Tile(16, 32, 8), Tile(16, 32, 8))


def tile_for(kernel: str, gpu: Gpu, element_size: int, head_size: int, plain: bool) -> Tile:
    return choose(kernel, gpu, *_attention_class(kernel, gpu, element_size, head_size, plain))


@functools.cache
def _attention_class(kernel: str, gpu: Gpu, element_size: int, head_size: int, plain: bool) -> tuple[str, Tile]:
    head_class = (head_size > 64) + (head_size > 128)
    if element_size == 4:
        shipped = _FP32_ATTENTION[head_class]
    else:
        shipped = (_PLAIN_ATTENTION if plain and gpu.shared_memory > 128 * 1024 else _ATTENTION)[kernel][head_class]
    return f"{8 * element_size}-bit, head {64 << head_class}" + ", plain" * plain, shipped


def candidates(kernel: str) -> list[Tile]:
    if kernel.startswith("attention_short"):
        return [Tile(rows, 32, warps) for rows, warps in itertools.product((16, 32), (1, 2, 4, 8))]
    if kernel == "attention_decode":
        return [Tile(16, *rest) for rest in itertools.product((32, 64, 128), (2, 4), (2, 3))]
    shapes = (64, 32, 4), (64, 64, 4), (64, 128, 4), (128, 32, 4), (128, 64, 4), (128, 64, 8), (128, 128, 8)
    tiles = [Tile(*shape, stages) for shape in shapes for stages in (2, 3)]
    if kernel == "attention_backward_keys":  # it holds keys and steps through queries
        return [tile._replace(rows=tile.cols, cols=tile.rows) for tile in tiles]
    return tiles
