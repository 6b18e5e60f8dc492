"""Norms, MLPs and layers, changed in small ways at random: each is left, or fused and equal to its own code."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedformer as ff
from tests.helpers import DEVICE, kernels_running

WIDTH, HEADS = 16, 2

HARMLESS = [
    lambda x: x * 1.0,
    lambda x: x.contiguous(),
    lambda x: x.float(),
    lambda x: x.clone(),
    lambda x: F.dropout(x, 0.0),
    lambda x: x.reshape(x.shape),
]
HARMFUL = [
    lambda x: x * 1.01,
    lambda x: x + 0.01,
    lambda x: -x,
    lambda x: x.clamp(-30, 30),
    lambda x: x.detach(),
    lambda x: 0.5 * (x + x.detach()),
    lambda x: x.half().float(),
    lambda x: x.flip(-1),
    lambda x: x.flip(0),
    lambda x: x.roll(1, -2),
    lambda x: x.relu(),
    lambda x: x.tanh(),
    lambda x: x * 2 if x.shape[0] == 1 else x,
    lambda x: x * 2 if x.numel() > 500 else x,
    lambda x: x * 2 if x.abs().max() > 20 else x,
    lambda x: x * 2 if torch.is_grad_enabled() else x,
]
PLACES = [
    *("norm input", "variance", "normed", "norm weight", "norm output"),
    *("up", "gate", "activated", "hidden", "mlp output"),
    *("q", "k", "v", "attended", "attention output", "first residual", "second residual", "output"),
]


class Mutable(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.changes = changes

    def at(self, place, x):
        return self.changes[place](x) if place in self.changes else x


class Norm(Mutable):
    def __init__(self, changes):
        super().__init__(changes)
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        x = self.at("norm input", x)
        variance = self.at("variance", x.pow(2).mean(-1, keepdim=True))
        normed = self.at("normed", x * (variance.abs() if "variance" in self.changes else variance).add(1e-2).rsqrt())
        return self.at("norm output", normed * self.at("norm weight", self.weight[None])[0])


class Mlp(Mutable):
    def __init__(self, changes):
        super().__init__(changes)
        self.up, self.gate, self.down = nn.Linear(WIDTH, 32), nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)

    def forward(self, x):
        activated = self.at("activated", F.silu(self.at("gate", self.gate(x))))
        return self.at("mlp output", self.down(self.at("hidden", activated * self.at("up", self.up(x)))))


class Layer(Mutable):
    def __init__(self, changes):
        super().__init__(changes)
        self.first_norm, self.second_norm, self.mlp = Norm(changes), Norm(changes), Mlp(changes)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.first_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k, v = (self.at(name, each) for name, each in zip("qkv", heads, strict=True))
        attended = self.at("attended", F.scaled_dot_product_attention(q, k, v, is_causal=True))
        x = self.at("first residual", x) + self.at("attention output", self.out(attended.transpose(1, 2).flatten(2)))
        return self.at("output", self.at("second residual", x) + self.mlp(self.second_norm(x)))


def results(model, x, with_gradients):
    x = x.clone().requires_grad_()
    with torch.set_grad_enabled(with_gradients):
        out = model(x)
    if not out.requires_grad:
        return [out]
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    return [out, *torch.autograd.grad(out, [x, *model.parameters()], direction, materialize_grads=True)]


def check(changes):
    """Returns the paths that were fused."""
    torch.manual_seed(0)
    stock = nn.Sequential(Layer(changes), nn.RMSNorm(WIDTH)).to(DEVICE)
    model = copy.deepcopy(stock)
    report = ff.swap(model, check=False)
    for shape, scale, with_gradients in (((3, 12), 1, True), ((1, 3), 40, False)):
        x = scale * torch.randn(*shape, WIDTH).to(DEVICE)
        with kernels_running():
            ours = results(model, x, with_gradients)
        for mine, theirs in zip(ours, results(stock, x, with_gradients), strict=True):
            assert (mine - theirs).norm() <= 1e-4 * theirs.norm() + 1e-5, list(changes)
    return {entry.path for entry in report.fused}


def test_the_layer_as_it_is_is_fused_whole():
    assert check({}) == {"0", "0.first_norm", "0.second_norm", "0.mlp", "1"}


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))])
def test_a_mutant_is_left_or_equal(seed):
    draw = random.Random(seed)
    changes = {place: draw.choice(HARMLESS) for place in draw.sample(PLACES, 2)}
    check(changes | {draw.choice(PLACES): draw.choice(HARMFUL)})
