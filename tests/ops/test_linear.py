"""The torch path's matmul, which on some CPUs goes to oneDNN from a size on."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from fusedformer.ops.torch_path import linear as matmuls
from fusedformer.ops.torch_path.linear import linear, onednn_is_faster
from tests.helpers import randn


@pytest.fixture
def layer(monkeypatch):
    monkeypatch.setattr(matmuls, "onednn_is_faster", lambda: True)
    x, weight, bias = (randn(*shape, scale=0.1, device="cpu") for shape in [(256, 128), (96, 128), (96,)])
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    assert "OneDnn" in type(linear(x, weight, bias).grad_fn).__name__
    return x, weight, bias


@pytest.mark.parametrize(
    ("name", "vectors", "takes_onednn"),
    [("AMD EPYC", "AVX512", True), ("AMD EPYC", "AVX2", False), ("Intel Xeon", "AVX512", False)],
)
def test_onednn_is_taken_only_where_mkl_leaves_avx512_unused(layer, monkeypatch, name, vectors, takes_onednn):
    monkeypatch.setattr(matmuls, "onednn_is_faster", onednn_is_faster.__wrapped__)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    assert ("OneDnn" in type(linear(*layer).grad_fn).__name__) == takes_onednn


def test_first_and_second_derivatives(layer):
    def derivatives(function):
        first = torch.autograd.grad(function(*layer).square().sum(), layer, create_graph=True)
        return first, torch.autograd.grad(sum(grad.square().mean() for grad in first), layer)

    torch.testing.assert_close(derivatives(linear), derivatives(F.linear), rtol=1e-4, atol=1e-3)


def test_forward_mode(layer):
    x, weight, bias = layer
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(linear(forward_ad.make_dual(x, x), weight, bias)).tangent
    torch.testing.assert_close(tangent, F.linear(x, weight))


def test_a_dispatch_mode_sees_the_flops(layer):
    with FlopCounterMode(display=False) as counter:
        linear(*layer).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 256 * 128 * 96
