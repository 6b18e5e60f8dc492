"""CUDA graphs: of any step, of a training step, and of generation. They run on a GPU, or else on the mock."""

import copy
import gc
import weakref

import pytest
import torch

import fusedformer as ff
from fusedformer.graphs import Graph
from fusedformer.ops.support.backends import log_once
from fusedformer.ops.torch_path.attention import packed
from fusedformer.transformer.generation import loop, steps, workspace
from tests.helpers import graphs_captured
from tests.mock_gpu import driver
from tests.transformer.models import EOS, build, packed_batch, padded, sentences, talkative

pytestmark = pytest.mark.gpu
CAPACITIES = ff.Capacity(24, 4, 9), ff.Capacity(32, 4, 10), ff.Capacity(32, 4, 10)
CAPTURES_PER_GRAPH = 2  # the first places cuBLAS's workspaces


@pytest.fixture
def quickly():
    """Graphs record either backend alike, and on the mock the torch path is far quicker than interpreted kernels."""
    with ff.backend("torch"):
        yield


def recorded(step):
    graph = Graph(torch.device("cuda"))
    for _ in range(3):
        graph.run(step)
    return graph


def reserved_bytes():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


# Any step


def test_garbage_collection_cannot_spoil_a_capture(caplog):
    count = torch.zeros((), device="cuda")
    dead = [recorded(lambda: count.add_(1))]

    def step():
        if torch.cuda.is_current_stream_capturing():
            cycle = [dead.pop()]
            cycle.append(cycle)
            del cycle
            [[] for _ in range(5_000)]  # enough for the collector to start
        count.add_(1)

    recorded(step)
    assert (count.item(), caplog.text, gc.isenabled()) == (6, "", True)


def test_after_a_failed_capture_all_goes_on_eagerly(caplog):
    count = torch.zeros((), device="cuda")
    recorded(lambda: count.add_(0))
    before = reserved_bytes()
    recorded(lambda: count.add_(torch.rand(1, device="cuda").item() + 1).floor_())
    assert count.item() == 3
    assert caplog.text.count("running eagerly, because CUDA graph capture failed") == 1
    assert torch.rand(2, device="cuda").unique().numel() == 2
    torch.empty(2**26, device="cuda")
    assert reserved_bytes() <= before


def test_dropping_a_graph_frees_nothing_that_another_uses():
    """Such as the cuBLAS workspace of the stream that recorded both."""
    square = torch.ones(64, 64, device="cuda")
    first, second = (recorded(lambda: square @ square) for _ in range(2))
    before, own = reserved_bytes(), first.reserved_bytes
    del first
    assert reserved_bytes() == before - own

    torch.cuda.reset_peak_memory_stats()
    result = square @ square
    workspace_of_each_call = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()  # 0 if torch keeps one
    assert result.nbytes <= second.reserved_bytes == own <= 2**21 + workspace_of_each_call


# A training step


def one_cycle(model):
    optimizer = ff.optim.AdamW(model.parameters(), eps=1e-3)
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=6, base_momentum=0.3)


def test_one_graph_serves_every_batch_and_follows_the_rate_and_the_betas():
    batches = [packed_batch(*lengths) for lengths in [([3, 4], [2, 5]), ([9], [1]), ([1, 2, 3], [9, 0, 4])] * 2][:4]
    model = build("checkpointed", num_heads=1)
    eager, results = copy.deepcopy(model), []
    for module, backend, cuda_graph in (eager, "torch", False), (model, "kernels", True):
        schedule, losses = one_cycle(module), []
        step = ff.GraphedStep(module, schedule.optimizer, CAPACITIES, cuda_graph=cuda_graph, label_smoothing=0.1)
        with ff.backend(backend), graphs_captured() as captures:
            for batch in batches:
                losses.append(step(*batch))
                schedule.step()
        assert len(captures) == CAPTURES_PER_GRAPH * cuda_graph
        results.append((losses, module.state_dict()))
    torch.testing.assert_close(*results)


def test_replays_draw_new_masks_and_loaded_state_gets_a_new_graph():
    model, batch = build("encoder-only", num_heads=1, dropout=0.3), packed_batch([3, 4], [2, 5])[1:]
    optimizer = ff.optim.AdamW(model.parameters(), 0.0)
    step = ff.GraphedStep(model, optimizer, CAPACITIES[1], autocast=torch.bfloat16)
    with graphs_captured() as captures:
        assert len({step(*batch).item() for _ in range(3)}) == 3
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        step(*batch)
        step(*batch)
    assert len(captures) == 2 * CAPTURES_PER_GRAPH
    assert {int(state["step"]) for state in optimizer.state.values()} == {5}


def small_step():
    model = build("encoder-only", num_heads=1)
    optimizer = ff.optim.AdamW(model.parameters())
    step, batch = ff.GraphedStep(model, optimizer, CAPACITIES[1]), packed_batch([3], [2])[1:]
    log_once.cache_clear()
    return model, optimizer, lambda: step(*batch)


CHANGES = {
    "mode": lambda model, optimizer: model.encoder.eval(),
    "clipping": lambda model, optimizer: setattr(optimizer, "max_grad_norm", 0.5),
    "decay": lambda model, optimizer: optimizer.param_groups[0].update(weight_decay=0.5),
    "eps": lambda model, optimizer: setattr(model.encoder.layers[0].feed_forward_norm, "eps", 0.5),
    "frozen": lambda model, optimizer: model.embedding.requires_grad_(False),
    "tf32": lambda model, optimizer: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_setting_is_not_replayed_stale(quickly, change, caplog):
    model, optimizer, step = small_step()
    with graphs_captured() as captures:
        step()
        CHANGES[change](model, optimizer)
        step()
    assert not captures
    assert "running eagerly" in caplog.text


@pytest.mark.mock_gpu
def test_a_setting_that_changes_each_step_takes_no_new_streams_or_memory(quickly):
    _, optimizer, step = small_step()
    reserved = []
    with driver.recording() as launches:
        for index in range(4):
            optimizer.param_groups[0]["weight_decay"] = index / 10
            step()
            reserved.append(torch.cuda.memory_reserved())
    assert len({launch.stream for launch in launches}) == 1
    assert reserved[-1] == reserved[1]


@pytest.mark.parametrize(
    "register",
    [
        lambda model, optimizer: model.encoder.layers[0].feed_forward.up.register_forward_hook,
        lambda model, optimizer: model.embedding.weight.register_hook,
        lambda model, optimizer: model.embedding.weight.register_post_accumulate_grad_hook,
        lambda model, optimizer: optimizer.register_step_pre_hook,
    ],
)
def test_a_training_step_calls_every_hook(quickly, register):
    (model, optimizer, step), calls = small_step(), []
    register(model, optimizer)(lambda *_: calls.append(1))
    for _ in range(3):
        step()
    assert len(calls) == 3


# Generation


def endless(variant="post-norm", **options):
    model = talkative(variant, num_heads=1, **options)
    with torch.no_grad():
        model.embedding.weight[EOS] = 0
    return model


def eagerly(model, source, **options):
    torch.manual_seed(1)
    with ff.backend("torch"), graphs_captured() as captures:
        tokens = model.generate(source, cuda_graph=False, **options)
    assert not captures
    torch.manual_seed(1)
    return tokens


@pytest.mark.parametrize(
    ("variant", "options"),
    [("post-norm", {}), ("learned", {"num_beams": 2}), ("decoder-only", {"do_sample": True, "top_p": 0.9})],
)
def test_a_replayed_graph_gives_the_same_tokens(variant, options):
    model, source = endless(variant, num_decoder_layers=1), padded(sentences([4, 2, 3]))
    options = options | {"max_new_tokens": [3, 5, 3], "min_new_tokens": 3}
    expected = eagerly(model, source, **options)
    with graphs_captured() as captures:
        assert torch.equal(model.generate(source, **options), expected)
    assert len(captures) == CAPTURES_PER_GRAPH


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True}], ids=str)
def test_graphs_follow_a_batch_that_shrinks_and_a_cache_that_grows(quickly, options, monkeypatch):
    monkeypatch.setattr(steps, "_FEWEST_ROWS_WORTH_A_NEW_GRAPH", 1)
    monkeypatch.setattr(loop, "_FIRST_NEW_SLOTS", 7)
    monkeypatch.setattr(workspace, "_FEWEST_SLOTS", 8)
    model, source = endless(num_decoder_layers=1), padded(sentences([4, 2, 3]))
    options = options | {"max_new_tokens": [3, 3, 10], "min_new_tokens": 3}
    expected = eagerly(model, source, **options)
    with graphs_captured() as captures:
        assert torch.equal(model.generate(source, **options), expected)
    assert len(captures) == 3 * CAPTURES_PER_GRAPH


@pytest.mark.mock_gpu
@pytest.mark.parametrize(("num_beams", "launches_per_token"), [(1, 14), (4, 16)])
def test_a_second_call_of_like_size_records_nothing_and_seldom_waits(num_beams, launches_per_token):
    """Each further decoder layer adds 11 launches."""
    model = endless(num_decoder_layers=1)
    first, second = padded(sentences([2, 3, 1])), padded(sentences([4, 1, 2, 2]))

    def counted(source, length, **options):
        before = driver.counts()
        with torch.autocast("cuda", torch.bfloat16):
            model.generate(source, min_new_tokens=length, max_new_tokens=length, num_beams=num_beams, **options)
        return driver.counts() - before

    counted(first, 3)
    again = counted(second, 2)
    assert (again.captures, again.replays) == (0, 1)
    assert again.syncs <= 6
    one, two = (counted(first[:1], length, cuda_graph=False) for length in (1, 2))
    assert (two - one).launches <= launches_per_token


def scale_in_place(model):
    model.decoder.layers[0].feed_forward.down.weight.data.mul_(-3)  # which no version counter sees


def replace_a_weight(model):
    layer = model.decoder.layers[0].feed_forward.down
    layer.weight = torch.nn.Parameter(layer.weight * -3)


def raise_eps(model):
    model.decoder.layers[0].self_attention_norm.eps = 1e3


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("change", [scale_in_place, replace_a_weight, raise_eps])
def test_a_kept_graph_is_never_stale(quickly, change, autocast):
    model, source, options = endless(num_decoder_layers=1), padded(sentences([4, 2])), {"max_new_tokens": 4}
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        before = model.generate(source, **options)
        change(model)
        expected = eagerly(model, source, **options)
        assert torch.equal(model.generate(source, **options), expected)
    assert not torch.equal(before[:, 1:], expected[:, 1:])


def test_a_kept_graph_follows_the_options_and_any_autograd_mode(quickly):
    model, source = talkative(num_heads=1, num_decoder_layers=1), padded(sentences([4, 2]))
    with torch.no_grad():
        model.decoder.layers[0].feed_forward_norm.bias += 99 * model.embedding.weight[EOS]
    with torch.inference_mode():
        assert model.generate(source, min_new_tokens=3).shape[1] == 4
    assert model.generate(source, min_new_tokens=2).shape[1] == 3
    for temperature in 1e3, 1e-3:
        options = {"do_sample": True, "temperature": temperature, "min_new_tokens": 3, "max_new_tokens": 4}
        expected = eagerly(model, source, **options)
        assert torch.equal(model.generate(source, **options), expected)


def test_generation_checks_offsets_on_the_gpu_too():
    shifted = ff.Packed(torch.tensor([3, 4, 5]), torch.tensor([1, 2, 3], dtype=torch.int32), 2).to("cuda")
    with pytest.raises(ValueError, match=r"source\.offsets must start at 0"):
        build().generate(shifted)


def test_generation_calls_a_hook_for_every_token(quickly):
    model, source, calls = endless(num_decoder_layers=1), padded(sentences([2])), []
    options = {"min_new_tokens": 5, "max_new_tokens": 5}
    expected = model.generate(source, **options)
    model.decoder.layers[0].feed_forward.up.register_forward_hook(lambda *_: calls.append(1))
    assert torch.equal(model.generate(source, **options), expected)
    assert len(calls) == 5


def test_what_is_kept_is_bounded_and_can_be_released(quickly, monkeypatch):
    model = endless(num_decoder_layers=1)

    def held_after(count):
        model.generate(padded(sentences([2] * count)), max_new_tokens=1)
        packed._bucketed_paddings.cache_clear()  # the torch path's indices for the latest batches
        return torch.cuda.memory_allocated() - nothing_kept

    model.generate(padded([[3]]), max_new_tokens=1)
    model.release_cache()
    packed._bucketed_paddings.cache_clear()
    nothing_kept = torch.cuda.memory_allocated()
    for_two = held_after(2)
    assert 0 < for_two < held_after(4)
    monkeypatch.setattr(workspace, "_MOST_KEPT_STATES", 1)
    assert held_after(2) == for_two
    monkeypatch.setattr(workspace, "_KEPT_SHARE_OF_MEMORY", 1e-9)
    assert held_after(2) == 0
    monkeypatch.setattr(workspace, "_KEPT_SHARE_OF_MEMORY", 1)
    assert held_after(2) == for_two
    model.release_cache()
    assert torch.cuda.memory_allocated() == nothing_kept

    held_after(2)
    weight = weakref.ref(model.decoder.layers[0].feed_forward.up.weight)
    model = None
    assert weight() is None
    assert torch.cuda.memory_allocated() < nothing_kept
