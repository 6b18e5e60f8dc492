"""Norms and MLPs are recognised by what they compute, and what only looks like one is left."""

import collections
import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedformer as ff
from tests.adapters.models import kernels_in, swapped_copy
from tests.helpers import DEVICE, all_pairs, kernels_running, randn

WIDTH = 16
SEEN, SCALE = [], 1.0
RECORDS = collections.defaultdict(collections.deque)


def module_with(forward):
    """One that has all the parts that any `forward` below needs."""
    module = type("Custom", (nn.Module,), {"forward": forward})()
    module.w, module.b = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.randn(WIDTH))
    module.eps, module.p = 0.01, 1.0
    module.up, module.gate, module.down = nn.Linear(WIDTH, 24), nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)
    module.both, module.act, module.drop = nn.Linear(WIDTH, 48), nn.SiLU(), nn.Dropout(1.0)
    return module.to(DEVICE)


def rms(x, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def by_hand(x, eps):
    return (x - x.mean(-1, keepdim=True)) / torch.sqrt(x.var(dim=-1, keepdim=True, unbiased=False) + eps)


def gate_last(self, x):
    first, second = self.both(x).chunk(2, dim=-1)
    return self.down(first * F.gelu(second))


def cubic_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * x * (1 + 0.044715 * x * x)))


RECOGNISED = {
    "rms": ("norm", lambda self, x: self.w * rms(x.float(), self.eps).to(x.dtype)),
    "one plus weight": ("norm", lambda self, x: (rms(x.float(), self.eps) * (1.0 + self.w.float())).type_as(x)),
    "divided by a root": ("norm", lambda self, x: x / ((x * x).mean(dim=-1, keepdim=True) + 1e-3).sqrt() * self.w),
    "no weight": ("norm", lambda self, x: F.rms_norm(x, (x.size(-1),))),
    "layer norm by hand": ("norm", lambda self, x: self.b + by_hand(x, self.eps) * self.w),
    "functional": ("norm", lambda self, x: F.layer_norm(x, self.w.shape, self.w + 1, self.b, self.eps)),
    "plain": ("ffn", lambda self, x: self.down(self.act(self.up(x)))),
    "gated": ("ffn", lambda self, x: self.down(self.up(x) * self.act(self.gate(x)))),
    "stacked gate": ("ffn", gate_last),
    "gelu by hand": ("ffn", lambda self, x: self.down(cubic_gelu(self.up(x)))),
    "squared relu": ("ffn", lambda self, x: self.down(F.relu(self.up(x)) ** 2)),
    "dropout module": ("ffn", lambda self, x: self.down(self.drop(self.act(self.up(x))))),
    "dropout function": ("ffn", lambda self, x: self.down(F.dropout(self.up(x).relu(), self.p, self.training))),
}


def in_place(self, x):
    x -= x.mean(-1, keepdim=True)
    return rms(x, self.eps)


def remembering(self, x):
    self.last = x
    return rms(x, self.eps)


def hooking(self, x):
    if x.requires_grad:
        x.register_hook(torch.sign)
    return rms(x, self.eps)


def forgiving(self, x):
    try:
        x = x.clamp(-99, 99)
    except:  # noqa: E722
        SEEN.clear()
    return rms(x, self.eps)


LOOK_ALIKES = {
    "a clamp": lambda self, x: rms(x, self.eps).clamp(-99, 99) * self.w,
    "a scale": lambda self, x: rms(x, self.eps) * self.w * 1.0001,
    "a dropout in training": lambda self, x: F.dropout(rms(x, self.eps), 1e-9, self.training),
    "a branch on a value": lambda self, x: x if x.mean(-1, keepdim=True) > 99 else rms(x, self.eps),
    "a branch on a size": lambda self, x: x if x.shape[0] == 99 else rms(x, self.eps),
    "a branch on chance": lambda self, x: x if random.random() < 1e-9 else rms(x, self.eps),
    "a branch on a large size": lambda self, x: x if x.numel() > 1e9 else rms(x, self.eps),
    "a constant from a size": lambda self, x: rms(x, 1.0 / x.shape[1]),
    "a slice of the tokens": lambda self, x: rms(x[:, :4096], self.eps),
    "a clamp made of ReLU": lambda self, x: self.down(self.act((y := self.up(x)) - F.relu(y - 1e6))),
    "a far soft cap": lambda self, x: self.down(self.act(1e4 * (self.up(x) / 1e4).tanh())),
    "a detached input": lambda self, x: rms(x.detach(), self.eps),
    "a coarse cast": lambda self, x: rms(x, self.eps).to(torch.bfloat16).to(x.dtype),
    "eps outside the root": lambda self, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.eps),
    "another axis": lambda self, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + self.eps),
    "the unbiased variance": lambda self, x: (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + 1).rsqrt(),
    "a changed input": in_place,
    "a stored input": remembering,
    "a logged input": lambda self, x: SEEN.append(x) or rms(x, self.eps),
    "an input that is logged deep inside": lambda self, x: RECORDS["norm"].append(x) or rms(x, self.eps),
    "a hook on a tensor": hooking,
    "a caught error": forgiving,
    "a clamped MLP": lambda self, x: self.down(self.act(self.up(x).clamp(max=99))),
    "a scaled MLP": lambda self, x: self.down(self.act(self.up(x))) / math.sqrt(2),
    "a residual": lambda self, x: x + self.down(self.act(self.up(x))),
    "a dropout at the input": lambda self, x: self.down(self.act(self.up(self.drop(x)))),
    "a call for nothing": lambda self, x: (self.gate(x), self.down(self.act(self.up(x))))[1],
    "another activation": lambda self, x: self.down(torch.tanh(self.up(x))),
}


def run(model, x):
    with kernels_running() as launches:
        return model(x), kernels_in(launches)


@pytest.mark.parametrize("name", RECOGNISED)
def test_any_spelling_is_fused(name):
    kernel, forward = RECOGNISED[name]
    stock, x = module_with(forward), randn(3, WIDTH)
    model = copy.deepcopy(stock)
    ff.swap(model, check=False)
    for training in (False, True):
        out, kernels = run(model.train(training), x)
        assert kernels == {kernel}
        torch.testing.assert_close(out, stock.train(training)(x))


@pytest.mark.parametrize("name", ["one plus weight", "gated"])
def test_any_number_of_leading_axes_is_fused(name):
    kernel, forward = RECOGNISED[name]
    stock = module_with(forward)
    model = swapped_copy(stock)
    for leading in (), (3,), (2, 3), (2, 1, 3):
        x = randn(*leading, WIDTH)
        out, kernels = run(model, x)
        assert kernels == {kernel}
        torch.testing.assert_close(out, stock(x))


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left(name):
    with pytest.raises(ValueError, match="nothing to fuse"):
        ff.swap(module_with(LOOK_ALIKES[name]))
    assert not SEEN
    assert not RECORDS


BY_STATE = {
    "the mode": lambda self, x: rms(x, self.eps if self.training is True else 1.0),
    "a dtype": lambda self, x: x if x.dtype == torch.float16 else rms(x, self.eps),
    "autograd": lambda self, x: rms(x, self.eps) if torch.is_grad_enabled() else x,
    "autocast": lambda self, x: rms(x, 1.0 if torch.is_autocast_enabled(DEVICE) else self.eps),
    "the number of axes": lambda self, x: rms(x, 1.0 if x.dim() == 2 else self.eps),
    "a dropout that is always on": lambda self, x: self.down(F.dropout(self.act(self.up(x)), 1.0)),
}


@pytest.mark.parametrize("name", BY_STATE)
def test_each_state_is_observed_by_itself(name, launches):
    stock = module_with(BY_STATE[name])
    model = swapped_copy(stock)
    states = all_pairs(train=[True, False], half=[False, True], grad=[True, False], cast=[False, True], axes=[2, 3])
    for state in states:
        dtype = torch.float16 if state["half"] else torch.float32
        x = randn(*[3] * (state["axes"] - 1), WIDTH, dtype=dtype)
        with torch.set_grad_enabled(state["grad"]), torch.autocast(DEVICE, torch.float16, state["cast"]):
            ours, theirs = (each.to(dtype).train(state["train"])(x) for each in (model, stock))
        torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_norms_return_the_stock_dtype(dtype, autocast):
    norms = [module_with(forward) for kernel, forward in RECOGNISED.values() if kernel == "norm"]
    for stock in (*norms, nn.LayerNorm(WIDTH, device=DEVICE), nn.RMSNorm(WIDTH, device=DEVICE)):
        model, x = copy.deepcopy(stock.to(dtype)), randn(3, WIDTH, dtype=torch.bfloat16 if autocast else dtype)
        ff.swap(model, check=False)
        with torch.autocast(DEVICE, torch.bfloat16, autocast), ff.backend("kernels"):
            assert model(x).dtype == stock(x).dtype


class Scaled(nn.LayerNorm):
    def scale(self):
        return SCALE

    def forward(self, x):
        return super().forward(x) * self.scale()


CHANGES = {
    "a setting": lambda model, patch: setattr(model[0], "eps", 0.5),
    "a global": lambda model, patch: patch.setitem(globals(), "SCALE", 2.0),
    "a method": lambda model, patch: patch.setattr(Scaled, "scale", lambda self: 2.0),
    "a method of one module": lambda model, patch: setattr(model[0], "scale", lambda: 2.0),
    "the class": lambda model, patch: patch.setattr(Scaled, "forward", lambda self, x: x),
    "the base class": lambda model, patch: patch.setattr(nn.LayerNorm, "forward", lambda self, x: x),
    "the activation's class": lambda model, patch: patch.setattr(nn.GELU, "forward", lambda self, x: x.sin()),
    "the linear class": lambda model, patch: patch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight.T),
    "the dropout class": lambda model, patch: patch.setattr(nn.Dropout, "forward", lambda self, x: -x),
    "the activation": lambda model, patch: model[1].__setitem__(1, nn.ReLU()),
    "one more layer": lambda model, patch: model[1].append(nn.Tanh()),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_counts_whenever_it_is_made_and_only_while_it_lasts(change, when, monkeypatch):
    mlp = nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH), nn.Dropout(0))
    stock, x = nn.Sequential(Scaled(WIDTH), mlp, nn.RMSNorm(WIDTH)).to(DEVICE), randn(3, WIDTH)
    model, unchanged = copy.deepcopy(stock), stock(x)
    if when == "after":
        ff.swap(model, check=False)
        assert run(model, x)[1] == {"norm", "ffn"}
    with monkeypatch.context() as patch:
        for each in (model, stock):
            CHANGES[change](each, patch)
        if when == "before":
            ff.swap(model, check=False)
        assert not torch.allclose(stock(x), unchanged)
        torch.testing.assert_close(run(model, x)[0], stock(x))
    torch.testing.assert_close(run(model, x)[0], stock(x))


class Switches:
    scale = 1.0


def switch_on_a_class(monkeypatch):
    return lambda self, x: rms(x, self.eps) * Switches.scale, lambda: monkeypatch.setattr(Switches, "scale", 2.0)


def switch_in_a_dictionary(monkeypatch):
    state = {"scale": 1.0}
    return lambda self, x: rms(x, self.eps) * state["scale"], lambda: state.update(scale=2.0)


def switch_in_a_closure(monkeypatch):
    scale = 1.0

    def flip():
        nonlocal scale
        scale = 2.0

    return lambda self, x: rms(x, self.eps) * scale, flip


@pytest.mark.parametrize("make", [switch_on_a_class, switch_in_a_dictionary, switch_in_a_closure])
def test_a_switch_outside_the_module_counts(make, monkeypatch):
    forward, flip = make(monkeypatch)
    model, x = module_with(forward), randn(3, WIDTH)
    ff.swap(model, check=False)
    before, kernels = run(model, x)
    assert kernels == {"norm"}
    flip()
    torch.testing.assert_close(run(model, x)[0], 2 * before)


def test_a_global_that_has_the_name_of_an_attribute_is_no_change(monkeypatch):
    model = module_with(RECOGNISED["plain"][1])
    ff.swap(model, check=False)
    for step in range(20):
        monkeypatch.setitem(globals(), "up", float(step))
        assert run(model, randn(1, WIDTH))[1] == {"ffn"}


def test_a_matcher_that_fails_leaves_the_part(monkeypatch, caplog):
    stock, x = module_with(RECOGNISED["plain"][1]), randn(3, WIDTH)
    model = swapped_copy(stock)
    monkeypatch.setattr("fusedformer.adapters.matching.mlps.find_mlp", lambda *_: [][0])
    assert torch.equal(run(model, x)[0], stock(x))
    assert "we could not read its code (IndexError" in caplog.text


def test_a_wrong_guess_of_the_arguments_makes_no_noise(recwarn):
    ff.swap(nn.Sequential(nn.LayerNorm(WIDTH), module_with(lambda self, features: features["tokens"])))
    assert not recwarn


def test_code_with_no_source_file_is_recognised():
    scope = {"rms": rms}
    exec("def forward(self, x): return rms(x, self.eps)", scope)
    model = module_with(scope["forward"])
    ff.swap(model, check=False)
    assert run(model, randn(3, WIDTH))[1] == {"norm"}


def test_torch_fx_traces_the_stock_code():
    mlp = nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH))
    stock = nn.Sequential(nn.LayerNorm(WIDTH), mlp, module_with(RECOGNISED["rms"][1]))
    model = copy.deepcopy(stock)
    assert len(ff.swap(model).fused) == 3
    assert torch.fx.symbolic_trace(model).code == torch.fx.symbolic_trace(stock).code
