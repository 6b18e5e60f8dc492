"""The few lines that only a GPU executes, against stand-ins."""

import types
from unittest import mock

import pytest
import torch
from triton.runtime.errors import OutOfResources

import fusedformer as ff
from fusedformer.kernels.launching import runtime
from fusedformer.kernels.launching.launch import launch
from fusedformer.kernels.launching.runtime import Tile

TOO_LARGE = OutOfResources(2, 1, "shared memory")


def stand_in(name, effect):
    return types.SimpleNamespace(__name__=name, run=mock.Mock(side_effect=effect))


def on_gpu(index):
    return types.SimpleNamespace(is_cuda=True, get_device=lambda: index)


@pytest.fixture
def current_device(monkeypatch):
    """A one-element list that torch's device guard exchanges, in place of CUDA's state."""
    current = [0]

    def exchange(index):
        previous = current[0]
        current[0] = index
        return previous

    monkeypatch.setattr(runtime, "_query_gpu", lambda index: ff.testing.GPUS["sm_86"])
    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    return current


def test_a_launch_enters_its_tensor_s_device_and_leaves_it(current_device):
    """Triton takes the device from torch's current one, and the stream from that device."""
    seen = []
    kernel = stand_in("copy", lambda *args, **options: seen.append((current_device[0], args, options)))
    launch(kernel, 70_000, Tile(1, 1, warps=2, stages=3), on_gpu(1), "argument")
    options = {"grid": (70_000,), "warmup": False, "num_warps": 2, "num_stages": 3, "enable_fp_fusion": True}
    assert seen == [(1, ("argument",), options)]
    assert current_device == [0]


def test_a_call_that_needs_fewer_stages_does_not_lower_the_next(current_device):
    kernel = stand_in("large", [TOO_LARGE, None, None])
    for _ in range(2):
        launch(kernel, 1, Tile(1, 1, warps=4, stages=3), on_gpu(1))
    assert [call.kwargs["num_stages"] for call in kernel.run.call_args_list] == [3, 2, 3]


def test_a_kernel_that_fits_at_no_depth_raises(current_device):
    kernel = stand_in("huge", TOO_LARGE)
    with pytest.raises(OutOfResources):
        launch(kernel, 1, Tile(1, 1, warps=4, stages=3), on_gpu(1))
    assert [call.kwargs["num_stages"] for call in kernel.run.call_args_list] == [3, 2, 1]
    assert current_device == [0]


def test_properties_are_cached_per_device(monkeypatch, request):
    def properties(index):
        gpu = ff.testing.GPUS[["sm_90", "sm_86"][index]]
        return types.SimpleNamespace(
            name=f"card {index}",
            major=int(gpu.arch[3]),
            minor=int(gpu.arch[4]),
            multi_processor_count=gpu.sm_count,
            shared_memory_per_block_optin=gpu.shared_memory,
        )

    runtime._query_gpu.cache_clear()
    request.addfinalizer(runtime._query_gpu.cache_clear)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", query := mock.Mock(side_effect=properties))
    assert [runtime.gpu_of(on_gpu(index)).arch for index in (0, 1, 0, 1)] == ["sm_90", "sm_86"] * 2
    assert query.call_count == 2
