"""Which kernels a call takes, their tile sizes, and the candidates that `fusedformer tune` tries. Imports no Triton."""

import bisect
import itertools
from typing import Literal, NamedTuple

from fusedformer.kernels.launching.runtime import Gpu, Tile, ceil_div
from fusedformer.kernels.launching.tiles import choose

# Routes

_LONGEST_FOR_LONG_PROGRAMS = 512  # beyond this the long kernels' larger tiles and deeper pipelines repay a launch
_ROWS_PER_SM_FOR_TWO_BUCKETS = 512  # of one head. With less work, a second launch costs more than small tiles save.


class Route(NamedTuple):
    """The launches of one call.

    The short kernels take a launch for each length bucket, whose tile holds a whole sequence. Longer sequences go to
    extra programs in the last of those launches, or to the long kernels.
    """

    buckets: tuple[int, ...]  # the greatest length in each
    longer: Literal["long programs", "long kernels"] | None  # None if no sequence is longer


_ONLY_LONG_KERNELS = Route((), "long kernels")


def is_short_of_shared_memory(gpu: Gpu, element_size: int, head_size: int) -> bool:
    """Whether only the long kernels fit, and only without TF32: with fp32 heads above 128, on a consumer card."""
    return element_size == 4 and head_size > 128 and gpu.arch.startswith("sm_") and gpu.shared_memory < 128 * 1024


def length_buckets(gpu: Gpu, element_size: int, head_size: int) -> tuple[int, ...]:
    """Returns the tile sizes that the short kernels have for this call."""
    if is_short_of_shared_memory(gpu, element_size, head_size):
        return ()
    return (32, 64) if element_size == 2 and head_size <= 128 else (32,)


def packed_route(gpu: Gpu, buckets: tuple[int, ...], heads: int, batch_size: int, rows: int, longest: int) -> Route:
    if not buckets:
        return _ONLY_LONG_KERNELS
    if longest <= buckets[0]:
        return Route(buckets[:1], None)
    if rows * heads < _ROWS_PER_SM_FOR_TWO_BUCKETS * gpu.sm_count:
        buckets = buckets[-1:]
    if longest <= buckets[-1]:
        return Route(buckets, None)
    if rows > batch_size * buckets[-1]:  # mostly long
        return _ONLY_LONG_KERNELS
    return Route(buckets, "long programs" if longest <= _LONGEST_FOR_LONG_PROGRAMS else "long kernels")


def long_program_count(gpu: Gpu, heads: int, rows: int, bucket: int) -> int:
    """Returns two for each SM, unless the batch is so small that its long sequences cannot have as many tiles."""
    return min(2 * gpu.sm_count, 2 * heads * ceil_div(rows, bucket))


def padded_route(buckets: tuple[int, ...], length: int) -> Route:
    for bucket in buckets:
        if length <= bucket:
            return Route((bucket,), None)
    return _ONLY_LONG_KERNELS


# Tiles: (queries, keys, warps, stages) for heads of up to 64, 128 and 256. A short kernel's rows are its length
# bucket, and its columns the step of its long programs' loops.

_HEAD_SIZES = 64, 128, 256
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
    # These caps make the long programs spill a little, so that the many short ones beside them still fill the SM.
    "attention_short_forward_with_long": (Tile(64, 32, 4, registers=128), Tile(64, 32, 4, registers=168)),
    "attention_short_backward_with_long": (Tile(64, 32, 4, registers=168), Tile(64, 32, 8)),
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
    head_class = bisect.bisect_left(_HEAD_SIZES, head_size)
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
    shape_class = f"{8 * element_size}-bit, head {_HEAD_SIZES[head_class]}"
    if is_light:
        shape_class += ", plain"
    if is_grouped:
        shape_class += ", GQA"
    return choose(kernel, gpu, shape_class, by_head[head_class])


def candidates(kernel: str, current: Tile) -> list[Tile]:
    """Returns the tiles that `fusedformer tune` tries in the place of `current`."""
    if kernel.endswith("with_long"):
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
