"""Whatever a model of one's own does with its logits, the loss and the gradients are the stock ones."""

import contextlib
import copy
import gc
import io
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from fusedformer.adapters.loss import deferred
from fusedformer.log import log_once
from tests.helpers import DEVICE

CLASSES = 11


class Model(nn.Module):
    """`loss_of(model, hidden, labels)` returns (loss, logits)."""

    def __init__(self, loss_of):
        super().__init__()
        self.body, self.lm_head = nn.Linear(8, 8), nn.Linear(8, CLASSES)
        self.offset = nn.Parameter(torch.randn(CLASSES))
        self.loss_of = loss_of

    def forward(self, x, labels):
        loss, logits = self.loss_of(self, self.body(x) * 3, labels)
        return {"loss": loss, "logits": logits}


def mean_loss(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), **options)


def after(*changes):
    """The `loss_of` that passes the logits through `changes`, each of (logits, model)."""

    def loss_of(model, hidden, labels):
        logits = model.lm_head(hidden)
        for change in changes:
            logits = change(logits, model)
        return mean_loss(logits, labels[:, : logits.shape[1]]), logits

    return loss_of


def pair(loss_of):
    torch.manual_seed(0)
    stock = Model(loss_of).to(DEVICE)
    model = copy.deepcopy(stock)
    assert not ff.swap(model, fuse_loss=True).left
    return model, stock, (torch.randn(2, 9, 8).to(DEVICE), torch.randint(CLASSES - 1, (2, 9)).to(DEVICE))


def compare(loss_of, autocast=False, wrap=lambda model: model, **tolerance):
    """Returns whether the swapped model dropped its logits."""
    model, stock, inputs = pair(loss_of)
    outputs = []
    for each in wrap(model), stock:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            outputs.append(each(*inputs))
        outputs[-1]["loss"].sum().backward()
    ours, theirs = outputs
    torch.testing.assert_close(ours["loss"], theirs["loss"], **tolerance)
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (model, stock)), **tolerance)
    if ours["logits"] is not None:
        assert type(ours["logits"]) is torch.Tensor
        torch.testing.assert_close(ours["logits"], theirs["logits"], **tolerance)
    return ours["logits"] is None


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 5


class Reversing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def in_place(change):
    def run(logits, model):
        logits = logits * 1.5
        change(logits, model)
        return logits

    return run


def changed_after_a_copy(logits, model):
    logits = logits * 1.5
    earlier = logits * 2
    logits.add_(model.offset)
    return earlier


KNOWN = {
    "scale": lambda logits, _: 0.5 * logits / 3,
    "shift": lambda logits, _: logits[..., :-1, :].contiguous(),
    "shift by position": lambda logits, _: logits[:, 1:],
    "cast": lambda logits, _: logits.float().to(logits.device).to(dtype=torch.float32),
    "views": lambda logits, _: logits.flatten(0, 1).view(*logits.shape),
    "questions": lambda logits, _: logits / (logits.shape[:-1].numel() + logits.dim() + torch.is_tensor(logits)),
}
KNOWN_ONCE = {
    "soft cap": lambda logits, _: 3 * torch.tanh(logits / 4),
    "bias": lambda logits, model: logits + model.offset,
}
UNKNOWN = {
    "clamp": lambda logits, _: logits.clamp(max=0.1),
    "late bias": lambda logits, model: logits * 2 + model.offset,
    "negative scale": lambda logits, _: logits * -2,
    "learnt scale": lambda logits, model: model.offset[0] * logits,
    "floor": lambda logits, _: torch.div(logits, 2, rounding_mode="floor") + logits,
    "classes as rows": lambda logits, _: logits.mT.reshape(logits.shape),
    "coarser dtype": lambda logits, _: logits.half().float(),
    "detach": lambda logits, model: logits.detach() + model.offset,
    "in place": in_place(lambda logits, model: logits.add_(model.offset)),
    "through a view": in_place(lambda logits, _: logits[:, :1].div_(0.2)),
    "assignment": in_place(lambda logits, _: logits.__setitem__((..., 3), -5.0)),
    "without gradients": in_place(lambda logits, _: logits.detach().mul_(2)),
    "function in place": in_place(lambda logits, _: torch.clamp_(logits, max=0.1)),
    "after a copy": changed_after_a_copy,
    "function": lambda logits, _: Doubling.apply(logits),
}
UNKNOWN_IN_EAGER_CODE = {
    "in a list": in_place(lambda logits, _: torch._foreach_mul_([logits], 2)),
    "a class dropped": lambda logits, _: logits[..., :-1],
    "function that returns its input": lambda logits, _: Reversing.apply(logits),
    "hook": in_place(lambda logits, _: logits.register_hook(lambda grad: grad * 2)),
    "data": in_place(lambda logits, _: logits.data.mul_(2)),
    "shape in place": in_place(lambda logits, _: logits.unsqueeze_(0).squeeze_(0)),
    "list": lambda logits, _: logits * abs(logits.tolist()[0][0][0]),
    "pointer": lambda logits, _: logits * (1 + (logits.data_ptr() != 0)),
    "printed": in_place(lambda logits, _: repr(logits)),
    "saved": in_place(lambda logits, _: torch.save(logits, io.BytesIO())),
}


@pytest.mark.parametrize("name", KNOWN | KNOWN_ONCE)
def test_a_known_use_computes_no_logits(name, monkeypatch, caplog):
    monkeypatch.setattr(deferred, "F", None)
    assert compare(after((KNOWN | KNOWN_ONCE)[name]))
    assert not caplog.messages


@pytest.mark.parametrize("name", UNKNOWN | UNKNOWN_IN_EAGER_CODE)
def test_any_other_use_gets_the_logits_and_is_logged(name, caplog):
    log_once.cache_clear()
    assert not compare(after((UNKNOWN | UNKNOWN_IN_EAGER_CODE)[name]))
    assert "Model falls back" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["soft cap", "through a view"])
def test_on_a_gpu(name):
    assert compare(after((KNOWN_ONCE | UNKNOWN)[name])) == (name in KNOWN_ONCE)


def test_random_chains_of_uses():
    generator = random.Random(0)
    uses = [*KNOWN.values(), *KNOWN_ONCE.values()] * 4 + [*UNKNOWN.values()]
    outcomes = {compare(after(*generator.choices(uses, k=4)), atol=1e-4, rtol=1e-3) for _ in range(60)}
    assert outcomes == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize("name", KNOWN | KNOWN_ONCE | UNKNOWN)
def test_as_one_compiled_graph(name):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    torch.compiler.reset()
    matmuls = []

    def count_matmuls(graph, _):
        matmuls.append(graph.code.count("aten.addmm") + graph.code.count("aten.mm"))
        return make_boxed_func(graph.forward)

    backend = aot_autograd(fw_compiler=count_matmuls)
    loss_of = after((KNOWN | KNOWN_ONCE | UNKNOWN)[name])
    is_dropped = compare(loss_of, wrap=lambda model: torch.compile(model, fullgraph=True, backend=backend))
    assert is_dropped == (name not in UNKNOWN)
    assert matmuls[0] == (1 if is_dropped else 2)  # the body's, and the output layer's


class OwnCriterion(nn.CrossEntropyLoss):
    def __init__(self):
        super().__init__(torch.linspace(1, 2, CLASSES).to(DEVICE), ignore_index=0, label_smoothing=0.1)


def test_a_criterion_of_ones_own_keeps_its_settings():
    assert compare(lambda model, x, labels: (OwnCriterion()(model.lm_head(x).flatten(0, 1), labels.flatten()), None))


def test_a_use_after_the_cross_entropy():
    def loss_of(model, hidden, labels):
        logits = model.lm_head(hidden)
        return mean_loss(logits, labels) + logits.square().mean(), logits

    assert not compare(loss_of)


@pytest.mark.parametrize("name", ["scale", "clamp"])
@pytest.mark.parametrize("exempt", ["output layer", "loss"])
def test_the_output_layer_keeps_the_autocast_of_its_own_call(exempt, name):
    def loss_of(model, hidden, labels):
        def scope(part):
            return torch.autocast(DEVICE, enabled=False) if part == exempt else contextlib.nullcontext()

        with scope("output layer"):
            logits = model.lm_head(20 * hidden.float())
        with scope("loss"):
            return mean_loss((KNOWN | UNKNOWN)[name](logits.float(), model), labels, reduction="none"), logits

    model, stock, inputs = pair(loss_of)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours, theirs = model(*inputs), stock(*inputs)
    assert (ours["logits"] is None) == (name == "scale")
    torch.testing.assert_close(ours["loss"], theirs["loss"], rtol=0, atol=0.1 if exempt == "loss" else 1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_loss_inside_a_checkpoint(reentrant):
    def loss_of(model, hidden, labels):
        return checkpoint(lambda x: mean_loss(model.lm_head(x), labels), hidden, use_reentrant=reentrant), None

    compare(loss_of)


def test_an_output_layer_called_without_gradients_gives_none():
    def loss_of(model, hidden, labels):
        with torch.no_grad():
            logits = model.lm_head(hidden)
        return mean_loss(logits, labels) * hidden.mean(), None

    compare(loss_of)


def test_hidden_states_that_change_afterwards_do_not_reach_the_logits():
    def loss_of(model, hidden, labels):
        model.lm_head.requires_grad_(False)
        logits = model.lm_head(hidden)
        hidden.mul_(2)
        return mean_loss(logits, labels), logits

    assert compare(loss_of)


def test_a_weight_that_changes_before_the_loss_is_an_error():
    model, _, inputs = pair(after(lambda logits, model: (model.lm_head.weight.detach().mul_(2), logits)[1]))
    with pytest.raises(RuntimeError, match="output layer changed"):
        model(*inputs)


def test_logits_that_the_model_keeps_are_those_of_its_call():
    model, stock, inputs = pair(after(lambda logits, model: vars(model).setdefault("kept", logits)))
    for each in model, stock:
        each(*inputs)
        each.lm_head.weight.detach().zero_()
    torch.testing.assert_close(model.kept.clone(), stock.kept)


def test_a_call_leaves_nothing_for_the_garbage_collector():
    seen = []
    model, _, inputs = pair(after(KNOWN_ONCE["soft cap"], lambda x, _: seen.append(weakref.ref(x.formula.hidden)) or x))
    gc.disable()
    try:
        model(*inputs)
        assert seen[0]() is None
    finally:
        gc.enable()
