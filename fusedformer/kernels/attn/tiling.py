"""Which kernels a call takes, their tile sizes, and the candidates that `fusedformer tune` tries. Imports no Triton."""

import itertools
from typing import NamedTuple

from fusedformer.kernels.launching.runtime import Gpu, Tile, ceil_div
from fusedformer.kernels.launching.tiles import choose

# Routes

_LONGEST_FOR_HELPERS = 512  # beyond this the long kernels' larger tiles and deeper pipelines pay for their launches
_ROWS_PER_SM_FOR_TWO_TIERS = 512  # of one head. With less work, a second launch costs more than small tiles save.


class Route(NamedTuple):
    tiers: tuple[int, ...]  # tile sizes of the short kernels, a launch for each
    longer: str | None  # who does what exceeds them: "helpers", "long kernels", or nobody


def tiers_for(element_size: int, head_size: int) -> tuple[int, ...]:
    return (32, 64) if element_size == 2 and head_size <= 128 else (32,)


def packed_route(gpu: Gpu, tiers: tuple[int, ...], heads: int, batch_size: int, rows: int, longest: int) -> Route:
    if longest <= tiers[0]:
        return Route(tiers[:1], None)
    if rows * heads < _ROWS_PER_SM_FOR_TWO_TIERS * gpu.sm_count:
        tiers = tiers[-1:]
    if longest <= tiers[-1]:
        return Route(tiers, None)
    if rows > batch_size * tiers[-1]:  # mostly long
        return Route((), "long kernels")
    return Route(tiers, "helpers" if longest <= _LONGEST_FOR_HELPERS else "long kernels")


def helper_count(gpu: Gpu, heads: int, rows: int, tier: int) -> int:
    """Two for each SM, unless the batch is so small that its long sequences cannot have as many tiles."""
    return min(2 * gpu.sm_count, 2 * heads * ceil_div(rows, tier))


def padded_route(tiers: tuple[int, ...], length: int) -> Route:
    return next((Route((tier,), None) for tier in tiers if length <= tier), Route((), "long kernels"))


# Tiles: (queries, keys, warps, stages) for heads of up to 64, 128 and 256. A short kernel's rows are its tier, and
# its columns the step of its helpers' loops.

_TILES = {
    "attention_forward": (Tile(64, 64, 4, 3), Tile(128, 32, 8, 3), Tile(32, 32, 4, 2)),
    "attention_backward_queries": (Tile(64, 32, 4, 3), Tile(128, 32, 8, 3), Tile(32, 32, 8, 2)),
    "attention_backward_keys": (Tile(32, 128, 8, 2), Tile(16, 128, 8, 2), Tile(16, 32, 8, 2)),
    "attention_backward_bias": (Tile(64, 64, 4), Tile(64, 64, 8), Tile(32, 32, 8)),
    "attention_backward_per_head": (Tile(32, 32, 4), Tile(32, 32, 4), Tile(32, 32, 8)),
    "attention_short_forward_32": (Tile(32, 32, 1), Tile(32, 32, 2), Tile(32, 32, 8)),
    "attention_short_backward_32": (Tile(32, 32, 1), Tile(32, 32, 4), Tile(32, 32, 8)),
    "attention_short_forward_64": (Tile(64, 64, 4), Tile(64, 64, 4)),
    "attention_short_backward_64": (Tile(64, 64, 4), Tile(64, 64, 8)),
    # These caps make the helpers spill a little, so that the many short programs beside them still fill the SM.
    "attention_short_forward_helped": (Tile(64, 32, 4, registers=128), Tile(64, 32, 4, registers=168)),
    "attention_short_backward_helped": (Tile(64, 32, 4, registers=168), Tile(64, 32, 8)),
    "attention_decode": (Tile(16, 64, 4, 3), Tile(16, 64, 4, 2), Tile(16, 32, 4, 2)),
}
# With nothing to load or draw for each score there are registers for larger tiles, given the shared memory.
_LIGHT_FEATURES = {"left", "right", "key_mask", "sinks"}
_LARGE_TILES = _TILES | {
    "attention_forward": (Tile(128, 64, 4, 3), Tile(128, 64, 8, 3), Tile(128, 32, 8, 2)),
    "attention_backward_queries": (Tile(128, 64, 8, 3), Tile(128, 32, 8, 3), Tile(32, 32, 8, 2)),
}
# From sm_90 on, tensor cores read their operands from shared memory, which frees registers for dK and dV.
_LARGEST_TILES = _LARGE_TILES | {
    "attention_backward_keys": (Tile(64, 128, 8, 3), Tile(32, 128, 8, 3), Tile(32, 32, 8, 2))
}
# With GQA, dK and dV stay in registers while a group of heads passes, and one warp has too few.
_GROUPED_TILES = {"attention_short_backward_32": (Tile(32, 32, 4), Tile(32, 32, 4), Tile(32, 32, 8))}
_FP32_TILES = (Tile(32, 32, 4), Tile(16, 32, 8), Tile(16, 32, 8))
_FP32_SHORT_TILES = (Tile(32, 32, 4), Tile(32, 32, 8), Tile(32, 32, 8))


def tile_for(
    kernel: str, gpu: Gpu, element_size: int, head_size: int, features: set[str] | None = None, group: int = 1
) -> Tile:
    head_class = (head_size > 64) + (head_size > 128)
    is_light = features is not None and features <= _LIGHT_FEATURES
    is_grouped = group > 1 and kernel in _GROUPED_TILES
    by_head: tuple[Tile, ...]
    if element_size == 4:
        by_head = _FP32_SHORT_TILES if "short" in kernel else _FP32_TILES
    elif is_grouped:
        by_head = _GROUPED_TILES[kernel]
    elif is_light and gpu.shared_memory > 128 * 1024:
        by_head = (_LARGE_TILES if gpu.arch == "sm_80" else _LARGEST_TILES)[kernel]
    else:
        by_head = _TILES[kernel]
    shape_class = f"{8 * element_size}-bit, head {64 << head_class}" + ", plain" * is_light + ", GQA" * is_grouped
    return choose(kernel, gpu, shape_class, by_head[head_class])


def candidates(kernel: str, current: Tile) -> list[Tile]:
    if kernel.endswith("helped"):
        choices = itertools.product((32, 64), (1, 2), (128, 168, None))
        return [current._replace(cols=step, stages=stages, registers=cap) for step, stages, cap in choices]
    if "short" in kernel or kernel == "attention_backward_per_head":
        return [Tile(current.rows, current.cols, warps) for warps in (1, 2, 4, 8)]
    if kernel == "attention_decode":
        return [Tile(16, *rest) for rest in itertools.product((32, 64, 128), (2, 4), (2, 3))]
    shapes = (64, 32, 4), (64, 64, 4), (64, 128, 4), (128, 32, 4), (128, 64, 4), (128, 64, 8), (128, 128, 8)
    tiles = [Tile(*shape, stages) for shape in shapes for stages in (2, 3)]
    if kernel == "attention_backward_keys":  # it holds keys and steps through queries
        return [tile._replace(rows=tile.cols, cols=tile.rows) for tile in tiles]
    return tiles
