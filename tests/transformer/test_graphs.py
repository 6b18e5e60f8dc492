"""The order of the calls to torch.cuda, which is all that can be checked of them without a GPU."""

from unittest import mock

import pytest
import torch

from fusedformer import graphs


@pytest.fixture
def cuda(monkeypatch):
    cuda, real_graph = mock.MagicMock(), torch.cuda.CUDAGraph
    cuda.CUDAGraph.return_value = mock.create_autospec(real_graph, instance=True)
    cuda.attach_mock(cuda.CUDAGraph.return_value, "graph")
    for name in ("CUDAGraph", "Stream", "stream", "current_stream", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    yield cuda
    graphs._shared_recorder.cache_clear()


def order(cuda):
    names = [name for name, _, _ in cuda.mock_calls]
    return [name for name in names if name.endswith(("step", "wait_stream", "_begin", "_end", "replay", "_cache"))]


def test_it_warms_up_then_captures_on_a_side_stream_then_replays(cuda):
    run = graphs.Replayed(cuda.step, torch.device("cuda", 1))
    for _ in range(3):
        run()
    enter, leave = "Stream().wait_stream", "current_stream().wait_stream"
    capture = ["empty_cache", enter, "graph.capture_begin", "step", "graph.capture_end", leave]
    assert order(cuda) == [enter, "step", leave, *capture, "graph.replay", "graph.replay"]
    cuda.current_stream.assert_called_with(torch.device("cuda", 1))
    cuda.stream.assert_called_with(cuda.Stream.return_value)


def test_brief_graphs_share_a_pool(cuda):
    for _ in range(2):
        run = graphs.Replayed(cuda.step, torch.device("cuda"), brief=True)
        run()
        run()
    assert [call.args for call in cuda.graph.capture_begin.call_args_list] == [(None,), (cuda.graph.pool(),)]
    assert cuda.empty_cache.call_count == cuda.Stream.call_count == 1


def test_a_lasting_graph_shares_its_stream_with_no_other(cuda):
    for brief in (True, False, False, True):
        graphs.Replayed(cuda.step, torch.device("cuda"), brief)
    assert cuda.Stream.call_count == 3
