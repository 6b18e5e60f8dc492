"""Dropout masks, drawn in registers from a seed and an element's coordinates, and never stored."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Dropout(NamedTuple):
    seed: tl.tensor  # one int64 on the device, so that each replay of a CUDA graph can bring a new one
    threshold: tl.tensor  # a 16-bit draw below this is dropped
    scale: tl.tensor


def dropout_for(rate: float, seed: Tensor | None) -> Dropout | None:
    if seed is None:
        return None
    return Dropout(seed, round(rate * 2**16), 1 / (1 - rate) if rate < 1 else 0.0)


@triton.jit
def keep_mask(
    dropout: Dropout,
    plane: tl.tensor,
    rows: tl.tensor,
    first_col: tl.tensor,
    COLS: tl.constexpr,
    LIKE_ACCUMULATOR: tl.constexpr,
) -> tl.tensor:
    """Returns which elements of a [rows, COLS] tile survive. `first_col` and `COLS` are multiples of 32.

    One 7-round Philox call on (column group, row, plane) gives eight 16-bit draws. They go to the eight
    columns that one thread holds, so that no draw changes threads: neighbours in a tile loaded from memory,
    and four pairs, 8 columns apart, in a matmul's accumulator.
    """
    ROWS: tl.constexpr = rows.shape[0]
    zeros = tl.zeros((ROWS, COLS // 8), tl.uint32)
    groups = zeros + (first_col // 8 + tl.arange(0, COLS // 8)).to(tl.uint32)[None, :]
    row_low = zeros + rows.to(tl.uint32)[:, None]
    row_high = zeros
    if rows.dtype == tl.int64:
        row_high += (rows >> 32).to(tl.uint32)[:, None]
    planes = zeros + tl.cast(plane, tl.uint32)
    a, b, c, d = tl.philox(tl.load(dropout.seed), groups, row_low, planes, row_high, 7)

    words = tl.join(tl.join(a, b), tl.join(c, d))
    threshold = tl.cast(dropout.threshold, tl.uint32)
    keep = tl.join((words & 0xFFFF) >= threshold, (words >> 16) >= threshold)
    if LIKE_ACCUMULATOR:
        keep = tl.permute(tl.reshape(keep, (ROWS, COLS // 32, 4, 4, 2)), (0, 1, 3, 2, 4))
    return tl.reshape(keep, (ROWS, COLS))


@triton.jit
def drop(tile: tl.tensor, keep: tl.tensor, dropout: Dropout) -> tl.tensor:
    return tl.where(keep, tile * dropout.scale, 0.0)
