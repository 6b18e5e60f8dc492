"""Tile sizes, by architecture, dtype and shape class. Nothing is tuned during a call.

Lengths and row counts select at most a coarse class, so they cause a bounded number of compilations.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from fusedformer.kernels.runtime import Gpu, next_power_of_2


class Tile(NamedTuple):
    """One program's share of the work. For attention, rows are queries and columns are keys."""

    rows: int
    cols: int
    warps: int
    stages: int = 1
    depth: int = 0  # a matrix product's step along its inner axis; 0 leaves the product to cuBLAS
    registers: int | None = None  # a cap per thread, so that more programs share a processor


_overrides: dict[str, Tile] = {}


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


def _has_large_tiles(gpu: Gpu) -> bool:
    return gpu.arch in ("sm_90", "sm_100")


# Norms

_WIDEST_RESIDENT_ROW = 8192


def for_norm(kernel: str, width: int) -> Tile:
    """Several narrow rows per program; a row too wide for the registers is looped over."""
    if kernel in _overrides:
        return _overrides[kernel]
    cols = max(next_power_of_2(width), 32) if width <= _WIDEST_RESIDENT_ROW else 4096
    elements = max(cols, 2048)
    return Tile(elements // cols, cols, warps=elements // 512)


PARTIAL_SUMS = Tile(64, 32, warps=4)


# Feed-forward

ELEMENTWISE = Tile(32, 128, warps=8)
_DEEPEST_FUSED_PRODUCT = 2048


def for_ffn(kernel: str, gpu: Gpu, element_size: int, rows: int, depth: int, gated: bool) -> Tile:
    """Our product with its epilogue, or cuBLAS and then an elementwise kernel.

    Fusing saves one round trip of the hidden tensor whatever the depth, while a product's cost grows with
    it; and without tensor cores Triton's fp32 product is far behind cuBLAS.
    """
    if kernel in _overrides:
        return _overrides[kernel]
    if element_size == 4 or depth > _DEEPEST_FUSED_PRODUCT:
        return ELEMENTWISE
    if rows <= 512:
        return Tile(64, 64, warps=4, stages=3, depth=64)
    # Each of these lets two programs share a processor, so that one's epilogue overlaps the other's product.
    step = 64 if _has_large_tiles(gpu) else 32
    if kernel == "ffn_forward":
        return Tile(128, 64 if gated else 128, warps=8, stages=3, depth=step)
    if gated:
        return Tile(64, 64, warps=4, stages=4, depth=step)
    return Tile(128, 64, warps=8, stages=4, depth=step, registers=128)


# Attention: (queries, keys, warps, stages) for heads of up to 64, 128 and 256.

_ATTENTION = {
    "attention_forward": (Tile(64, 64, 4, 3), Tile(64, 32, 4, 3), Tile(32, 32, 4, 2)),
    "attention_backward_queries": (Tile(64, 32, 4, 3), Tile(64, 32, 4, 2), Tile(32, 32, 8, 2)),
    "attention_backward_keys": (Tile(32, 64, 4, 2), Tile(16, 64, 4, 2), Tile(16, 32, 8, 2)),
    "attention_backward_bias": (Tile(64, 64, 4), Tile(64, 64, 8), Tile(32, 32, 8)),
    "attention_short_forward": (Tile(32, 32, 4, registers=128), Tile(32, 32, 4), Tile(16, 32, 8)),
    "attention_short_backward": (Tile(32, 32, 4, registers=168), Tile(32, 32, 8), Tile(16, 32, 8)),
    "attention_decode": (Tile(16, 64, 4, 3), Tile(16, 64, 4, 2), Tile(16, 32, 4, 2)),
}
# With no dropout, mask, bias or soft cap there are registers for larger tiles, given the shared memory.
_PLAIN_ATTENTION = _ATTENTION | {
    "attention_forward": (Tile(128, 64, 4, 3), Tile(128, 64, 8, 3), Tile(64, 32, 4, 2)),
    "attention_backward_queries": (Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(64, 32, 8, 2)),
    "attention_backward_keys": (Tile(64, 128, 8, 3), Tile(32, 128, 8, 3), Tile(32, 32, 8, 2)),
    "attention_short_backward": (Tile(32, 32, 2), Tile(32, 32, 8), Tile(16, 32, 8)),
}
_FP32_ATTENTION = (Tile(32, 32, 4), Tile(16, 32, 8), Tile(16, 32, 8))


def for_attention(kernel: str, gpu: Gpu, element_size: int, head_size: int, plain: bool) -> Tile:
    if kernel in _overrides:
        return _overrides[kernel]
    head_class = (head_size > 64) + (head_size > 128)
    if element_size == 4:
        return _FP32_ATTENTION[head_class]
    return (_PLAIN_ATTENTION if plain and gpu.shared_memory > 128 * 1024 else _ATTENTION)[kernel][head_class]
