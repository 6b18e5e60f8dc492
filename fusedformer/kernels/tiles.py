"""Tile sizes, by architecture, dtype and shape class. What `fusedformer tune` stored replaces the tables.

Lengths and row counts select at most a coarse class, so they cause a bounded number of compilations.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator

from fusedformer.kernels import runtime, tuned
from fusedformer.kernels.runtime import Gpu, Tile, next_power_of_2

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
    """The tile in force for a kernel and shape class: an override, else the tuned one, else `shipped`."""
    slot = f"{kernel}, {shape_class}"
    tile = _overrides.get(kernel) or tuned.load(gpu).get(slot, shipped)
    if _recorded is not None:
        _recorded[kernel, slot] = tile
    return tile


def _has_large_tiles(gpu: Gpu) -> bool:
    return gpu.arch in ("sm_90", "sm_100")


# Norms

_WIDEST_RESIDENT_ROW = 8192


def for_norm(kernel: str, gpu: Gpu, element_size: int, width: int) -> Tile:
    return choose(kernel, gpu, *_norm_class(kernel, element_size, next_power_of_2(width)))


@functools.cache
def _norm_class(kernel: str, element_size: int, width: int) -> tuple[str, Tile]:
    """Several narrow rows per program; a row too wide for the registers is looped over."""
    cols = max(width, 32) if width <= _WIDEST_RESIDENT_ROW else 4096
    elements = max(cols, 4096 if kernel == "norm_forward" else 2048)
    return f"{8 * element_size}-bit, width {width}", Tile(elements // cols, cols, warps=elements // 512)


PARTIAL_SUMS = Tile(64, 32, warps=4)


# RoPE and the embedding


def for_rope(kernel: str, gpu: Gpu, element_size: int, head_size: int, is_normed: bool) -> Tile:
    """Rows are heads, and columns are pairs of features."""
    pairs = next_power_of_2(head_size // 2)
    shape_class = f"{8 * element_size}-bit, head {2 * pairs}" + ", normed" * is_normed
    return choose(kernel, gpu, shape_class, Tile(max(1024 // pairs, 1), pairs, warps=4))


_EMBEDDING = {
    "embed_forward": Tile(8, 256, warps=4),
    "embed_sort": Tile(16, 256, warps=4),
    "embed_backward": Tile(32, 128, warps=4),
}


def for_embedding(kernel: str, gpu: Gpu) -> Tile:
    return choose(kernel, gpu, "any width", _EMBEDDING[kernel])


# Feed-forward

ELEMENTWISE = Tile(32, 128, warps=8)
_DEEPEST_FUSED_PRODUCT = 2048


def for_ffn(kernel: str, gpu: Gpu, element_size: int, rows: int, depth: int, gated: bool) -> Tile:
    return choose(kernel, gpu, *_ffn_class(kernel, gpu, element_size, rows <= 512, next_power_of_2(depth), gated))


@functools.cache
def _ffn_class(kernel: str, gpu: Gpu, element_size: int, few_rows: bool, depth: int, gated: bool) -> tuple[str, Tile]:
    shape_class = f"{8 * element_size}-bit, width {depth}" + ", gated" * gated + ", few rows" * few_rows
    return shape_class, _shipped_ffn(kernel, gpu, element_size, few_rows, depth, gated)


def _shipped_ffn(kernel: str, gpu: Gpu, element_size: int, few_rows: bool, depth: int, gated: bool) -> Tile:
    """Our product with its epilogue, or cuBLAS and then an elementwise kernel.

    Fusing saves one round trip of the hidden tensor whatever the depth, while a product's cost grows with
    it; and without tensor cores Triton's fp32 product is far behind cuBLAS.
    """
    if element_size == 4 or depth > _DEEPEST_FUSED_PRODUCT:
        return ELEMENTWISE
    if few_rows:
        return Tile(64, 64, warps=4, stages=3, depth=64)
    # Each of these lets two programs share a processor, so that one's epilogue overlaps the other's product.
    step = 64 if _has_large_tiles(gpu) else 32
    if kernel == "ffn_forward":
        return Tile(128, 64 if gated else 128, warps=8, stages=3, depth=step)
    if gated:
        return Tile(64, 64, warps=4, stages=4, depth=step)
    return Tile(64, 128, warps=8, stages=4, depth=step, registers=128)


# What `fusedformer tune` tries.


def candidates(kernel: str, current: Tile) -> list[Tile]:
    if kernel.startswith("norm"):
        sizes = itertools.product((2048, 4096, 8192), (8, 16, 32))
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
        return [ELEMENTWISE, *(Tile(*shape, stages, depth) for shape in shapes for stages, depth in ((3, 64), (4, 32)))]
    return []
