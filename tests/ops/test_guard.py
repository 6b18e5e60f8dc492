"""The guard describes a module again exactly when it has changed."""

import copy
import gc
import pickle
import types
import weakref

import pytest
import torch
from torch import nn

from fusedformer.ops.support.guard import Guarded


class Layer(nn.Module):
    scale = 1.0

    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(4, 4), nn.Dropout(0.1)
        self.config = types.SimpleNamespace(rope={"theta": 1.0})


def hook(*_):
    pass


CHANGES = {
    "a hook": lambda layer, patch: layer.linear.register_forward_hook(hook),
    "a backward hook": lambda layer, patch: layer.register_full_backward_hook(hook),
    "a patched instance": lambda layer, patch: setattr(layer.linear, "forward", torch.relu),
    "a patched class": lambda layer, patch: patch.setattr(nn.Dropout, "forward", hook),
    "a class attribute": lambda layer, patch: patch.setattr(Layer, "scale", 2.0),
    "another class": lambda layer, patch: setattr(layer.linear, "__class__", type("Other", (nn.Linear,), {})),
    "a child": lambda layer, patch: setattr(layer, "linear", nn.Linear(4, 4)),
    "a parameter": lambda layer, patch: setattr(layer.linear, "bias", nn.Parameter(layer.linear.bias.clone())),
    "a dtype": lambda layer, patch: layer.bfloat16(),
    "a frozen weight": lambda layer, patch: layer.linear.weight.requires_grad_(False),
    "the mode": lambda layer, patch: layer.dropout.eval(),
    "a rate": lambda layer, patch: setattr(layer.dropout, "p", 0.2),
    "a nested setting": lambda layer, patch: layer.config.rope.update(theta=2.0),
}


@pytest.fixture
def descriptions():
    return Guarded(lambda module: object())


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(change, descriptions, monkeypatch):
    layer = Layer()
    before = descriptions.get(layer)
    assert descriptions.get(layer) is before
    CHANGES[change](layer, monkeypatch)
    assert descriptions.get(layer) is not before


def test_a_global_hook_is_noticed(descriptions):
    layer = Layer()
    before = descriptions.get(layer)
    with nn.modules.module.register_module_forward_hook(hook):
        assert descriptions.get(layer) is not before
    assert descriptions.get(layer) is before


def test_a_state_that_returns_keeps_its_description(descriptions):
    layer = Layer()
    training, evaluating = descriptions.get(layer.train()), descriptions.get(layer.eval())
    layer.dropout.p, layer.config.rope = float("0.1"), {"theta": 1.0}  # equal, but other objects
    with torch.no_grad():
        layer.linear.weight.add_(1)
    assert descriptions.get(layer.train()) is training
    assert descriptions.get(layer.eval()) is evaluating


def test_copies_start_afresh_and_pickles_name_nothing_of_the_guard(descriptions):
    layer = nn.Sequential(nn.Linear(4, 4))
    before = descriptions.get(layer)
    assert b"fusedformer.ops" not in pickle.dumps(layer)
    for twin in (copy.copy(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert descriptions.get(twin) is not before
    assert descriptions.get(layer) is before


def test_a_module_and_its_old_parameters_are_freed_without_the_collector():
    layer, descriptions = Layer(), Guarded(lambda module: module.linear.weight)
    gc.disable()
    try:
        old = weakref.ref(descriptions.get(layer))
        layer.linear = nn.Linear(4, 4)
        new = weakref.ref(descriptions.get(layer))
        assert old() is None
        del layer
        assert new() is None
    finally:
        gc.enable()
