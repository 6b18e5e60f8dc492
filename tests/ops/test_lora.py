"""LoRA inside the blocks, against PEFT's own layers."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusedformer as ff
from fusedformer.ops.blocks import Mlp, read_projection
from fusedformer.ops.dropout import draw_seeds
from fusedformer.ops.norm import dropout_forward
from tests.helpers import DEVICE, OpCalls, all_pairs, bytes_in, describe, randn, saved_for_backward

peft = pytest.importorskip("peft")
Conv1D = pytest.importorskip("transformers.pytorch_utils").Conv1D

WIDTH, HIDDEN = 32, 48
SIZES = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
ATTENTION = "q", "k", "v", "out"
SIZES |= dict.fromkeys(ATTENTION, (WIDTH, WIDTH))


class Layer(nn.Module):
    """One sublayer, through a block if `fused`, and otherwise through its modules."""

    def __init__(self, kind, transposed=False, bias=True):
        super().__init__()
        self.kind = kind
        self.names = {"ffn": ("up", "down"), "gated": ("gate", "up", "down")}.get(kind, ATTENTION)
        for name in self.names:
            into, out = SIZES[name]
            self.add_module(name, Conv1D(out, into) if transposed else nn.Linear(into, out, bias and name != "k"))
            nn.init.normal_(getattr(self, name).weight, std=into**-0.5)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, memory=None, fused=True):
        gate = getattr(self, "gate", None)
        if fused and "up" in self.names:
            return ff.feed_forward_block(x, self.up, self.down, gate=gate, activation="gelu", post_norm=self.norm)
        if fused:
            attend = {"attend": ff.attention} if self.kind == "attend" else {}
            qkv = self.q, self.k, self.v
            return ff.attention_block(x, qkv, self.out, num_heads=2, memory=memory, pre_norm=self.norm, **attend)
        if "up" in self.names:
            hidden = nn.functional.gelu(self.up(x)) if gate is None else nn.functional.gelu(gate(x)) * self.up(x)
            return self.norm(x + self.down(hidden))
        normed = self.norm(x)
        source = normed if memory is None else memory
        q, k, v = (y.unflatten(2, (2, -1)).transpose(1, 2) for y in (self.q(normed), self.k(source), self.v(source)))
        return x + self.out(ff.reference.attention(q, k, v).transpose(1, 2).flatten(2))


def with_lora(layer, targets=None, name="default", **options):
    transposed = isinstance(getattr(layer, layer.names[0]), Conv1D)
    options = {"r": 4, "lora_alpha": 6, "init_lora_weights": False, "fan_in_fan_out": transposed} | options
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=list(targets or layer.names), **options), layer, name)
    return layer.to(DEVICE)


def adapted(layer):
    return [module for name in layer.names if hasattr(module := getattr(layer, name), "lora_A")]


class KnownMask(nn.Module):
    def __init__(self, seed, rate):
        super().__init__()
        self.seed, self.rate = seed, rate

    def forward(self, x):
        keep = dropout_forward(torch.ones(x.shape, device=x.device), None, self.seed, self.rate) != 0
        return x * keep / (1 - self.rate)


def with_the_kernels_masks(layer, rate):
    """A copy whose adapters drop what the kernels drop after `manual_seed(1)`."""
    layer = copy.deepcopy(layer)
    modules = adapted(layer)
    groups = [modules]
    if layer.kind == "attend":  # Q, K and V are one op, and the output projection another
        groups = [[module for module in modules if (module is layer.out) == is_out] for is_out in (False, True)]
    torch.manual_seed(1)
    for group in filter(None, groups):
        for module, seed in zip(group, draw_seeds(len(group), torch.device(DEVICE)), strict=True):
            module.lora_dropout["default"] = KnownMask(seed, rate)
    return layer


@pytest.mark.parametrize(
    "setting",
    all_pairs(
        kind=["ffn", "gated", "self", "cross", "attend"],
        precision=["float32", "bfloat16", "fp32 adapters beside bf16", "autocast"],
        targets=["all", "first", "last", "second"],
        rate=[0.0, 0.25],
        trains_base=[False, False, True],
        trains_x=[True, False],
        use_rslora=[False, True],
        transposed=[False, True],
        bias=[True, False],
    ),
    ids=describe,
)
def test_outputs_and_gradients_meet_the_accuracy_rule_against_peft(backend, setting):
    layer = Layer(setting["kind"], setting["transposed"], setting["bias"])
    names = layer.names
    targets = {"all": names, "first": names[:1], "last": names[-1:], "second": names[1:2]}[setting["targets"]]
    rate = setting["rate"] if backend == "kernels" else 0.0  # the next test has the torch path's dropout
    with_lora(layer, targets, lora_dropout=rate, use_rslora=setting["use_rslora"])
    dtype = torch.bfloat16 if "16" in setting["precision"] else torch.float32
    inputs = {"x": randn(2, 7, WIDTH, dtype=dtype, trainable=setting["trains_x"])}
    if setting["kind"] == "cross":
        inputs["memory"] = randn(2, 5, WIDTH, dtype=dtype, trainable=setting["trains_x"])
    for name, parameter in layer.named_parameters():
        is_wide = "lora" in name and "fp32 adapters" in setting["precision"]
        inputs[name] = parameter.detach().to(torch.float32 if is_wide else dtype)
        inputs[name].requires_grad_("lora" in name or setting["trains_base"])

    def run(module, fused, x, memory=None, **parameters):
        torch.manual_seed(1)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=setting["precision"] == "autocast"):
            return torch.func.functional_call(module, parameters, (x, memory, fused))

    reference = with_the_kernels_masks(layer, rate) if rate else layer
    assert all(read_projection(module).lora for module in adapted(layer))
    ff.testing.assert_accurate(functools.partial(run, layer, True), functools.partial(run, reference, False), inputs)


def test_the_torch_path_drops_the_adapter_s_input_alone():
    layer = with_lora(Layer("ffn"), ["up"], lora_dropout=0.5)
    x = randn(3, WIDTH)
    mask = torch.rand_like(x).round() * 2
    with ff.backend("torch"), mock.patch("fusedformer.ops.blocks.projection.torch_dropout") as dropout:
        dropout.side_effect = lambda x, rate: x * mask * (rate == 0.5)
        out = layer(x)
    layer.up.lora_dropout["default"].register_forward_hook(lambda _, inputs, __: inputs[0] * mask)
    torch.testing.assert_close(out, layer(x, fused=False))


def disable(layer):
    for module in adapted(layer):
        module.enable_adapters(False)


def merge(layer):
    for module in adapted(layer):
        module.merge()


def merge_and_disable(layer):
    merge(layer)
    disable(layer)


def activate(*names):
    def change(layer):
        with_lora(layer, ["up"], "other", r=2)
        for module in adapted(layer):
            module.set_adapter(list(names))

    return change


def rescale(layer):
    layer.up.scale_layer(0.25)


def hook_an_adapter(layer):
    layer.up.lora_A["default"].register_forward_hook(lambda _, __, out: -out)


def add_unknown_child(layer):
    layer.up.lora_gate = nn.Identity()


@pytest.mark.parametrize(
    ("options", "change", "is_read"),
    [
        ({}, disable, True),
        ({}, merge, True),
        ({}, rescale, True),
        ({}, activate("other"), True),
        ({"lora_dropout": 0.5}, nn.Module.eval, True),
        ({}, activate("default", "other"), False),
        ({}, merge_and_disable, False),
        ({}, hook_an_adapter, False),
        ({}, add_unknown_child, False),
        ({"use_dora": True}, nn.Module.eval, False),
        ({"lora_bias": True}, nn.Module.eval, False),
    ],
)
@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_every_state_of_an_adapter_is_read_or_called(backend, options, change, is_read):
    layer = with_lora(Layer("ffn"), **options)
    x = randn(3, WIDTH)
    layer(x)
    change(layer)
    assert (read_projection(layer.up) is not None) == is_read
    expected = copy.deepcopy(layer)(x, fused=False)
    torch.testing.assert_close(layer(x), expected)


def test_a_release_of_peft_that_computes_something_else_is_called(monkeypatch, caplog):
    layer = with_lora(Layer("ffn"))
    kind = type(layer.up)
    monkeypatch.setattr(kind, "forward", lambda self, x, stock=kind.forward: stock(self, x).clamp(min=0))
    state = torch.get_rng_state()
    assert read_projection(layer.up) is None
    assert torch.equal(torch.get_rng_state(), state)
    assert "is called and not fused" in caplog.text


def test_fp32_adapters_beside_fp16_stay_in_fp32(launches):
    layer = with_lora(Layer("ffn")).half()
    for module in adapted(layer):
        module.lora_A.float()
        module.lora_B.float()["default"].weight.data.mul_(1e-7)  # as just after the first step, but for the size
    x = randn(3, WIDTH, dtype=torch.float16)
    ours, theirs = (
        torch.autograd.grad(layer(x, fused=fused)[:, 0].sum(), layer.up.lora_A["default"].weight)[0]
        for fused in (True, False)
    )
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_frozen_weights_get_no_gradient_and_keep_no_input(launches):
    layer = with_lora(Layer("ffn"), ["down"])
    x = randn(40, WIDTH)
    with saved_for_backward() as saved:
        out = layer(x)
    assert x.untyped_storage().data_ptr() not in saved
    with OpCalls() as calls:
        out.sum().backward()
    shapes = [(args[-2].shape[0], args[-1].shape[1]) for op, args in calls.calls if "mm" in op.__name__]
    assert shapes
    assert not {(WIDTH, HIDDEN), (HIDDEN, WIDTH)} & set(shapes)


@pytest.mark.parametrize("kind", ["gated", "self"])
def test_frozen_16_bit_weights_are_read_where_they_lie(launches, kind):
    layer = with_lora(Layer(kind, bias=False)).bfloat16()
    for module in adapted(layer):
        module.lora_A.float()
        module.lora_B.float()
    x = randn(2, 5, WIDTH, dtype=torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16), OpCalls() as calls:
        out = layer(x)
    (copied,) = [args[0] for op, args in calls.calls if "cast_and_stack" in op.__name__]
    assert [tensor.dtype for tensor in copied] == [torch.float32] * 2 * len(layer.names)
    assert "_to_copy" not in calls.names()
    leaves = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    expected = torch.autograd.grad(layer(x, fused=False)[..., 0].sum(), leaves)
    for ours, theirs in zip(torch.autograd.grad(out[..., 0].sum(), leaves), expected, strict=True):
        assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_dropout_keeps_no_mask_and_no_second_input(launches):
    kept = []
    for rate in 0.0, 0.5:
        with saved_for_backward() as saved:
            with_lora(Layer("self"), lora_dropout=rate)(randn(2, 20, WIDTH))
        kept.append(bytes_in(saved))
    assert kept[1] - kept[0] == 4 * 16  # the seeds


def test_selective_checkpointing_may_keep_the_matmuls(launches):
    def keep_matmuls(context, op, *args, **kwargs):
        is_matmul = op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        return CheckpointPolicy.MUST_SAVE if is_matmul else CheckpointPolicy.PREFER_RECOMPUTE

    layer = with_lora(Layer("gated"), lora_dropout=0.25)
    x = randn(5, WIDTH)
    contexts = functools.partial(create_selective_checkpoint_contexts, keep_matmuls)
    gradients = []
    for run in layer, functools.partial(checkpoint, layer, use_reentrant=False, context_fn=contexts):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(run(x).square()[:, 0].sum(), [x, layer.up.lora_A["default"].weight]))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_a_bare_mlp_fuses_its_adapters(launches):
    layer = with_lora(Layer("gated"))
    up, down, gate = map(read_projection, (layer.up, layer.down, layer.gate))
    x = randn(2, 3, WIDTH)
    out = Mlp(up, down, "silu", gate).run(x)
    expected = layer.down(nn.functional.silu(layer.gate(x)) * layer.up(x))
    assert out.grad_fn.next_functions[0][0].name() == "BlockBackward"
    leaves = [x, up.lora.a, down.lora.b]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), leaves)] for y in (out, expected)))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gated", "self"])
def test_a_replayed_block_gives_the_first_call_s_results(kind):
    layer = with_lora(Layer(kind), lora_dropout=0.25).cuda()
    x = torch.randn(2, 5, WIDTH).cuda().requires_grad_()
    leaves = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    results = []
    for scope in ff.testing.record_launches, contextlib.nullcontext, contextlib.nullcontext:
        torch.manual_seed(1)
        with scope():
            with torch.autocast("cuda", torch.bfloat16):
                out = layer(x)
            results.append([out, *torch.autograd.grad(out, leaves, torch.ones_like(out))])
    torch.testing.assert_close(results[2], results[0], rtol=0, atol=0)
