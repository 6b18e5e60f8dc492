"""TRANSITION"""

import torch
from torch import Tensor

from fusedformer.kernels import runtime
from fusedformer.kernels.column_sums import sum_columns


class PartialSums:
    def __init__(self, count: int, first_total: Tensor | None, second_total: Tensor | None) -> None:
        self._totals = first_total, second_total
        self.first, self.second = (
            None if total is None else runtime.empty((count, len(total)), total, torch.float32)
            for total in self._totals
        )

    def finish(self) -> None:
        totals = [total for total in self._totals if total is not None]
        if totals:
            sum_columns(totals, [partials for partials in (self.first, self.second) if partials is not None])
