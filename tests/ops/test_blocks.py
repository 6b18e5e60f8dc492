import contextlib
import functools

import pytest
import torch
from torch import nn

import fusedformer as ff
from fusedformer.ops.ffn import ACTIVATIONS
from tests.helpers import DEVICE, OpCalls, all_pairs, bytes_in, describe, names, randn, saved_for_backward, train_only
from tests.ops import blocks
from tests.ops.blocks import WIDTH, linear_inputs, norm_inputs
from tests.ops.dropout_masks import attention_mask, ffn_mask, norm_mask, seeded, varlen_mask
from tests.ops.inputs import offsets_of, random_mask

FRAMES = {
    "precision": ["float16", "float32", "autocast", "autocast with a 16-bit x"],
    "norms": [(), ("pre_norm",), ("post_norm",), ("pre_norm", "post_norm")],
    "rms": [False, True],
    "residual": [None, "same", "fp32"],
    "dropout_p": [0.0, 0.25],
    "inner_dropout_p": [0.0, 0.25],
    "return_sum": [False, True],
    "biases": [False, True],
    "called": [False, False, True],
}


def frame_of(setting, tokens):
    """(inputs, options, the weights' dtype)"""
    dtype = torch.float16 if setting["precision"] == "float16" else torch.float32
    x = randn(*tokens, WIDTH, dtype=torch.float16 if "16" in setting["precision"] else dtype)
    inputs = {"x": x}
    for name in setting["norms"]:
        inputs |= norm_inputs(name, dtype, bias=not setting["rms"])
    if setting["residual"]:
        inputs["residual"] = randn(*x.shape, dtype=x.dtype if setting["residual"] == "same" else torch.float32)
    return inputs, {name: setting[name] for name in ("dropout_p", "return_sum")}, dtype


def assert_accurate(block, inputs, options, called=(), autocast=False, **masks):
    scope = torch.autocast(DEVICE, torch.float16) if autocast else contextlib.nullcontext()

    def run(function, **tensors):
        with scope:
            return blocks.call(function, **tensors, **options)

    if options.get("dropout_p"):
        masks["keep"] = norm_mask(inputs["x"].half() if autocast else inputs["x"], options["dropout_p"])
    ours = functools.partial(seeded(run), getattr(ff, block), called=called)
    ff.testing.assert_accurate(ours, functools.partial(run, getattr(ff.reference, block), **masks), inputs)


def without_dropout_on_the_torch_path(setting, backend):
    """The torch path draws its masks one after another, so the helpers cannot read them back."""
    return setting | ({"dropout_p": 0.0, "inner_dropout_p": 0.0} if backend == "torch" else {})


@pytest.mark.parametrize(
    "setting",
    all_pairs(**FRAMES, activation=list(ACTIVATIONS), gate=[None, "apart", "first", "last"], transposed=[False, True]),
    ids=describe,
)
def test_feed_forward_with_every_pair_of_options(backend, setting):
    setting = without_dropout_on_the_torch_path(setting, backend)
    inputs, options, dtype = frame_of(setting, (2, 35))
    gate_first = {"first": True, "last": False}.get(setting["gate"])
    inputs |= linear_inputs("up", 40 if gate_first is None else 80, WIDTH, dtype, setting["biases"])
    inputs |= linear_inputs("down", WIDTH, 40, dtype, setting["biases"])
    if setting["gate"] == "apart":
        inputs |= linear_inputs("gate", 40, WIDTH, dtype)
    if setting["transposed"]:
        inputs |= {name: x.detach().T.contiguous().T.requires_grad_() for name, x in inputs.items() if x.dim() == 2}
    rate = setting["inner_dropout_p"]
    options |= {"activation": setting["activation"], "gate_first": gate_first, "activation_dropout_p": rate}
    inner_keep = ffn_mask(inputs["x"], 40, rate) if rate else None
    called = ("up",) if setting["called"] else ()
    autocast = "autocast" in setting["precision"]
    assert_accurate("feed_forward_block", inputs, options, called, autocast, inner_keep=inner_keep)


@pytest.mark.parametrize(
    "setting",
    all_pairs(
        **FRAMES,
        projections=["qkv", "q kv", "q k v"],
        packed=[False, True],
        kv_heads=[1, 2],
        kind=["plain", "causal", "cross", "rope", "rope and norms", "norms", "learned terms"],
    ),
    ids=describe,
)
def test_attention_with_every_pair_of_options(backend, setting):
    setting = without_dropout_on_the_torch_path(setting, backend)
    packed, kind, kv_heads, size = setting["packed"], setting["kind"], setting["kv_heads"], 16
    tokens = keys = (12,) if packed else (2, 6)
    inputs, options, dtype = frame_of(setting, tokens)
    options |= {"num_heads": 2, "num_kv_heads": kv_heads, "attention_dropout_p": setting["inner_dropout_p"]}
    projections, key_width = setting["projections"].split(), WIDTH
    if packed:
        options |= {"cu_seqlens": offsets_of([5, 0, 7]), "max_seqlen": 7}
    if kind == "cross":
        keys, key_width = (9,) if packed else (2, 9), 24
        projections = projections if len(projections) > 1 else ["q", "kv"]
        inputs["memory"] = randn(*keys, key_width, dtype=inputs["x"].dtype)
        options |= {"memory_cu_seqlens": offsets_of([2, 3, 4]), "memory_max_seqlen": 4} if packed else {}
    if "rope" in kind:
        angles = randn(tokens[-1], size // 2, trainable=False)
        inputs |= {"cos": angles.cos(), "sin": angles.sin()}
    if "norms" in kind:
        inputs |= norm_inputs("q_norm", dtype, size, bias=False) | norm_inputs("k_norm", dtype, size, bias=False)
    if kind == "learned terms":
        inputs |= {"sinks": randn(2, dtype=dtype), "position_bias": randn(2, 5, dtype=dtype)}
        inputs |= {} if packed else {"bias": randn(2, 6, 6, dtype=dtype), "key_mask": random_mask(2, 6)}
    options["causal"] = kind == "causal"
    heads = {"qkv": 2 + 2 * kv_heads, "q": 2, "kv": 2 * kv_heads, "k": kv_heads, "v": kv_heads}
    for name in projections:
        has_bias = setting["biases"] and name != "k"  # as in Whisper
        inputs |= linear_inputs(name, heads[name] * size, WIDTH if name == "q" else key_width, dtype, has_bias)
    inputs |= linear_inputs("out", WIDTH, 2 * size, dtype, setting["biases"])

    inner_keep = None
    if rate := setting["inner_dropout_p"]:
        q, k = (randn(*shape, count, size).transpose(1, -2) for shape, count in ((tokens, 2), (keys, kv_heads)))
        if packed:
            offsets = options["cu_seqlens"], options.get("memory_cu_seqlens", options["cu_seqlens"])
            inner_keep = varlen_mask(q, k, *offsets, 7, options.get("memory_max_seqlen", 7), rate)
        else:
            inner_keep = attention_mask(q, k, rate)
    called = projections[-1:] if setting["called"] else ()
    assert_accurate(
        "attention_block", inputs, options, called, "autocast" in setting["precision"], inner_keep=inner_keep
    )


BLOCKS = {
    "feed_forward_block": (blocks.feed_forward_inputs, {"activation": "gelu"}),
    "attention_block": (blocks.attention_inputs, {"num_heads": 2}),
}
both_blocks = pytest.mark.parametrize("block", BLOCKS)


@both_blocks
@pytest.mark.parametrize("norm", ["pre_norm", "post_norm"])
def test_one_input_alone_is_trainable_or_frozen(launches, block, norm):
    make_inputs, options = BLOCKS[block]
    inputs = make_inputs(torch.float16, (1, 3), norm)
    for name in inputs:
        for trainable in {name}, inputs.keys() - {name}:
            assert_accurate(block, train_only(inputs, trainable), options)


@both_blocks
@pytest.mark.parametrize("tokens", [(0, 5), (2, 0)])
def test_no_tokens(idle_backend, block, tokens):
    make_inputs, options = BLOCKS[block]
    inputs = make_inputs(torch.float16, tokens)
    out = blocks.call(getattr(ff, block), **inputs, **options)
    assert out.shape == inputs["x"].shape
    gradients = torch.autograd.grad(out.sum(), list(inputs.values()), materialize_grads=True)
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(
    ("block", "core", "matmuls"), [("feed_forward_block", "ffn", 4), ("attention_block", "attention", 8)]
)
def test_backward_leaves_no_sum_add_or_cast_to_torch(launches, block, core, matmuls):
    make_inputs, options = BLOCKS[block]
    inputs = make_inputs(torch.float16)
    upstream = torch.ones_like(inputs["x"])
    with OpCalls() as calls:
        out = blocks.call(getattr(ff, block), **inputs, **options, dropout_p=0.1)
        torch.autograd.grad(out, list(inputs.values()), upstream)
    computing = [op.overloadpacket.__name__ for op, _ in calls.calls if op.namespace == "aten" and not op.is_view]
    assert sorted(set(computing) - {"mm", "addmm", "addmm_"}) == ["randint"]
    assert len(computing) == matmuls + 1
    assert names(launches).count("column_sums") == 1
    assert sum(name.startswith(core) for name in names(launches)) == 2


@both_blocks
def test_autocast_casts_in_one_launch_and_keeps_no_more_than_the_single_ops(launches, block):
    make_inputs, options = BLOCKS[block]
    inputs, kept = make_inputs(torch.float32, (2, 40)), []
    for called in (), ("down", "out"):
        with torch.autocast(DEVICE, torch.float16), saved_for_backward() as saved:
            blocks.call(getattr(ff, block), **inputs, **options, called=called)
        kept.append(bytes_in(saved))
    assert names(launches).count("cast_together") == 1
    assert kept[0] <= kept[1]


def test_the_seed_fixes_the_masks(launches):
    run = functools.partial(
        blocks.feed_forward_block, **blocks.feed_forward_inputs(torch.float16), dropout_p=0.5, activation_dropout_p=0.5
    )
    first, again, other = (run(seed=torch.tensor(seed, device=DEVICE)) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_one_seed_gives_the_two_dropouts_different_masks(launches):
    x = randn(64, 64)
    assert 0.4 < (norm_mask(x, 0.5) == ffn_mask(x, 64, 0.5)).float().mean() < 0.6


def test_attend_replaces_attention(backend):
    inputs = blocks.attention_inputs(torch.float32)
    actual = blocks.attention_block(**inputs, num_heads=2, attend=functools.partial(ff.attention, causal=True))
    torch.testing.assert_close(actual, blocks.attention_block(**inputs, num_heads=2, causal=True))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def change_by_hook(layer, monkeypatch):
    layer.register_forward_hook(lambda module, inputs, output: 2 * output)


def change_by_parametrisation(layer, monkeypatch):
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())


def change_the_instance(layer, monkeypatch):
    layer.forward = lambda x: 2 * type(layer).forward(layer, x)


def change_the_class(layer, monkeypatch):
    stock = type(layer).forward
    monkeypatch.setattr(type(layer), "forward", lambda self, x: 2 * stock(self, x))


@pytest.mark.parametrize("name", ["up", "down", "norm"])
@pytest.mark.parametrize("change", [change_by_hook, change_by_parametrisation, change_the_instance, change_the_class])
def test_a_module_that_is_not_plain_is_called(backend, monkeypatch, name, change):
    layers = nn.ModuleDict({"up": nn.Linear(8, 16), "down": Doubled(16, 8), "norm": nn.LayerNorm(8)}).to(DEVICE)
    if name != "up":
        layers["down"] = nn.Linear(16, 8, device=DEVICE)
    change(layers[name], monkeypatch)
    x = randn(3, 8)
    expected = layers.norm(x + layers.down(layers.up(x).relu()))
    torch.testing.assert_close(ff.feed_forward_block(x, layers.up, layers.down, post_norm=layers.norm), expected)


def test_plain_modules_are_read(launches):
    up, down, norm = nn.Linear(8, 16, device=DEVICE), nn.Linear(16, 8, device=DEVICE), nn.RMSNorm(8, 0.1, device=DEVICE)
    x = randn(3, 8)
    out = ff.feed_forward_block(x, up, down, pre_norm=norm)
    assert out.grad_fn.name() == "BlockBackward"
    torch.testing.assert_close(out, x + down(up(norm(x)).relu()))


@pytest.mark.parametrize(
    ("block", "change", "error", "message"),
    [
        ("feed_forward_block", {"up_weight": (48, 31)}, ValueError, r"up.weight has shape \[48, 31\]"),
        ("feed_forward_block", {"down_weight": (31, 48)}, ValueError, r"down.weight .* expected \[32, 48\]"),
        ("feed_forward_block", {"down_bias": (48,)}, ValueError, r"down.bias has shape \[48\]"),
        ("feed_forward_block", {"post_norm_weight": (31,)}, ValueError, r"post_norm.weight has shape \[31\]"),
        ("feed_forward_block", {"residual": (5, 32)}, ValueError, "residual has shape"),
        ("feed_forward_block", {"gate_weight": (48, 32), "gate_first": True}, ValueError, "gate_first says"),
        ("feed_forward_block", {"gate": "silu"}, TypeError, "gate must be an ff.Linear or a module"),
        ("feed_forward_block", {"pre_norm": 1e-5}, TypeError, "pre_norm must be an ff.Norm or a callable"),
        ("feed_forward_block", {"seed": 3}, TypeError, "seed must be a tensor"),
        ("attention_block", {"num_heads": 5}, ValueError, "q has 32 outputs, which are not 5 heads"),
        ("attention_block", {"num_kv_heads": 1}, ValueError, "k has 32 outputs, which are not 1 heads of size 16"),
        ("attention_block", {"num_kv_heads": 3}, ValueError, "num_kv_heads is 3, which does not divide"),
        ("attention_block", {"out_weight": (32, 16)}, ValueError, r"out.weight has shape \[32, 16\]"),
        ("attention_block", {"x": (10, 32)}, ValueError, "x has shape .* with cu_seqlens"),
        ("attention_block", {"memory": (3, 4, 32)}, ValueError, "memory has shape"),
        ("attention_block", {"attend": ff.attention, "causal": True}, ValueError, "attend .* causal would be ignored"),
    ],
)
def test_errors_name_the_argument(idle_backend, block, change, error, message):
    make_inputs, options = BLOCKS[block]
    change = {name: randn(*value) if isinstance(value, tuple) else value for name, value in change.items()}
    with pytest.raises(error, match=f"{block}: {message}"):
        blocks.call(getattr(ff, block), **make_inputs(torch.float32) | options | change)
