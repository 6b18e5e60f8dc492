"""The replay of layers as CUDA graphs, apart from any model. They run on a GPU, or else on the mock."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusedformer.adapters.cuda_graphs import stack
from fusedformer.log import log_once
from fusedformer.ops.support.guard import state_of

pytestmark = pytest.mark.gpu
WIDTH = 8


def run_layers(layers, inputs):
    rows, shift = inputs
    for layer in layers:
        rows = layer(rows) * layer.scales[0] + shift
    return rows


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(0.3)) for _ in range(2)]
        for layer in layers:
            layer.scales = [torch.rand(WIDTH).cuda()]
        self.layers = nn.ModuleList(layers)
        self.layers[0][0].unused = nn.Parameter(torch.ones(3))
        self.shift = nn.Parameter(torch.randn(WIDTH))
        self.run = run_layers
        self.is_graphed = False
        self.replays = 0

    def forward(self, rows):
        inputs = [rows, self.shift * 2]
        if self.is_graphed:
            states = [state_of(layer) for layer in self.layers]
            out = stack.graphs_of(self).replay(self.run, list(self.layers), states, inputs, (), check=True)
            if out is not None:
                self.replays += 1
                return out
        return self.run(self.layers, inputs)


def loss(model, rows):
    x = torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(rows)).cuda()
    return model(x * torch.rand(1, device="cuda")).float().square().mean()


def step(model, *row_counts):
    for rows in row_counts:
        loss(model, rows).backward()


@pytest.fixture
def models():
    """(graphed, eager). The first has captured batches of 4 and of 6 rows."""
    log_once.cache_clear()
    torch.manual_seed(0)
    eager = Stack().cuda()
    graphed = copy.deepcopy(eager)
    graphed.is_graphed = True
    step(graphed, 4, 6, 4, 6)
    assert graphed.replays == 2
    return graphed, eager


def compare(models, program):
    """Returns how many calls were replayed."""
    results, replays_before = [], models[0].replays
    for model in models:
        model.zero_grad()
        torch.manual_seed(1)
        result = program(model)
        results.append((result, [x.grad for x in model.parameters()], torch.rand(2, device="cuda")))
    torch.testing.assert_close(*results)
    return models[0].replays - replays_before


def retain_the_graph(model):
    first = loss(model, 4)
    first.backward(retain_graph=True)
    second = loss(model, 6)  # takes the lane that the first has left
    first.backward(retain_graph=True)
    first.backward()
    second.backward()


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for rows in 4, 6, 4:
        with torch.autocast("cuda", torch.bfloat16):
            value = loss(model, rows)
        value.backward()
        optimizer.step()


def infer(model):
    pending = loss(model, 4)
    with torch.inference_mode():
        values = [loss(model, 4).item() for _ in range(3)]
    pending.backward()
    return values


PROGRAMS = {  # and how many of their calls are replays
    "accumulation": (lambda model: step(model, 4, 6, 4), 3),
    "a new shape": (lambda model: step(model, 5, 5, 5), 2),
    "several forwards": (lambda model: (loss(model, 4) * loss(model, 4) * loss(model, 6)).backward(), 3),
    "more forwards than lanes": (lambda model: sum(loss(model, 4) for _ in range(6)).backward(), stack.MOST_LANES),
    "dropped forwards": (lambda model: ([loss(model, 4).item() for _ in range(6)], step(model, 6)), 7),
    "retain_graph": (retain_the_graph, 2),
    "autocast and updates": (lambda model: [train(model), train(model)], 4),
    "inference": (infer, 3),
    "checkpointing": (lambda model: checkpoint(loss, model, 4, use_reentrant=False).backward(), 0),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients_and_dropout_equal_eagers(name, models):
    program, replays = PROGRAMS[name]
    assert compare(models, program) == replays


def move_a_weight(model):
    weight = model.layers[1][0].weight
    weight.data = weight.data * 2


CHANGES = {
    "eval": lambda model: model.eval(),
    "rate": lambda model: setattr(model.layers[1][2], "p", 0.6),
    "frozen": lambda model: model.layers[0].requires_grad_(False),
    "attribute": lambda model: setattr(model.layers[1], "scales", [torch.ones(WIDTH, device="cuda")]),
    "moved": move_a_weight,
    "replaced": lambda model: setattr(model.layers[1][0], "bias", nn.Parameter(torch.ones(WIDTH, device="cuda"))),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_stale_graph_is_never_replayed(name, models):
    for model in models:
        CHANGES[name](model)
    assert compare(models, lambda model: step(model, 4, 4)) == 1


def test_a_state_that_comes_back_finds_its_graphs(models):
    def program(model):
        step(model.eval(), 4)
        step(model.train(), 4)

    assert compare(models, program) == 1


def test_the_graphs_of_states_that_are_gone_make_room(models):
    for tenths in range(1, 10):
        for model in models:
            model.layers[1][2].p = tenths / 10
        assert compare(models, lambda model: step(model, 4, 4)) >= 1
    (lane,) = stack.graphs_of(models[0]).lanes
    assert len(lane.captures) <= 7


def test_a_parameters_hook_sees_each_backward_and_no_capture(models):
    seen = []
    models[0].layers[0][0].weight.register_hook(seen.append)
    step(models[0], 5, 5, 5)
    assert len(seen) == 3


def reads_a_value(layers, inputs):
    return run_layers(layers, inputs) * (inputs[0][0, 0].item() != 0)


def differs_in_a_graph(layers, inputs):
    return run_layers(layers, inputs) * (1 + torch.cuda.is_current_stream_capturing())


def uses_a_hidden_parameter(layers, inputs):
    return run_layers(layers, inputs) * layers[0].hidden[0].sum()


@pytest.mark.parametrize(
    ("run", "reason"),
    [(reads_a_value, "capture failed"), (differs_in_a_graph, "differed"), (uses_a_hidden_parameter, "no parameter")],
)
def test_after_a_bad_capture_the_stack_runs_eagerly_and_says_so_once(run, reason, models, caplog):
    for model in models:
        model.run = run
        model.layers[0].hidden = [model.shift]
    assert compare(models, lambda model: step(model, 5, 5, 5)) == 0
    assert [reason in message for message in caplog.messages] == [True]


def test_a_tensor_on_the_host_keeps_the_layers_eager(models, caplog):
    """A graph would hold its value, and miss any change."""
    for model in models:
        model.layers[0].scales = [torch.tensor(2.0, device="cpu")]
    assert compare(models, lambda model: step(model, 4, 4, 4)) == 0
    assert ["several devices" in message for message in caplog.messages] == [True]


def test_past_the_budget_larger_batches_run_eagerly(models, monkeypatch, caplog):
    (lane,) = stack.graphs_of(models[0]).lanes
    total = torch.cuda.get_device_properties("cuda").total_memory
    monkeypatch.setattr(stack, "MEMORY_SHARE", lane.pool.reserved_bytes / total)
    assert compare(models, lambda model: step(model, 40_000, 40_000, 40_000, 4, 4)) == 2
    assert ["of the card's memory" in message for message in caplog.messages] == [True]


def test_shapes_share_their_memory_and_freeing_returns_it(models):
    def reserved_bytes():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    (lane,) = stack.graphs_of(models[0]).lanes
    before, pool_bytes = reserved_bytes(), lane.pool.reserved_bytes
    step(models[0], *[3, 5, 7] * 2)
    assert (len(lane.captures), lane.pool.reserved_bytes) == (5, pool_bytes)
    del lane
    stack.free_graphs(models[0])
    assert reserved_bytes() <= before - pool_bytes < before


def test_what_eager_code_refuses_or_a_graph_lacks_is_an_error(models):
    value = loss(models[0], 4)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(value, models[0].shift, create_graph=True)
    value = loss(models[0], 4)
    models[0].layers[1][0].weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()
