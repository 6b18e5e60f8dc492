"""Bounds checks, race checks and traffic counts for one interpreted launch."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

_SEVERAL = -1


class KernelFault(AssertionError):
    """A kernel did something that would be undefined on a GPU."""


class _History:
    """Who last touched each element of one storage. Untouched pages of these arrays cost no memory."""

    def __init__(self, tensor: Tensor) -> None:
        self.address = tensor.untyped_storage().data_ptr()
        elements = tensor.untyped_storage().nbytes() // tensor.element_size()
        self.written_in = np.zeros(elements, np.int32)  # a phase, or 0
        self.read_by = np.zeros(elements, np.int32)  # a program's first phase, 0, or _SEVERAL


class _View:
    """The elements that one tensor argument owns; the gaps between its rows are not among them."""

    def __init__(self, tensor: Tensor, history: _History) -> None:
        self.history = history
        self.address = tensor.data_ptr()
        self.element_size = tensor.element_size()
        axes = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
        self.owned = np.zeros(1 + sum((size - 1) * stride for size, stride in axes), bool)
        np.lib.stride_tricks.as_strided(self.owned, [a[0] for a in axes], [a[1] for a in axes])[...] = True
        self.end = self.address + self.owned.size * self.element_size


class CheckedMemory:
    """Programs run one after another, in phases that each end at a barrier or at the program's end."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        histories: dict[int, _History] = {}
        self._views = []
        for tensor in tensors:
            if tensor.numel():
                storage = tensor.untyped_storage().data_ptr()
                if storage not in histories:
                    histories[storage] = _History(tensor)
                self._views.append(_View(tensor, histories[storage]))
        self._phase = 0
        self._program_start = 0
        self.bytes_read = 0
        self.bytes_written = 0
        self.flops = 0

    def start_program(self) -> None:
        self.barrier()
        self._program_start = self._phase

    def barrier(self) -> None:
        self._phase += 1

    def load(self, addresses: np.ndarray) -> None:
        if not addresses.size:
            return
        view, elements = self._locate("load", addresses)
        self.bytes_read += addresses.size * view.element_size
        written_in = view.history.written_in[elements]
        if self._by_another_program(written_in):
            raise KernelFault("race: a load of what another program wrote")
        if (written_in == self._phase).any():
            raise KernelFault("race: a load of what this program wrote, with no barrier between")
        read_by = view.history.read_by[elements]
        alone = (read_by == 0) | (read_by == self._program_start)
        view.history.read_by[elements] = np.where(alone, self._program_start, _SEVERAL)

    def store(self, addresses: np.ndarray) -> None:
        if not addresses.size:
            return
        view, elements = self._locate("store", addresses)
        self.bytes_written += addresses.size * view.element_size
        if self._by_another_program(view.history.written_in[elements]):
            raise KernelFault("race: two programs write one element")
        if self._by_another_program(view.history.read_by[elements]):
            raise KernelFault("race: a store to what another program read")
        view.history.written_in[elements] = self._phase

    def _by_another_program(self, phases: np.ndarray) -> bool:
        return bool(((phases != 0) & (phases < self._program_start)).any())

    def _locate(self, access: str, addresses: np.ndarray) -> tuple[_View, np.ndarray]:
        """Returns the one tensor that holds all these addresses, and their indices in its storage."""
        addresses = addresses.view(np.int64)
        lowest = addresses.min()
        highest = addresses.max()
        for view in self._views:
            if view.address <= lowest and highest < view.end:
                indices = (addresses - view.address) // view.element_size
                if view.owned[indices].all():
                    return view, indices + (view.address - view.history.address) // view.element_size
        raise KernelFault(f"out of bounds: a {access} outside the tensors passed in")
