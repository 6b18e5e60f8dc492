"""The second half of a parameter's gradient: adding up per-program partial sums in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels import runtime, tiles
from fusedformer.kernels.launch import launch


@triton.jit
def _sum_columns(
    partials: tl.tensor, total: tl.tensor, count: tl.tensor, cols: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> None:
    if total is not None:
        running = tl.zeros((ROWS, cols.shape[0]), tl.float32)
        for first_row in range(0, count, ROWS):
            rows = first_row + tl.arange(0, ROWS)[:, None].to(tl.int64)
            inside = (rows < count) & (cols < WIDTH)[None, :]
            running += tl.load(partials + rows * WIDTH + cols[None, :], inside, other=0.0)
        tl.store(total + cols, tl.sum(running, 0), cols < WIDTH)


@triton.jit(do_not_specialize=["count"])
def sum_partials(
    first_partials: tl.tensor,
    first_total: tl.tensor,
    second_partials: tl.tensor,
    second_total: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """One program sums COLS columns of up to two [count, WIDTH] buffers into their totals."""
    cols = tl.program_id(0) * COLS + tl.arange(0, COLS)
    _sum_columns(first_partials, first_total, count, cols, WIDTH, ROWS)
    _sum_columns(second_partials, second_total, count, cols, WIDTH, ROWS)


class PartialSums:
    """fp32 buffers of `count` rows for two gradients of one width, either of which may be None."""

    def __init__(self, count: int, first_total: Tensor | None, second_total: Tensor | None) -> None:
        self._count = count
        self._totals = first_total, second_total
        self.first, self.second = (
            None if total is None else runtime.empty((count, len(total)), total, torch.float32)
            for total in self._totals
        )

    def finish(self) -> None:
        """Write the totals, in one launch."""
        first_total, second_total = self._totals
        total = second_total if first_total is None else first_total
        if total is None:
            return
        tile = tiles.PARTIAL_SUMS
        launch(
            sum_partials, runtime.ceil_div(len(total), tile.cols), tile, total,
            self.first, first_total, self.second, second_total, self._count, len(total), tile.rows, tile.cols,
        )  # fmt: skip
