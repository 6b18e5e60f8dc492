import math

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

import fusedformer as ff
from fusedformer.kernels.attn.interface import Inputs, Options
from fusedformer.ops.attn.function import attend
from tests.helpers import (
    DEVICE,
    DTYPES,
    all_pairs,
    assert_matches_reference,
    describe,
    names,
    randn,
    subsets,
    train_only,
)
from tests.ops.dropout_masks import assert_matches_with_mask, attention_mask
from tests.ops.inputs import attention_inputs, filled, per_head_inputs, random_mask

# One length for each route: the two length buckets of the short kernels, and the long kernels.
ROUTES = [20, 50, 100]
SETTINGS = all_pairs(
    lengths=[(19, 27), (45, 38), (70, 100)],
    dtype=[torch.float16, torch.bfloat16, torch.float32],
    heads=[(2, 2), (2, 1)],
    sizes=[(32, 32), (24, 40), (80, 16)],
    causal=[False, "top_left", "bottom_right"],
    window=[None, (11, 5), (40, None)],
    key_mask=[False, True],
    mask=[None, "QK", "BHQK"],
    bias=[None, "HQK", "BK"],
    radius=[None, 3, 50],
    sinks=[False, True],
    softcap=[None, 1.5],
    scale=[None, 0.3],
    dropout_p=[0.0, 0.25],
    return_lse=[False, True],
)


def broadcast_shape(axes, sizes):
    """The sizes of the named axes among "BHQK", and 1 for the others."""
    return [size if axis in axes else 1 for axis, size in zip("BHQK", sizes, strict=True)]


@pytest.mark.parametrize("setting", SETTINGS, ids=describe)
def test_every_pair_of_options(backend, setting):
    options = dict(setting)
    (queries, keys), dtype, heads, sizes = (options.pop(name) for name in ("lengths", "dtype", "heads", "sizes"))
    if options["window"] and not options["causal"]:
        queries = keys
    inputs = attention_inputs(queries, keys, dtype, 2, heads, sizes)
    full = 2, heads[0], queries, keys
    if options.pop("key_mask"):
        inputs["key_mask"] = random_mask(2, keys)
    if axes := options.pop("mask"):
        inputs["mask"] = random_mask(*broadcast_shape(axes, full))
    if axes := options.pop("bias"):
        inputs["bias"] = randn(*broadcast_shape(axes, full), dtype=dtype)
    inputs |= per_head_inputs(inputs["q"], options.pop("radius"), options.pop("sinks"))
    keep = attention_mask(inputs["q"], inputs["k"], options["dropout_p"]) if options["dropout_p"] else None
    assert_matches_with_mask("attention", inputs, keep, **options)


EDGES = [1, 31, 32, 33, 63, 64, 65, 127, 128, 129]


@pytest.mark.parametrize("causal", [False, "top_left", "bottom_right"])
@pytest.mark.parametrize(
    ("queries", "keys"), [*zip(EDGES, EDGES, strict=True), *zip(EDGES, EDGES[5:] + EDGES[:5], strict=True)]
)
def test_lengths_around_a_tile(backend, queries, keys, causal):
    inputs = attention_inputs(queries, keys, torch.float16)
    assert_matches_reference("attention", inputs, causal=causal, return_lse=True)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (1, 0, 5), (1, 5, 0), (1, 0, 0), (1, 70, 0)])
def test_empty_input_stays_attached_to_autograd(idle_backend, batch, queries, keys):
    inputs = attention_inputs(queries, keys, batch=batch) | {"bias": randn(queries, keys)}
    assert_matches_reference("attention", inputs, causal="bottom_right", return_lse=True)
    assert_matches_reference("attention", inputs | {"bias": None})


@pytest.mark.parametrize("length", [20, 70])
@pytest.mark.parametrize("size", [1, 15, 65, 128, 129, 256])
def test_head_sizes(backend, size, length):
    assert_matches_reference("attention", attention_inputs(length, length, torch.bfloat16, sizes=(size, size)))


@pytest.mark.parametrize("length", ROUTES)
def test_several_groups_of_several_heads(backend, length):
    assert_matches_reference("attention", attention_inputs(length, length, torch.float16, heads=(6, 2)), causal=True)


@pytest.mark.parametrize("window", [(0, 0), (1, 1), (30, 33), (31, 32), (32, 31), (33, 30), (62, None), (None, 62)])
def test_windows_that_end_at_a_tile_border(backend, window):
    assert_matches_reference("attention", attention_inputs(130, 130), window=window)


@pytest.mark.parametrize("window", [(1, 1), (0, 0)])
def test_a_bias_gets_its_gradient_where_a_window_touches_only_a_tile_s_corner(backend, window):
    assert_matches_reference("attention", attention_inputs(70, 70) | {"bias": randn(70, 70)}, window=window)


@pytest.mark.parametrize("window", [(10**12, 10**12), (None, None)])
def test_an_unbounded_window_hides_nothing(backend, window):
    inputs = attention_inputs(70, 70)
    torch.testing.assert_close(ff.attention(**inputs, window=window), ff.attention(**inputs))


@pytest.mark.parametrize("length", ROUTES)
@pytest.mark.parametrize("trainable", subsets(["q", "k", "v", "bias"]), ids="+".join)
def test_every_subset_of_trainable_inputs(backend, trainable, length):
    inputs = attention_inputs(length, length, torch.float16) | {"bias": randn(length, length)}
    assert_matches_reference("attention", train_only(inputs, trainable), causal=True, return_lse=True)


@pytest.mark.parametrize("length", ROUTES)
def test_only_the_log_sum_exp_used(backend, length):
    ff.testing.assert_accurate(
        lambda **inputs: ff.attention(**inputs, return_lse=True)[1],
        lambda **inputs: ff.reference.attention(**inputs, return_lse=True)[1],
        attention_inputs(length, length),
    )


@pytest.mark.parametrize("axes", ["", *map("".join, subsets("BHQK"))])
def test_every_broadcast_of_the_bias(backend, axes):
    inputs = attention_inputs(33, 35, batch=2, heads=(2, 1)) | {"bias": randn(*broadcast_shape(axes, (2, 2, 33, 35)))}
    assert_matches_reference("attention", inputs)


@pytest.mark.parametrize("length", [40, 72])
def test_a_bias_with_heads_last_as_a_position_table_gives_it(backend, length):
    bias = randn(length, length, 2).detach().permute(2, 0, 1).requires_grad_()
    assert_matches_reference("attention", attention_inputs(length, length, heads=(2, 2)) | {"bias": bias})


@pytest.mark.parametrize("radius", [0, 1, 31, 32, 200])
@pytest.mark.parametrize(("queries", "keys"), [(20, 20), (70, 40), (40, 100)])
def test_position_biases_narrower_and_wider_than_the_sequence(backend, queries, keys, radius):
    inputs = attention_inputs(queries, keys)
    inputs |= per_head_inputs(inputs["q"], radius, sinks=False)
    assert_matches_reference("attention", inputs, causal="bottom_right" if queries < keys else False)


@pytest.mark.parametrize("length", ROUTES)
def test_sinks_that_take_nothing_or_everything(backend, length):
    inputs = attention_inputs(length, length, heads=(3, 1)) | {"key_mask": random_mask(1, length, shown=0.3)}
    inputs["sinks"] = torch.tensor([-math.inf, 0.5, 200], device=DEVICE, requires_grad=True)
    assert_matches_reference("attention", inputs, causal=True, return_lse=True)


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_a_scale_that_is_not_positive(backend, scale):
    assert_matches_reference("attention", attention_inputs(20, 20), scale=scale, causal=True, return_lse=True)


@pytest.mark.parametrize("softcap", [0.1, 50.0, 1e4])
def test_soft_caps_small_and_large(backend, softcap):
    assert_matches_reference("attention", attention_inputs(20, 20), softcap=softcap, return_lse=True)


KEY_MASKS = {
    "right padding": lambda keys: keys < 70,
    "left padding": lambda keys: keys >= 530,
    "a gap of whole tiles": lambda keys: (keys < 64) | (keys >= 256),
    "holes between whole tiles": lambda keys: keys % 150 != 100,
    "one key": lambda keys: keys == 512,
    "nothing": lambda keys: keys < 0,
}


@pytest.mark.parametrize("window", [None, (200, 0)])
@pytest.mark.parametrize("pattern", KEY_MASKS)
def test_what_a_key_mask_hides_may_hold_nan(backend, pattern, window):
    inputs = attention_inputs(20, 600)
    shown = KEY_MASKS[pattern](torch.arange(600, device=DEVICE))
    inputs |= {name: filled(inputs[name], (0, 0, ~shown), math.nan) for name in "kv"} | {"key_mask": shown[None]}
    assert_matches_reference("attention", inputs, causal="bottom_right" if window else False, window=window)


@pytest.mark.parametrize("length", ROUTES)
@pytest.mark.parametrize("hidden_by", ["mask", "bias", "key_mask"])
def test_a_query_that_sees_no_key_gives_zeros_and_no_gradient(backend, hidden_by, length):
    inputs = attention_inputs(length, length, torch.float16)
    shown = (torch.arange(length, device=DEVICE) >= length - 10)[None]
    inputs[hidden_by] = torch.where(shown, 0, -math.inf).requires_grad_() if hidden_by == "bias" else shown
    assert_matches_reference("attention", inputs, causal=True, return_lse=True)

    out, lse = ff.attention(**inputs, causal=True, return_lse=True)
    grad_lse = (lse - lse).detach()  # NaN at -inf, as merging two blind halves by `logaddexp` sends back
    (grad_q,) = torch.autograd.grad([out, lse], inputs["q"], [torch.ones_like(out), grad_lse])
    assert not out[0, 0, :-10].any()
    assert not grad_q[0, 0, :-10].any()
    assert (lse[0, 0, :-10] == -math.inf).all()


@pytest.mark.parametrize("length", ROUTES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_lowest_float_as_a_bias_hides_keys_but_never_a_whole_row(backend, dtype, length):
    lowest = torch.finfo(torch.float32 if dtype == torch.float16 else dtype).min
    bias = torch.where(random_mask(length, length), 0, lowest)
    bias[3] = lowest
    inputs = attention_inputs(length, length, dtype) | {"bias": bias}
    assert_matches_reference("attention", inputs)
    torch.testing.assert_close(ff.attention(**inputs)[0, 0, 3], inputs["v"][0, 0].mean(0), atol=0.01, rtol=0)


@pytest.mark.parametrize("length", ROUTES)
def test_scores_far_beyond_the_range_of_exp(backend, length):
    inputs = attention_inputs(length, length, torch.float16)
    assert_matches_reference("attention", inputs, scale=20.0, causal=True, return_lse=True)


@pytest.mark.parametrize("length", ROUTES)
@pytest.mark.parametrize("size", [32, 16_384])
def test_the_values_gradient_stays_accurate_at_large_scores(backend, size, length):
    """Multiples of 1/16 make the products exact, and each key comes twice, so that no denominator is 1."""
    inputs = attention_inputs(length, length, sizes=(128, 16))
    inputs |= {name: (inputs[name].detach() * 16).round() * (size / 16) for name in "qk"}
    inputs["k"][:, :, 1::2] = inputs["k"][:, :, ::2]
    assert_matches_reference("attention", inputs)


@pytest.mark.parametrize("keys", [1, 8, 20])
@pytest.mark.parametrize("trains", [False, True])
def test_a_nan_query_gives_nan(backend, keys, trains):
    inputs = attention_inputs(3, keys)
    with torch.set_grad_enabled(trains):
        out = ff.attention(**inputs | {"q": filled(inputs["q"], (0, 0, 1, 0), math.nan)})
    assert out.isnan().all(3)[0, 0].tolist() == [False, True, False]


@pytest.mark.parametrize("length", ROUTES)
@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_nan_in_live_data_comes_through(backend, name, length):
    inputs = attention_inputs(length, length, torch.float16) | {"bias": randn(1, 1, length, length)}
    inputs[name] = filled(inputs[name], (0, 0, 5, 5), math.nan)
    out = ff.attention(**inputs)
    out.sum().backward()
    assert out[0, 0, 5].isnan().any()
    assert inputs["q"].grad.isnan().any()


@pytest.mark.parametrize("length", ROUTES)
@pytest.mark.parametrize("stacked", ["qkv", "kv"])
def test_stacked_projections_get_one_gradient(backend, stacked, length):
    def ours(qkv):
        heads = qkv.transpose(1, 2)
        inputs = Inputs(heads, None, None) if stacked == "qkv" else Inputs(heads[:, :4], heads[:, 4:], None)
        return attend("attention", inputs, Options(0.25, kv_heads=2, right=0))[0]

    def reference(qkv):
        return ff.reference.attention(*qkv.transpose(1, 2).split([4, 2, 2], 1), causal=True)

    ff.testing.assert_accurate(ours, reference, {"qkv": randn(1, length, 8, 16, dtype=torch.float16)})


def test_heads_split_by_a_view_merge_by_a_view(launches):
    q = randn(2, 9, 4, 16).transpose(1, 2)
    out = ff.attention(q, q, q)
    assert out.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize(
    ("length", "expected"),
    [(64, ["short_forward", "short_backward"]), (65, ["forward", "backward_queries", "backward_keys"])],
)
def test_short_batches_take_the_short_kernels(launches, length, expected):
    ff.attention(**attention_inputs(length, length, torch.bfloat16)).sum().backward()
    assert names(launches) == [f"attention_{name}" for name in expected]


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("arch", ["sm_90", "sm_86"])
@pytest.mark.parametrize("rate", [0.0, 0.25])
def test_every_row_of_the_tile_table(arch, size, rate):
    inputs = attention_inputs(140, 140, torch.float16, sizes=(size, size), device="cpu")
    with ff.testing.interpret(arch) as launched:
        keep = attention_mask(inputs["q"], inputs["k"], rate) if rate else None
        assert_matches_with_mask("attention", inputs, keep, causal=True, dropout_p=rate)
    assert "attention_backward_keys" in names(launched)


def test_a_causal_mask_object_is_never_read_as_a_bias():
    with pytest.raises(TypeError, match="attention: bias is a CausalBias, whose meaning need not be its elements"):
        ff.attention(**attention_inputs(5, 7, device="cpu"), bias=causal_lower_right(5, 7))


def test_heads_too_large_for_the_kernels_take_the_torch_path():
    inputs = attention_inputs(5, 5, sizes=(300, 16), device="cpu")
    with ff.testing.interpret() as launched:
        assert_matches_reference("attention", inputs)
        with ff.backend("kernels"), pytest.raises(RuntimeError, match="head sizes of at most 256"):
            ff.attention(**inputs)
    assert not launched


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(8, 5, 16)}, ValueError, r"q has shape \[8, 5, 16\], expected \[B, H, Lq, D\]"),
        ({"k": torch.ones(1, 2, 7, 8)}, ValueError, r"k has shape \[1, 2, 7, 8\], expected \[1, Hkv, Lk, 16\]"),
        ({"v": torch.ones(1, 2, 6, 16)}, ValueError, r"v has shape \[1, 2, 6, 16\], expected \[1, 2, 7, Dv\]"),
        ({"v": torch.ones(1, 2, 7, 0)}, ValueError, "v has a head size of 0"),
        ({"k": torch.ones(1, 2, 7, 16).half()}, TypeError, "k has dtype torch.float16, expected torch.float32"),
        ({"v": torch.ones(1, 2, 7, 16, device="meta")}, ValueError, "v is on meta"),
        (dict.fromkeys("kv", torch.ones(1, 5, 7, 16)), ValueError, "key has 5 heads, which does not divide .* 8"),
        ({"key_mask": torch.ones(1, 7)}, TypeError, "key_mask has dtype torch.float32, expected torch.bool"),
        ({"key_mask": torch.ones(1, 5, dtype=torch.bool)}, ValueError, r"key_mask has shape \[1, 5\]"),
        ({"mask": torch.ones(5, 7)}, TypeError, "mask has dtype torch.float32, expected torch.bool"),
        ({"bias": torch.ones(2, 5, 7)}, ValueError, r"bias has shape \[2, 5, 7\], which does not broadcast"),
        ({"position_bias": torch.ones(8, 4)}, ValueError, r"position_bias has 4 columns, expected an odd 2R \+ 1"),
        ({"sinks": torch.ones(2)}, ValueError, r"sinks has shape \[2\], expected \[8\]"),
        ({"causal": True}, ValueError, "causal=True needs as many queries as keys; otherwise name the alignment"),
        ({"causal": "left"}, ValueError, "causal must be one of"),
        ({"window": (2, 2)}, ValueError, "window needs as many queries as keys"),
        ({"window": (-1, 0), "causal": "top_left"}, ValueError, r"window must be \(left, right\)"),
        ({"window": 4, "causal": "top_left"}, ValueError, r"window must be \(left, right\)"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"dropout_p": 2}, ValueError, "dropout_p must be between 0 and 1"),
    ],
)
def test_errors_name_the_argument(change, error, message):
    with pytest.raises(error, match=f"attention: {message}"):
        ff.attention(**attention_inputs(5, 7, heads=(8, 2), device="cpu") | change)
