import math

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.launching import tiles
from tests.helpers import (
    DEVICE,
    DTYPES,
    all_pairs,
    assert_matches_reference,
    describe,
    names,
    randn,
    saved_for_backward,
    subsets,
    train_only,
)
from tests.ops.dropout_masks import assert_matches_with_mask, norm_mask
from tests.ops.inputs import filled, norm_inputs

OPS = ["add_layer_norm", "add_rms_norm"]
SETTINGS = all_pairs(
    op=OPS,
    dtype=[torch.float16, torch.bfloat16, torch.float32],
    width=[40, 1000, 8200],
    residual=[None, "same", "fp32"],
    weight=[None, "same", "fp32"],
    bias=[None, "same"],
    dropout_p=[0.0, 0.25],
    return_sum=[False, True],
)


def inputs_for(op, *args, **kwargs):
    return norm_inputs(*args, centred=op == "add_layer_norm", **kwargs)


@pytest.mark.parametrize("setting", SETTINGS, ids=describe)
def test_every_pair_of_options(backend, setting):
    op, rate = setting["op"], setting["dropout_p"]
    inputs = inputs_for(op, 5, setting["width"], setting["dtype"])
    for name in inputs.keys() - {"x"}:
        if setting[name] != "same":
            inputs[name] = setting[name] and randn(*inputs[name].shape)
    keep = norm_mask(inputs["x"], rate) if rate else None
    assert_matches_with_mask(op, inputs, keep, dropout_p=rate, return_sum=setting["return_sum"])


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("width", [1, 2, 31, 32, 33, 2047, 2049, 8191, 8192, 8193, 12_289])
def test_widths_around_a_tile(backend, op, width):
    assert_matches_reference(op, inputs_for(op, 3, width), eps=0.01)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("rows", [1, 15, 16, 17, 31, 32, 33])
def test_row_counts_around_a_tile(backend, op, rows):
    assert_matches_reference(op, inputs_for(op, rows, 128, torch.bfloat16), return_sum=True)


@pytest.mark.parametrize("op", OPS)
def test_no_rows(idle_backend, op):
    assert_matches_reference(op, inputs_for(op, 0), return_sum=True)


@pytest.mark.parametrize("shape", [(24,), (2, 3, 24)])
def test_any_leading_axes(backend, shape):
    assert_matches_reference("add_layer_norm", norm_inputs(width=24) | {"x": randn(*shape), "residual": randn(*shape)})


@pytest.mark.parametrize("width", [32, 80], ids=["resident", "looped"])
def test_backward_programs_stride_over_the_rows(launches, width):
    inputs = norm_inputs(45, width)
    with tiles.override(norm_forward=tiles.Tile(4, 32, 1), norm_backward=tiles.Tile(4, 32, 1)):
        assert_matches_with_mask("add_layer_norm", inputs, norm_mask(inputs["x"], 0.5), dropout_p=0.5)
    (programs,) = [launch.programs for launch in launches if launch.name == "norm_backward"]
    assert programs * 4 * 2 < 45


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_weight_offset(backend, op, dtype):
    assert_matches_reference(op, inputs_for(op, dtype=dtype), weight_offset=1.0)


@pytest.mark.parametrize("width", [96, 1000, 8200])
def test_a_constant_row_gives_exactly_the_bias(launches, width):
    x = torch.tensor([0.1, 12.34567, 1234.567, -123456.7], device=DEVICE)[:, None].repeat(1, width)
    bias = randn(width)
    assert torch.equal(ff.add_layer_norm(x, None, None, bias), bias.expand_as(x))


@pytest.mark.parametrize("rate", [0.0, 0.25])
@pytest.mark.parametrize("trainable", subsets(["x", "residual", "weight", "bias"]), ids="+".join)
def test_every_subset_of_trainable_inputs(backend, trainable, rate):
    inputs = train_only(norm_inputs(), trainable)
    keep = norm_mask(inputs["x"], rate) if rate else None
    assert_matches_with_mask("add_layer_norm", inputs, keep, dropout_p=rate, return_sum=True)


@pytest.mark.parametrize("used", [0, 1], ids=["normed", "sum"])
def test_one_output_used(backend, used):
    ff.testing.assert_accurate(
        lambda **inputs: ff.add_layer_norm(**inputs, return_sum=True)[used],
        lambda **inputs: ff.reference.add_layer_norm(**inputs, return_sum=True)[used],
        norm_inputs(),
    )


@pytest.mark.parametrize("width", [64, 9000])
def test_a_large_mean_does_not_swamp_the_variance(backend, width):
    x = (randn(3, width) + 1000).detach().requires_grad_()
    assert_matches_reference("add_layer_norm", norm_inputs(3, width) | {"x": x})


def test_the_chunks_of_a_wide_row_may_differ_in_mean(backend):
    x = (randn(2, 9000) + torch.linspace(-5, 5, 9000, device=DEVICE)).detach().requires_grad_()
    assert_matches_reference("add_layer_norm", norm_inputs(2, 9000) | {"x": x})


@pytest.mark.parametrize("op", OPS)
def test_squares_beyond_fp16_and_zero_weights(backend, op):
    inputs = inputs_for(op, 4, 256, torch.float16)
    inputs["x"] = randn(4, 256, dtype=torch.float16, scale=3000)
    inputs["weight"] = filled(inputs["weight"], slice(0, 100), 0)
    assert_matches_reference(op, inputs)


@pytest.mark.parametrize("op", OPS)
def test_nan_stays_in_its_row(backend, op):
    inputs = inputs_for(op)
    out = getattr(ff, op)(**inputs | {"x": filled(inputs["x"], (2, 7), math.nan)})
    assert out.isnan().all(1).tolist() == out.isnan().any(1).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("dtype", DTYPES)
def test_out_dtype_narrows_only_the_normed_result(backend, dtype):
    inputs = norm_inputs()
    normed, summed = ff.add_layer_norm(**inputs, return_sum=True, out_dtype=dtype)
    assert summed.dtype == torch.float32
    torch.testing.assert_close(normed, ff.reference.add_layer_norm(**inputs).to(dtype))


def test_the_sum_is_a_fresh_tensor_even_with_nothing_to_add(backend):
    x = randn(3, 8)
    _, summed = ff.add_rms_norm(x, None, None, return_sum=True)
    assert torch.equal(summed, x)
    assert summed.data_ptr() != x.data_ptr()


def test_backward_saves_one_full_tensor_and_skips_frozen_parameters(launches):
    inputs = train_only(norm_inputs(), ["x"])
    with saved_for_backward() as saved:
        out = ff.add_layer_norm(**inputs, dropout_p=0.1)
    assert [tensor.shape for tensor in saved.values() if tensor.numel() >= out.numel()] == [out.shape]
    out.sum().backward()
    assert names(launches) == ["norm_forward", "norm_backward"]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a tensor, not list"),
        ({"x": torch.ones(5, 48, dtype=torch.int64)}, TypeError, "x has dtype torch.int64"),
        ({"x": torch.ones(5, 0)}, ValueError, r"x has shape \[5, 0\]"),
        ({"residual": torch.ones(1, 48)}, ValueError, r"residual has shape \[1, 48\], expected \[5, 48\]"),
        ({"weight": torch.ones(47)}, ValueError, r"weight has shape \[47\], expected \[48\]"),
        ({"bias": torch.ones(48, dtype=torch.float64)}, TypeError, "bias has dtype torch.float64"),
        ({"weight": torch.ones(48, device="meta")}, ValueError, "weight is on meta, but the other inputs are on cpu"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be between 0 and 1"),
        ({"eps": -1.0}, ValueError, "eps must not be negative"),
        ({"out_dtype": torch.int8}, ValueError, "out_dtype must be one of"),
    ],
)
def test_errors_name_the_argument(change, error, message):
    with pytest.raises(error, match=f"add_layer_norm: {message}"):
        ff.add_layer_norm(**norm_inputs(device="cpu") | change)
