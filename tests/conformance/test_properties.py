"""Every public op against `ff.reference`, on drawn shapes, strides, dtypes and options."""

import functools
import itertools

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

import fusedformer as ff
from tests.helpers import DEVICE, assert_matches_reference
from tests.ops import blocks

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
LENGTHS = st.integers(1, 12) | st.sampled_from([0, 1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129])
HEAD_SIZES = st.sampled_from([16, 1, 3, 8, 24, 32, 40, 64, 72])
REACHES = st.none() | st.integers(0, 5) | st.just(40)
PROPERTIES = {}
# With no shrinking, which takes minutes through the interpreter.
SETTINGS = hypothesis.settings(
    deadline=None, database=None, phases=[hypothesis.Phase.generate], suppress_health_check=list(hypothesis.HealthCheck)
)


def property_of(op):
    return lambda check: PROPERTIES.setdefault(op, check)


def laid_out(draw, values):
    """The same values behind drawn strides: axes in any order, with gaps that hold NaN, at an odd address."""
    layout = draw(st.sampled_from(["contiguous", "permuted", "gapped", "stepped", "offset"]))
    if layout == "contiguous" or values.dim() == 0:
        return values
    order = draw(st.permutations(range(values.dim()))) if layout == "permuted" else range(values.dim())
    strides, step = [0] * values.dim(), 2 if layout == "stepped" else 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * max(values.shape[axis], 1) + 3 * (layout == "gapped")
    storage = values.new_full((step + 1,), torch.nan if values.is_floating_point() else 1)
    return storage.as_strided(values.shape, strides, int(layout == "offset")).copy_(values)


def floats(draw, *shape, dtype, scale=1.0, trainable=True):
    """Normal noise that may be frozen, and may repeat along an axis with stride 0."""
    values = laid_out(draw, (torch.randn(shape).to(DEVICE) * scale).to(dtype))
    if len(shape) > 2 and draw(st.integers(0, 7)) == 7:
        values = values[:1].expand(shape)
    return values.requires_grad_(trainable and draw(st.integers(0, 3)) < 3)


def booleans(draw, *shape):
    return laid_out(draw, torch.rand(shape).to(DEVICE) < draw(st.sampled_from([0.7, 0.1, 1.0])))


def maybe(draw, make):
    return make() if draw(st.booleans()) else None


def broadcastable(draw, *shape):
    return [size if draw(st.booleans()) else 1 for size in shape[draw(st.integers(0, 2)) :]]


def heads(draw):
    """(query heads, key heads, head size, the values' head size)"""
    kv_heads, size = draw(st.integers(1, 2)), draw(HEAD_SIZES)
    return kv_heads * draw(st.integers(1, 3)), kv_heads, size, draw(st.just(size) | HEAD_SIZES)


def score_options(draw):
    return {"softcap": draw(st.sampled_from([None, 1.5, 30.0])), "scale": draw(st.sampled_from([None, 0.1, -0.2]))}


def visibility_options(draw, aligned):
    causal = draw(st.sampled_from([False, "top_left", "bottom_right", *[True] * aligned]))
    return {"causal": causal, "window": draw(st.none() | st.tuples(REACHES, REACHES)) if causal or aligned else None}


@property_of("attention")
def check_attention(draw, dtype):
    batch, queries, (query_heads, kv_heads, size, value_size) = draw(st.integers(1, 2)), draw(LENGTHS), heads(draw)
    keys = draw(st.just(queries) | LENGTHS)
    pairs = batch, query_heads, queries, keys
    inputs = {
        "q": floats(draw, batch, query_heads, queries, size, dtype=dtype),
        "k": floats(draw, batch, kv_heads, keys, size, dtype=dtype),
        "v": floats(draw, batch, kv_heads, keys, value_size, dtype=dtype),
        "key_mask": maybe(draw, lambda: booleans(draw, batch, keys)),
        "mask": maybe(draw, lambda: booleans(draw, *broadcastable(draw, *pairs))),
    }
    if draw(st.booleans()):
        # A bias that all keys share has a gradient of exactly 0, where the rule leaves no room for 16-bit rounding.
        shape, bias_dtype = broadcastable(draw, *pairs), draw(st.sampled_from([dtype, torch.float32]))
        inputs["bias"] = floats(draw, *shape, dtype=bias_dtype, trainable=shape[-1] > 1 or dtype == torch.float32)
    options = score_options(draw) | visibility_options(draw, queries == keys)
    assert_matches_reference("attention", inputs, return_lse=draw(st.booleans()), **options)


@property_of("varlen_attention")
def check_varlen_attention(draw, dtype):
    (query_heads, kv_heads, size, value_size), shared = heads(draw), draw(st.booleans())
    query_lengths = draw(st.lists(LENGTHS, min_size=1, max_size=3))
    key_lengths = query_lengths if shared else [draw(LENGTHS) for _ in query_lengths]
    query_offsets, key_offsets = (
        laid_out(draw, torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE))
        for lengths in (query_lengths, key_lengths)
    )
    unused, slack = draw(st.sampled_from([0, 3])), draw(st.sampled_from([0, 100]))
    inputs = {
        "q": floats(draw, sum(query_lengths) + unused, query_heads, size, dtype=dtype),
        "k": floats(draw, sum(key_lengths) + unused, kv_heads, size, dtype=dtype),
        "v": floats(draw, sum(key_lengths) + unused, kv_heads, value_size, dtype=dtype),
        "cu_seqlens_q": query_offsets,
        "cu_seqlens_k": query_offsets if shared else key_offsets,
        "max_seqlen_q": max(query_lengths) + slack,
        "max_seqlen_k": max(key_lengths) + slack,
    }
    options = score_options(draw) | visibility_options(draw, shared)
    assert_matches_reference("varlen_attention", inputs, return_lse=draw(st.booleans()), **options)


@property_of("decode_attention")
def check_decode_attention(draw, dtype):
    (query_heads, kv_heads, size, value_size), batch = heads(draw), draw(st.integers(1, 3))
    capacity, causal = draw(LENGTHS | st.just(300)), draw(st.booleans())
    lengths = [draw(st.integers(0, capacity)) for _ in range(batch)]
    ancestors = maybe(draw, lambda: laid_out(draw, torch.randint(batch, (batch, capacity)).to(DEVICE)))
    options = score_options(draw) | {"window": draw(st.none() | st.tuples(REACHES, REACHES)) if causal else None}

    def reference(q, k, v):
        outs = []
        for index, length in enumerate(lengths):
            rows = [index] * length if ancestors is None else ancestors[index, :length]
            cache = (x[rows, :, range(length)].transpose(0, 1)[None] for x in (k, v))
            outs.append(ff.reference.attention(q[index, None], *cache, causal=causal and "bottom_right", **options))
        return torch.cat(outs)

    inputs = {
        "q": floats(draw, batch, query_heads, draw(st.integers(1, 5)), size, dtype=dtype, trainable=False),
        "k": floats(draw, batch, kv_heads, capacity, size, dtype=dtype, trainable=False),
        "v": floats(draw, batch, kv_heads, capacity, value_size, dtype=dtype, trainable=False),
    }
    used = laid_out(draw, torch.tensor(lengths, dtype=draw(st.sampled_from([torch.int32, torch.int64])), device=DEVICE))
    ours = functools.partial(ff.decode_attention, lengths=used, ancestors=ancestors, causal=causal, **options)
    ff.testing.assert_accurate(ours, reference, inputs)


@property_of("scaled_dot_product_attention")
def check_scaled_dot_product_attention(draw, dtype):
    """Torch is the reference here, since the leading axes broadcast by its rules."""
    leading, size = draw(st.lists(st.integers(1, 2), max_size=3)), draw(HEAD_SIZES)
    queries, keys = draw(LENGTHS), draw(LENGTHS.filter(bool))
    inputs = {"query": floats(draw, *leading, queries, size, dtype=dtype)}
    for name, width in (("key", size), ("value", draw(HEAD_SIZES))):
        inputs[name] = floats(draw, *broadcastable(draw, *leading), keys, width, dtype=dtype)
    kind, shape = (
        draw(st.sampled_from([None, "causal", "bool", "float"])),
        (*broadcastable(draw, *leading), queries, keys),
    )
    if kind in ("bool", "float"):
        inputs["attn_mask"] = booleans(draw, *shape) if kind == "bool" else floats(draw, *shape, dtype=dtype)
    inputs |= {"is_causal": kind == "causal", "scale": draw(st.sampled_from([None, 0.1]))}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torchs = torch.nn.functional.scaled_dot_product_attention
        ff.testing.assert_accurate(ff.scaled_dot_product_attention, torchs, inputs)


def leading_axes(draw):
    return [*draw(st.lists(st.integers(1, 2), max_size=1)), *draw(st.lists(LENGTHS, max_size=1))]


def check_norm(op, parameters, draw, dtype):
    shape = *leading_axes(draw), draw(st.integers(3, 70) | st.sampled_from([1, 255, 1000, 1025, 4100]))
    dtypes = st.sampled_from([dtype, torch.float32])
    inputs = {"x": floats(draw, *shape, dtype=dtype)}
    inputs["residual"] = maybe(draw, lambda: floats(draw, *shape, dtype=draw(dtypes)))
    inputs |= {name: maybe(draw, lambda: floats(draw, shape[-1], dtype=draw(dtypes))) for name in parameters}
    assert_matches_reference(op, inputs, eps=draw(st.sampled_from([1e-3, 0.5])), return_sum=draw(st.booleans()))


property_of("add_layer_norm")(functools.partial(check_norm, "add_layer_norm", ("weight", "bias")))
property_of("add_rms_norm")(functools.partial(check_norm, "add_rms_norm", ("weight",)))


@property_of("feed_forward")
def check_feed_forward(draw, dtype):
    width, hidden, out = (draw(LENGTHS.filter(bool) | st.just(264)) for _ in range(3))
    inputs = {"x": floats(draw, *leading_axes(draw), width, dtype=dtype)}
    layers = {"in": (hidden, width), "out": (out, hidden)} | ({"gate": (hidden, width)} if draw(st.booleans()) else {})
    for name, (rows, columns) in layers.items():
        inputs[f"w_{name}"] = floats(draw, rows, columns, dtype=dtype, scale=columns**-0.5)
        inputs[f"b_{name}"] = floats(draw, rows, dtype=dtype) if draw(st.booleans()) else None
    activation = draw(st.sampled_from(["gelu", "gelu_tanh", "silu", "relu"]))
    assert_matches_reference("feed_forward", inputs, activation=activation)


def loss_inputs(draw, shape, classes, dtype):
    """The first label is never ignored, so that a mean exists."""
    ignored = draw(st.sampled_from([-100, classes - 1, classes + 5] if classes > 1 else [-100]))
    target = torch.randint(classes, shape).to(DEVICE).masked_fill(torch.rand(shape).to(DEVICE) < 0.3, ignored)
    target.view(-1)[:1] = 0
    return {
        "target": laid_out(draw, target.to(draw(st.sampled_from([torch.int64, torch.int32])))),
        "weight": maybe(draw, lambda: laid_out(draw, (torch.rand(classes).to(DEVICE) + 0.5).to(dtype))),
        "reduction": draw(st.sampled_from(["none", "sum", *["mean"] * (target.numel() > 0)])),
        "ignore_index": ignored,
        "label_smoothing": draw(st.sampled_from([0.0, 0.1, 1.0])),
    }


CLASSES = st.integers(1, 40) | st.sampled_from([255, 256, 1001, 4099])


def projection(draw, name, out, into, dtype):
    weight = floats(draw, out, into, dtype=dtype, scale=into**-0.5)
    return {f"{name}_weight": weight, f"{name}_bias": maybe(draw, lambda: floats(draw, out, dtype=dtype))}


def check_block(draw, block, tokens, width, dtype, inputs, **options):
    inputs |= {"x": floats(draw, *tokens, width, dtype=dtype)}
    inputs["residual"] = maybe(draw, lambda: floats(draw, *tokens, width, dtype=dtype))
    for name in draw(st.sets(st.sampled_from(["pre_norm", "post_norm"])).map(sorted)):
        inputs[f"{name}_weight"] = floats(draw, width, dtype=dtype)
        inputs[f"{name}_bias"] = maybe(draw, lambda: floats(draw, width, dtype=dtype))
    options["return_sum"] = draw(st.booleans())
    ours, reference = (functools.partial(blocks.call, getattr(side, block), **options) for side in (ff, ff.reference))
    ff.testing.assert_accurate(ours, reference, inputs)


@property_of("feed_forward_block")
def check_feed_forward_block(draw, dtype):
    tokens, width, hidden = (draw(st.integers(1, 2)), draw(LENGTHS)), draw(st.integers(8, 70)), draw(st.integers(1, 70))
    inputs = projection(draw, "up", hidden, width, dtype) | projection(draw, "down", width, hidden, dtype)
    inputs |= maybe(draw, lambda: projection(draw, "gate", hidden, width, dtype)) or {}
    activation = draw(st.sampled_from(["gelu", "gelu_tanh", "silu", "quick_gelu", "relu2"]))  # ReLU's kink needs luck
    check_block(draw, "feed_forward_block", tokens, width, dtype, inputs, activation=activation)


@property_of("attention_block")
def check_attention_block(draw, dtype):
    tokens, width = (draw(st.integers(1, 2)), draw(LENGTHS)), draw(st.integers(8, 40))
    query_heads, kv_heads, size, _ = heads(draw)
    inputs = projection(draw, "out", width, query_heads * size, dtype)
    for name, count in ("q", query_heads), ("k", kv_heads), ("v", kv_heads):
        inputs |= projection(draw, name, count * size, width, dtype)
    options = {"num_heads": query_heads, "num_kv_heads": kv_heads} | visibility_options(draw, True)
    check_block(draw, "attention_block", tokens, width, dtype, inputs, **options)


@property_of("rope")
def check_rope(draw, dtype):
    batch, length, size = draw(st.integers(1, 2)), draw(LENGTHS), 2 * draw(st.integers(1, 36))
    angles = torch.randn(length, draw(st.integers(1, size // 2))).to(DEVICE)
    inputs = {name: floats(draw, batch, draw(st.integers(1, 3)), length, size, dtype=dtype) for name in "qk"}
    inputs |= {"cos": laid_out(draw, angles.cos()), "sin": laid_out(draw, angles.sin())}
    assert_matches_reference("rope", inputs, interleaved=draw(st.booleans()))


@property_of("embed")
def check_embed(draw, dtype):
    rows, width, length = draw(st.integers(1, 40)), draw(st.integers(1, 140)), draw(LENGTHS)
    inputs = {
        "ids": laid_out(draw, torch.randint(rows, (draw(st.integers(1, 2)), length)).to(DEVICE)),
        "weight": floats(draw, rows, width, dtype=dtype),
        "position_table": maybe(draw, lambda: floats(draw, length + 1, width, dtype=dtype)),
    }
    assert_matches_reference("embed", inputs, scale=draw(st.sampled_from([1.0, 4.5])))


@property_of("cross_entropy")
def check_cross_entropy(draw, dtype):
    shape, classes = leading_axes(draw)[::-1], draw(CLASSES)
    logits = floats(draw, *shape[:1], classes, *shape[1:], dtype=dtype, scale=draw(st.sampled_from([1.0, 10.0])))
    assert_matches_reference("cross_entropy", {"input": logits} | loss_inputs(draw, shape, classes, dtype))


@property_of("linear_cross_entropy")
def check_linear_cross_entropy(draw, dtype):
    shape, width, classes = leading_axes(draw), draw(HEAD_SIZES), draw(CLASSES)
    inputs = {
        "input": floats(draw, *shape, width, dtype=dtype),
        "linear_weight": floats(draw, classes, width, dtype=dtype, scale=width**-0.5),
        "linear_bias": maybe(draw, lambda: floats(draw, classes, dtype=dtype)),
    }
    assert_matches_reference("linear_cross_entropy", inputs | loss_inputs(draw, shape, classes, dtype))


@property_of("beam_step")
def check_beam_step(draw, dtype):
    """Rounding may reorder near ties, so each choice is judged by the score that it really has."""
    sentences, beams, vocabulary = draw(st.integers(0, 3)), draw(st.integers(1, 5)), draw(CLASSES)
    logits = floats(draw, sentences, beams, vocabulary, dtype=dtype, trainable=False)
    beam_scores = floats(draw, sentences, beams, dtype=torch.float32, trainable=False)
    k, banned = draw(st.integers(1, min(beams * vocabulary, 20))), maybe(draw, lambda: ~booleans(draw, vocabulary))
    scores, beam, token = ff.beam_step(logits, beam_scores, k, banned=banned)
    ranked, all_beams, all_tokens = ff.reference.beam_step(logits, beam_scores, beams * vocabulary, banned=banned)
    by_index = torch.empty_like(ranked).scatter_(1, all_beams * vocabulary + all_tokens, ranked)
    chosen = beam * vocabulary + token
    torch.testing.assert_close((scores, by_index.gather(1, chosen)), (ranked[:, :k],) * 2)
    assert chosen.sort().values.diff().all()


def test_every_op_has_a_property():
    functions = {
        name for name in ff.__all__ if getattr(getattr(ff, name), "__module__", "").startswith("fusedformer.ops")
    }
    assert set(PROPERTIES) == functions - {"backend"}


@pytest.mark.parametrize("examples", [12, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("op", PROPERTIES)
def test_matches_the_reference(op, examples, running, monkeypatch):
    # Hypothesis also draws the literals in the source files imported so far, which would tie examples to test order.
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)
    reached = []

    @hypothesis.seed(examples)
    @hypothesis.settings(SETTINGS, max_examples=examples)
    @hypothesis.given(st.data(), DTYPES)
    def check(data, dtype):
        torch.manual_seed(0)
        with running(op) as launches:
            PROPERTIES[op](data.draw, dtype)
        reached.append(bool(launches))

    check()
    assert sum(reached) > examples // 2 if running.kernels else len(reached) >= examples
