"""Tile sizes, by architecture, dtype and shape class. What `fusedformer tune` stored replaces the tables.

Lengths and row counts select at most a coarse class, so they cause a bounded number of compilations.
"""

import contextlib
import functools
from collections.abc import Iterator

from fusedformer.kernels.launching import runtime, tuned
from fusedformer.kernels.launching.runtime import Gpu, Tile, ceil_div, next_power_of_2

_overrides: dict[str, Tile] = {}
_recorded: dict[tuple[str, str], Tile] | None = None


@contextlib.contextmanager
def override(**tiles: Tile) -> Iterator[None]:
    """Force tiles by kernel name, as in `override(ffn_forward=Tile(64, 64, 4, 2, 32))`."""
    previous = dict(_overrides)
    _overrides.update(tiles)
    runtime.tile_generation += 1
    try:
        yield
    finally:
        _overrides.clear()
        _overrides.update(previous)
        runtime.tile_generation += 1


@contextlib.contextmanager
def recording() -> Iterator[dict[tuple[str, str], Tile]]:
    """Yields the tiles that launches choose, by (kernel, slot)."""
    global _recorded
    _recorded = {}
    runtime.tile_generation += 1  # a replayed launch chooses nothing
    try:
        yield _recorded
    finally:
        _recorded = None


def choose(kernel: str, gpu: Gpu, shape_class: str, shipped: Tile) -> Tile:
    """Returns the tile in force for a kernel and shape class: an override, else the tuned one, else `shipped`."""
    slot = f"{kernel}, {shape_class}"
    tile = _overrides.get(kernel) or tuned.load(gpu).get(slot, shipped)
    if _recorded is not None:
        _recorded[kernel, slot] = tile
    return tile


# Norms

_WIDEST_RESIDENT_ROW = 8192


def for_norm(kernel: str, gpu: Gpu, element_size: int, width: int) -> Tile:
    return choose(kernel, gpu, *_norm_class(kernel, element_size, next_power_of_2(width)))


@functools.cache
def _norm_class(kernel: str, element_size: int, width: int) -> tuple[str, Tile]:
    """Returns the shape class and its tile. A program takes several narrow rows, and loops over a very wide one."""
    cols = max(width, 32) if width <= _WIDEST_RESIDENT_ROW else 4096
    shape_class = f"{8 * element_size}-bit, width {width}"
    if kernel == "norm_forward" and cols <= 1024:
        return shape_class, Tile(1024 // cols, cols, warps=1)  # one warp sums a row with no barrier
    elements = max(cols, 2048)
    return shape_class, Tile(elements // cols, cols, warps=elements // 512)


def norm_backward_programs(rows: int, width: int) -> int:
    """Returns about four for each SM of a large card, whatever the card in use: it sets the order of the sums."""
    return min(ceil_div(rows, 4), ceil_div(rows * width, 2048), 512)


# Casts and column sums

CAST = Tile(1, 4096, warps=8)


def for_column_sums(rows: int) -> Tile:
    """A tall matrix gets few programs, so each keeps many loads in flight."""
    return Tile(16, 256, warps=4) if rows <= 32 else Tile(512, 32, warps=16)


# RoPE and the embedding


def for_rope(kernel: str, gpu: Gpu, element_size: int, head_size: int, is_normed: bool) -> Tile:
    """Rows are heads, and columns are pairs of features."""
    pairs = next_power_of_2(head_size // 2)
    shape_class = f"{8 * element_size}-bit, head {2 * pairs}"
    if is_normed:
        shape_class += ", normed"
    return choose(kernel, gpu, shape_class, Tile(max(1024 // pairs, 1), pairs, warps=4))


_EMBEDDING = {
    "embed_forward": Tile(8, 256, warps=4),
    "embed_sort": Tile(8, 512, warps=4, registers=128),
    "embed_backward": Tile(32, 128, warps=4),
}


def for_embedding(kernel: str, gpu: Gpu) -> Tile:
    return choose(kernel, gpu, "any width", _EMBEDDING[kernel])


# Feed-forward

FEW_ROWS = 512
FFN_WITH_FEW_ROWS = Tile(64, 64, warps=4, stages=3, block_k=64)
FFN_ROWS_PER_PARTIAL = 64  # divides the rows of every tile
ELEMENTWISE = Tile(64, 64, warps=8)


def for_ffn(kernel: str, gpu: Gpu, element_size: int, in_features: int, gated: bool) -> Tile:
    """Returns the tile of our matmul and its epilogue. A `block_k` of 0 means cuBLAS, then an elementwise kernel."""
    return choose(kernel, gpu, *_ffn_class(gpu, element_size, next_power_of_2(in_features), gated))


@functools.cache
def _ffn_class(gpu: Gpu, element_size: int, in_features: int, gated: bool) -> tuple[str, Tile]:
    shape_class = f"{8 * element_size}-bit, width {in_features}"
    if gated:
        shape_class += ", gated"
    # Without tensor cores, Triton's fp32 matmul is far behind cuBLAS.
    if element_size == 4 or in_features > _most_fused_in_features(gpu, gated):
        return shape_class, ELEMENTWISE
    # Each of these lets two programs share an SM, so that one's epilogue overlaps the other's matmul.
    block_k = 64 if gpu.arch in ("sm_90", "sm_100") else 32
    return shape_class, Tile(128, 64 if gated else 128, warps=8, stages=3, block_k=block_k, registers=128)


def _most_fused_in_features(gpu: Gpu, gated: bool) -> int:
    """Fusing saves one round trip of the hidden layer whatever the inner size, while cuBLAS's lead grows with it."""
    if gpu.arch in ("sm_80", "sm_90", "sm_100"):
        return 512 if gated else 1024
    return 2048  # a consumer card's memory is slow beside its tensor cores
