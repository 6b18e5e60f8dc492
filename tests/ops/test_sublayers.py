"""A sublayer that is kept and run many times gives what a new one would."""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedformer as ff
from fusedformer.kernels.launching.bound import BoundLaunch
from fusedformer.ops.blocks import (
    AttentionBatch,
    AttentionSublayer,
    FeedForwardSublayer,
    Mlp,
    Projection,
    Residual,
    Step,
    run_layer,
)
from fusedformer.ops.blocks import attention_batch as batch_module
from tests.helpers import DEVICE, OpCalls, kernels_running, names, randn
from tests.ops import blocks
from tests.ops.inputs import attention_inputs, offsets_of

WIDTH = 32


def projection(out, into, dtype=torch.float32, transposed=False):
    shape = (into, out) if transposed else (out, into)
    return Projection(randn(*shape, dtype=dtype, scale=into**-0.5), randn(out, dtype=dtype), transposed=transposed)


class Layer:
    """Both sublayers, on weights that outlive them."""

    def __init__(self, dtype=torch.float32):
        self.q, self.k, self.v, self.out, self.up, self.down = (projection(WIDTH, WIDTH, dtype) for _ in range(6))
        self.around = Residual(post_norm=ff.Norm(randn(WIDTH, dtype=dtype)))
        self.weights = [each.weight for each in (self.q, self.k, self.v, self.out, self.up, self.down)]

    def build(self):
        attention = AttentionSublayer((self.q, self.k, self.v), self.out, 2, 2, self.around)
        feed_forward = FeedForwardSublayer(Mlp(self.up, self.down, "gelu"), self.around)
        return lambda x: feed_forward.run(attention.run(x, AttentionBatch(causal=True)))

    def results(self, run, x):
        out = run(x)
        return [out, *torch.autograd.grad(out[..., 0].sum(), [each for each in self.weights if each.requires_grad])]


@pytest.mark.parametrize("hands_sum_on", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("has_post_norm", [True, False])
def test_a_layer_in_one_function_gives_what_its_sublayers_give(launches, hands_sum_on, autocast, has_post_norm):
    layer = Layer()
    around = Residual(ff.Norm(None), layer.around.post_norm if has_post_norm else None, 0.25, hands_sum_on)
    x, memory = randn(2, 3, WIDTH, dtype=torch.bfloat16 if autocast else torch.float32), randn(2, 4, WIDTH)
    residual = randn(2, 3, WIDTH)
    attention = AttentionSublayer((layer.q, layer.k, layer.v), layer.out, 2, 2, around._replace(pre_norm=None))
    steps = [
        Step(attention, AttentionBatch(causal=True)),
        Step(attention, AttentionBatch(memory=memory)),
        Step(FeedForwardSublayer(Mlp(layer.up, layer.down, "gelu"), around)),
    ]
    results = []
    for groups in [steps], [[step] for step in steps]:
        torch.manual_seed(1)
        stream = x, residual
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            for group in groups:
                stream = run_layer(group, *stream)
        outputs = [each for each in stream if each is not None]
        leaves = [x, residual, memory, layer.out.bias, *layer.weights]
        results.append([*outputs, *torch.autograd.grad(sum(each[..., 0].sum() for each in outputs), leaves)])
        if len(groups) == 1:
            assert (outputs[0].grad_fn.next_functions[0][0].name() != "BlockBackward") == has_post_norm
    torch.testing.assert_close(*results)


@contextlib.contextmanager
def updated_through_data(layer):
    for weight in layer.weights:
        weight.data.mul_(-0.5)
    yield


@contextlib.contextmanager
def some_frozen(layer):
    layer.k.weight.requires_grad_(False)
    layer.down.weight.requires_grad_(False)
    yield


@pytest.mark.parametrize(
    "change",
    [
        updated_through_data,
        some_frozen,
        lambda _: torch.autocast(DEVICE, torch.bfloat16),
        lambda _: ff.backend("torch"),
    ],
    ids=["data", "frozen", "autocast", "backend"],
)
def test_a_kept_sublayer_follows_a_change(launches, change):
    layer = Layer()
    kept = layer.build()
    x = randn(2, 3, WIDTH)
    layer.results(kept, x)
    with change(layer):
        torch.testing.assert_close(layer.results(kept, x), layer.results(layer.build(), x), rtol=0, atol=0)


def test_a_kept_sublayer_still_refuses_input_that_does_not_fit(idle_backend):
    kept = Layer().build()
    kept(randn(1, 2, WIDTH))
    with pytest.raises(ValueError, match=r"post_norm.weight has shape \[32\], expected \[16\]"):
        kept(randn(1, 2, 16))
    with pytest.raises(ValueError, match="x has shape"):
        kept(randn(2, WIDTH))


def test_layers_that_share_a_batch_check_it_once(launches):
    layers = [Layer() for _ in range(3)]
    batch = AttentionBatch(cu_seqlens=offsets_of([2, 3]), max_seqlen=3)
    with mock.patch.object(batch_module, "checked_options", side_effect=batch_module.checked_options) as check:
        for layer in layers:
            AttentionSublayer((layer.q, layer.k, layer.v), layer.out, 2, 2, layer.around).run(randn(5, WIDTH), batch)
    assert check.call_count == 1


def test_what_cannot_be_fused_is_called(backend):
    up, down = projection(2 * WIDTH, WIDTH, transposed=True), projection(WIDTH, WIDTH)
    mlp = Mlp(up, down, torch.tanh, gate_first=False, dropout=torch.sin)
    x = randn(3, WIDTH)
    values, gates = (x @ up.weight + up.bias).chunk(2, 1)
    expected = F.layer_norm(x + F.linear((gates.tanh() * values).sin(), down.weight, down.bias).cos(), [WIDTH])
    out = FeedForwardSublayer(mlp, Residual(post_norm=ff.Norm(None), dropout=torch.cos)).run(x)
    torch.testing.assert_close(out, expected)


def test_a_down_projection_may_stay_in_fp32_as_t5_s_does(backend):
    up, down = projection(WIDTH, WIDTH, torch.float16), projection(WIDTH, WIDTH)
    x = randn(3, WIDTH, dtype=torch.float16)
    expected = F.linear(F.linear(x, up.weight, up.bias).relu().float(), down.weight, down.bias)
    torch.testing.assert_close(Mlp(up, down, "relu").run(x), expected)


@pytest.mark.mock_gpu(arithmetic=False)
def test_a_later_call_reaches_its_launches_through_at_most_8_of_our_frames():
    layer = Layer(torch.float16)
    attention = AttentionSublayer((layer.q, layer.k, layer.v), layer.out, 2, 2, layer.around)
    x = randn(2, 5, WIDTH, dtype=torch.float16)
    attention.run(x, AttentionBatch())
    depths = []

    def count_frames(*_):
        frame, ours = sys._getframe(), 1  # this one stands in for the launch's
        while frame := frame.f_back:
            ours += Path(frame.f_code.co_filename).is_relative_to(Path(ff.__file__).parent)
        depths.append(ours)

    with mock.patch.object(BoundLaunch, "run", count_frames):
        attention.run(x, AttentionBatch())
    assert len(depths) == 3  # joining the weights, attention, and the norm
    assert max(depths) <= 8


@pytest.mark.mock_gpu(arithmetic=False)
@pytest.mark.parametrize(
    ("rows", "activation", "scope", "matmuls"),
    [
        (512, "gelu", contextlib.nullcontext, 1),
        (513, "gelu", contextlib.nullcontext, 2),
        (4096, "gelu", contextlib.nullcontext, 1),
        (2048, "relu", contextlib.nullcontext, 1),
        (2048, "gelu", lambda: ff.backend("kernels"), 1),
    ],
)
def test_cublas_gets_a_small_feed_forward_s_first_matmul(monkeypatch, rows, activation, scope, matmuls):
    monkeypatch.setattr("fusedformer.kernels.launching.launch.run_kernel", lambda *_: None)  # spares compiling them
    inputs = blocks.feed_forward_inputs(torch.bfloat16, (rows,))
    with scope(), OpCalls() as calls:
        blocks.feed_forward_block(**inputs, activation=activation)
    assert calls.names().count("addmm") == matmuls


def test_the_cublas_route_of_a_small_feed_forward_is_accurate(launches, monkeypatch):
    monkeypatch.setattr("fusedformer.ops.ffn.prefers_cublas", lambda *_: True)
    ff.testing.assert_accurate(
        lambda **inputs: blocks.feed_forward_block(**inputs, activation="gelu"),
        lambda **inputs: blocks.call(ff.reference.feed_forward_block, **inputs, activation="gelu"),
        blocks.feed_forward_inputs(torch.float16),
    )
    assert not any(launch.flops for launch in launches if DEVICE == "cpu")


@pytest.mark.gpu
def test_fp16_accumulation_may_be_switched_on_between_steps():
    up, down = nn.Linear(16, 16).cuda(), nn.Linear(16, 16).cuda()
    x = torch.randn(8, 16).cuda()

    def gradients():
        with torch.autocast("cuda", torch.float16):
            hidden = ff.feed_forward_block(x, up, down)
            loss = ff.linear_cross_entropy(hidden, up.weight, torch.arange(8, device="cuda"))
        return torch.autograd.grad(loss, [up.weight, down.weight])

    expected = gradients()
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        torch.testing.assert_close(gradients(), expected, rtol=1e-2, atol=1e-3)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


def with_tensor(name):
    return {name: nn.Parameter(torch.tensor(0.5, device=DEVICE))}


def attention_block(**options):
    return blocks.attention_block(**blocks.attention_inputs(torch.float32), num_heads=2, **options)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        *[(name, attention_block) for name in ("scale", "softcap", "dropout_p", "attention_dropout_p")],
        *[(name, lambda **given: ff.attention(**attention_inputs(3, 3), **given)) for name in ("scale", "softcap")],
        ("scale", lambda **given: ff.scaled_dot_product_attention(*attention_inputs(3, 3).values(), **given)),
        *[
            (name, lambda **given: ff.add_rms_norm(randn(2, 4), None, randn(4), **given))
            for name in ("eps", "weight_offset")
        ],
        ("eps", lambda eps: attention_block(pre_norm=ff.Norm(None, eps=eps))),
        ("eps", lambda eps: ff.rope(*[randn(3, 2, 4)] * 2, *[randn(3, 2)] * 2, q_norm=ff.Norm(None, eps=eps))),
    ],
)
def test_a_tensor_in_the_place_of_a_number_is_refused(name, call):
    with kernels_running() as launched, pytest.raises(TypeError, match=f"{name} must be a number, not a tensor"):
        call(**with_tensor(name))
    assert not names(launched)
