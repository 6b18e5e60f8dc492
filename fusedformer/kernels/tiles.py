"""Tile sizes, by architecture, dtype and shape class. What `fusedformer tune` stored replaces the tables.

Lengths and row counts select at most a coarse class, so they cause a bounded number of compilations.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator

from fusedformer.kernels import tuned
from fusedformer.kernels.runtime import Gpu, Tile, next_power_of_2

_overrides: dict[str, Tile] = {}
_recorded: dict[tuple[str, str], Tile] | None = None


@contextlib.contextmanager
def override(**tiles: Tile) -> Iterator[None]:
    """Force tiles by kernel name, as in `override(ffn_forward=Tile(64, 64, 4, 2, 32))`."""
    previous = dict(_overrides)
    _overrides.update(tiles)
    try:
        yield
    finally:
        _overrides.clear()
        _overrides.update(previous)


@contextlib.contextmanager
def recording() -> Iterator[dict[tuple[str, str], Tile]]:
    """Yields the tiles that launches choose, by (kernel, slot)."""
    global _recorded
    _recorded = {}
    try:
        yield _recorded
    finally:
        _recorded = None


def _choose(kernel: str, gpu: Gpu, shape_class: str, shipped: Tile) -> Tile:
    slot = f"{kernel}, {shape_class}"
    tile = _overrides.get(kernel) or tuned.load(gpu).tiles.get(slot, shipped)
    if _recorded is not None:
        _recorded[kernel, slot] = tile
    return tile


def _has_large_tiles(gpu: Gpu) -> bool:
    return gpu.arch in ("sm_90", "sm_100")


# Norms

_WIDEST_RESIDENT_ROW = 8192


def for_norm(kernel: str, gpu: Gpu, element_size: int, width: int) -> Tile:
    return _choose(kernel, gpu, *_norm_class(kernel, element_size, next_power_of_2(width)))


@functools.cache
def _norm_class(kernel: str, element_size: int, width: int) -> tuple[str, Tile]:
    """Several narrow rows per program; a row too wide for the registers is looped over."""
    cols = max(width, 32) if width <= _WIDEST_RESIDENT_ROW else 4096
    elements = max(cols, 4096 if kernel == "norm_forward" else 2048)
    return f"{8 * element_size}-bit, width {width}", Tile(elements // cols, cols, warps=elements // 512)


PARTIAL_SUMS = Tile(64, 32, warps=4)


# Feed-forward

ELEMENTWISE = Tile(32, 128, warps=8)
_DEEPEST_FUSED_PRODUCT = 2048


def for_ffn(kernel: str, gpu: Gpu, element_size: int, rows: int, depth: int, gated: bool) -> Tile:
    return _choose(kernel, gpu, *_ffn_class(kernel, gpu, element_size, rows <= 512, next_power_of_2(depth), gated))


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


def for_attention(kernel: str, gpu: Gpu, element_size: int, head_size: int, plain: bool) -> Tile:
    return _choose(kernel, gpu, *_attention_class(kernel, gpu, element_size, head_size, plain))


@functools.cache
def _attention_class(kernel: str, gpu: Gpu, element_size: int, head_size: int, plain: bool) -> tuple[str, Tile]:
    head_class = (head_size > 64) + (head_size > 128)
    if element_size == 4:
        shipped = _FP32_ATTENTION[head_class]
    else:
        shipped = (_PLAIN_ATTENTION if plain and gpu.shared_memory > 128 * 1024 else _ATTENTION)[kernel][head_class]
    return f"{8 * element_size}-bit, head {64 << head_class}" + ", plain" * plain, shipped


# What `fusedformer tune` tries. Dropout draws 32 columns at a time, and the short backward kernel takes at most 32.


def candidates(kernel: str, current: Tile) -> list[Tile]:
    if kernel.startswith("norm"):
        sizes = itertools.product((2048, 4096, 8192), (8, 16, 32))
        return [
            Tile(elements // current.cols, current.cols, warps=elements // (32 * per_thread))
            for elements, per_thread in sizes
            if current.cols <= elements <= 512 * per_thread
        ]
    if kernel.startswith("ffn"):
        shapes = (64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 64, 8), (128, 128, 4), (128, 128, 8), (128, 256, 8)
        return [ELEMENTWISE, *(Tile(*shape, stages, depth) for shape in shapes for stages, depth in ((3, 64), (4, 32)))]
    if kernel.startswith("attention_short"):
        return [Tile(rows, 32, warps) for rows, warps in itertools.product((16, 32), (1, 2, 4, 8))]
    if kernel == "attention_decode":
        return [Tile(16, *rest) for rest in itertools.product((32, 64, 128), (2, 4), (2, 3))]
    shapes = (64, 32, 4), (64, 64, 4), (64, 128, 4), (128, 32, 4), (128, 64, 4), (128, 64, 8), (128, 128, 8)
    tiles = [Tile(*shape, stages) for shape in shapes for stages in (2, 3)]
    if kernel == "attention_backward_keys":  # it holds keys and steps through queries
        return [tile._replace(rows=tile.cols, cols=tile.rows) for tile in tiles]
    return tiles
