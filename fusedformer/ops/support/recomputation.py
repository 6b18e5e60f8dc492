"""Tells what the backend settings were when a checkpointed forward pass first ran.

A checkpoint that is recomputed under the other backend draws other dropout masks, and its gradients are wrong.
Autograd numbers each thread's nodes as it makes them, so each thread logs the number at which it changed the
settings. A forward pass inside a backward pass is a recomputation, and the running node's number dates its original.
"""

import collections
import threading
from typing import Literal

from torch import Tensor

from fusedformer import _torch_compat
from fusedformer.kernels.launching.runtime import Gpu

Backend = Literal["kernels", "torch"]
Settings = tuple[Backend | None, Gpu | None]  # the forced backend, and the simulated GPU


class _Log(threading.local):
    def __init__(self) -> None:
        self.replaced: collections.deque[tuple[int, Settings]] = collections.deque(maxlen=4096)


_log = _Log()
_of_latest_forward = _log.replaced  # a GPU's backward pass runs in a thread of autograd's own, which has no log


def note_change(old_settings: Settings) -> None:
    _log.replaced.append((_torch_compat.next_node_number(), old_settings))


def original_settings(tensor: Tensor) -> Settings | None:
    """Call at each op. None unless this is a recomputation, and the settings were changed after its original."""
    global _of_latest_forward
    number = _torch_compat.running_node_number()
    if number is None:
        _of_latest_forward = _log.replaced
        return None
    replaced = _log.replaced if tensor.is_cpu else _of_latest_forward
    return next((settings for until, settings in replaced.copy() if number < until), None)
