"""The mock is a measuring instrument, so it is checked too."""

import struct

import pytest
import torch
import triton
import triton.language as tl

import fusedformer as ff
from tests.helpers import assert_matches_reference, randn
from tests.mock_gpu import driver


@triton.jit
def scale(x, factor, count):
    tl.store(x + count, tl.load(x + count) * factor)


@pytest.mark.gpu
def test_ops_take_their_kernels_by_default_and_get_values():
    inputs = {"x": randn(3, 16), "residual": randn(3, 16), "weight": randn(16), "bias": randn(16)}
    with ff.testing.record_launches() as launches:
        assert_matches_reference("add_layer_norm", inputs)
    assert inputs["x"].is_cuda
    assert launches


@pytest.mark.gpu
def test_a_graph_computes_on_replay_only_and_draws_anew():
    x = torch.ones(4, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        noise = torch.rand_like(x.mul_(2))
    assert x.tolist() == [1] * 4
    graph.replay()
    first = noise.clone()
    graph.replay()
    assert x.tolist() == [4] * 4
    assert not torch.equal(first, noise)


@pytest.mark.mock_gpu
def test_the_extension_is_counted_and_computed():
    logits = randn(3, 10)
    target = torch.tensor([1, 5, 9], device="cuda")
    with driver.recording() as launches:
        loss = ff.cross_entropy(logits, target)
    assert "extension" in {launch.kind for launch in launches}
    torch.testing.assert_close(loss.cpu(), torch.nn.functional.cross_entropy(logits.cpu(), target.cpu()))


@pytest.mark.mock_gpu
def test_a_sync_breaks_a_capture():
    stream = torch.cuda.Stream()
    assert driver.library().cudaStreamBeginCapture(driver.c_void_p(stream.cuda_stream), 0) == 0
    torch.ones(1, device="cuda").sum()
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        stream.synchronize()
    ended = driver.library().cudaStreamEndCapture(driver.c_void_p(stream.cuda_stream), (driver.c_void_p * 1)())
    assert ended == driver.library().cudaGetLastError() != 0
    assert {"a torch kernel escaped a capture", "a sync of a capturing stream"} <= set(driver.take_complaints())


@pytest.mark.mock_gpu(arithmetic=False)
def test_a_compiled_launch_arrives_with_its_bytes():
    x = torch.empty(8, 8, device="cuda")
    before = driver.counts()
    with driver.recording() as launches:
        scale[(3,)](x, 0.5, 7, num_warps=2)
        (x @ x).sum().item()
    assert [launch.kind for launch in launches] == ["Triton", "cuBLAS", "torch", "copy"]
    assert launches[0][1:5] == ("scale", 0, (3, 1, 1), 64)
    assert launches[0].parameters[:3] == [struct.pack("P", x.data_ptr()), struct.pack("f", 0.5), struct.pack("i", 7)]
    assert (driver.counts() - before)[:2] == (4, 1)
