"""A batch as the layers see it: tokens end to end, and the way back to the layout that it was given in."""

import torch
from torch import Tensor

from fusedformer.ops.packing import Tokens
from fusedformer.ops.support.library import round_size
from fusedformer.transformer.packing import Packed, repeat_last

_ROW_MULTIPLE = 64  # matmuls work in tiles of at least this many rows anyway
_FEWEST_ROUNDED_CPU_ROWS = 512


class Batch:
    """`Packed` ids or frames. Rows past the last offset are unused: their results are dropped.

    `kernel_offsets` is `offsets`, on a GPU with a few empty sequences at the end.

    Args:
        padding: of the padded batch that they came from, if any.
        positions: of each token, where sequences go on from a KV cache. `max_length` then bounds those.
    """

    def __init__(self, packed: Packed, padding: Tokens | None = None, positions: Tensor | None = None) -> None:
        values, self.offsets, self.max_length = packed
        self.padding = padding
        self.cached_positions = positions
        self.given_rows = values.shape[0]
        self.values = values
        self.kernel_offsets = self.offsets
        if positions is None and not torch.compiler.is_compiling():
            self._round_sizes()

    def _round_sizes(self) -> None:
        """Add a few unused rows and, for the kernels, empty sequences, so that the same few shapes recur.

        Each new shape costs the host time: oneDNN compiles a kernel for it, and launch replay records it.
        """
        rows = self.given_rows
        on_gpu = self.values.is_cuda
        if on_gpu or rows >= _FEWEST_ROUNDED_CPU_ROWS:
            self.values = repeat_last(self.values, rows + -rows % _ROW_MULTIPLE)
        if on_gpu:
            sequences = round_size(self.size, significant_bits=4)  # an eighth more at most
            self.kernel_offsets = repeat_last(self.offsets, sequences + 1)

    @classmethod
    def from_padded(cls, padded: Tensor, real: Tensor) -> "Batch":
        padding = Tokens(real)
        return cls(Packed(padding.pack(padded), padding.cu_seqlens, padding.max_seqlen), padding)

    @property
    def size(self) -> int:
        return self.offsets.shape[0] - 1

    def lengths(self) -> Tensor:
        return self.offsets.diff()

    def owners(self) -> Tensor:
        """Return each row's sequence; `size` for an unused row."""
        return torch.bucketize(self._rows(), self.offsets[1:].contiguous(), right=True)

    def positions(self) -> Tensor:
        """Return each row's position in its sequence; 0 for an unused row."""
        if self.cached_positions is not None:
            return self.cached_positions
        return self.blank_unused(self._rows() - self.offsets[self.owners()])

    def unused(self) -> Tensor:
        return self._rows() >= self.offsets[-1]

    def _rows(self) -> Tensor:
        return torch.arange(self.values.shape[0], device=self.values.device, dtype=torch.int32)

    def blank_unused(self, rows: Tensor, fill: int = 0) -> Tensor:
        return torch.where(self.unused().view(-1, *[1] * (rows.dim() - 1)), fill, rows)

    def unpack(self, rows: Tensor, fill: int = 0) -> Tensor:
        """Return [T, ...] as [B, max_length, ...], padded on the right."""
        return Packed(rows, self.offsets, self.max_length).unpack(fill=fill)

    def as_given(self, rows: Tensor) -> Tensor:
        """Return per-token results, laid out as the input was, with zeros for padding."""
        rows = self.blank_unused(rows)[: self.given_rows]
        return rows if self.padding is None else self.padding.unpack(rows)
