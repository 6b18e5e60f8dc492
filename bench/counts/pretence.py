"""The package's GPU branches, taken on CPU tensors. Our kernels are not run, so their outputs hold garbage."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusedformer.kernels import runtime
from fusedformer.kernels.cuda import extension
from fusedformer.ops import backends
from fusedformer.testing import GPUS

_KERNELS_OF_BINDING = {
    "cross_entropy": ["cross_entropy"],
    "adamw": ["adamw_prepare", "adamw_update"],
    "beam_step": ["beam_shortlist", "beam_merge"],
}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
_SYNCS = {"_local_scalar_dense", "nonzero", "equal", "masked_select"}
_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}


@contextlib.contextmanager
def pretending(arch: str, on_launch: Callable[[str], None] = lambda name: None) -> Iterator[None]:
    """Every tensor says that it lies on a GPU. Each launch of a kernel of ours only calls `on_launch`."""

    def launch_binding(name: str, device: torch.device, **arguments: Any) -> None:
        for kernel in _KERNELS_OF_BINDING[name]:
            on_launch(kernel)

    bindings = SimpleNamespace(adamw_table=lambda groups: (bytearray(1), 1, 1))
    with (
        mock.patch.multiple(torch.Tensor, is_cpu=False, is_cuda=True),
        mock.patch.multiple(torch.cuda, is_current_stream_capturing=lambda: False),
        mock.patch.multiple(runtime, _query_gpu=lambda index: GPUS[arch]),
        mock.patch.multiple(backends, _find_gpu_obstacle=lambda index: None),
        mock.patch.multiple(extension, obstacle=lambda index: None, module=lambda: bindings, launch=launch_binding),
        mock.patch.multiple("fusedformer.kernels.launch", run_kernel=lambda kernel, *_: on_launch(kernel.__name__)),
        _without_onednn(),
        torch.library._scoped_library("aten", "IMPL") as aten,
    ):
        aten.impl("addmm.dtype_out", lambda *_, out, **__: out, "CPU")  # only cuBLAS has it
        yield


@contextlib.contextmanager
def _without_onednn() -> Iterator[None]:
    """It takes tens of microseconds to set up even a tiny product."""
    previous = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(previous)


@contextlib.contextmanager
def bf16_autocast() -> Iterator[None]:
    """For torch, which knows that the tensors are the CPU's, and for the package, which believes otherwise."""
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        previous = torch.get_autocast_dtype("cuda")
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", torch.bfloat16)
        try:
            yield
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", previous)


class LaunchCounter(TorchDispatchMode):
    """Counts one launch for each torch op that computes or copies, inside our own ops too. Skips the products."""

    def __init__(self) -> None:
        super().__init__()
        self.clear()

    def clear(self) -> None:
        self.launches: dict[str, collections.Counter[str]] = {
            source: collections.Counter() for source in ("fusedformer", "cuBLAS", "torch")
        }
        self.syncs = 0

    def add_ours(self, kernel: str) -> None:
        self.launches["fusedformer"][kernel] += 1

    def summary(self) -> dict[str, Any]:
        launches = {source: dict(counts.most_common()) for source, counts in self.launches.items()}
        return {"launches": launches, "syncs": self.syncs}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op.namespace == "fusedformer":
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if op._can_decompose():
            with self:
                return op.decompose(*args, **kwargs)
        if name.rstrip("_") in _PRODUCTS:
            self.launches["cuBLAS"][name] += 1
            return _unwritten_product(name, args, kwargs)
        if name in _SYNCS:
            self.syncs += 1
        elif op.namespace == "aten" and not op.is_view and name not in _NO_LAUNCH:
            self.launches["torch"][name] += 1
        return op(*args, **kwargs)


def _unwritten_product(name: str, args: Any, kwargs: Any) -> torch.Tensor:
    if "out" in kwargs or name.endswith("_"):
        return kwargs.get("out", args[0])
    left, right = [argument for argument in args if isinstance(argument, torch.Tensor)][-2:]
    return left.new_zeros(*left.shape[:-1], right.shape[-1])
