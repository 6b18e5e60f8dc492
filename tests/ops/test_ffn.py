import contextlib
import math
from unittest import mock

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.launching import tiles
from fusedformer.ops.ffn import ACTIVATIONS, FeedForwardOptions, activate
from tests.helpers import (
    DEVICE,
    DTYPES,
    OpCalls,
    all_pairs,
    assert_matches_reference,
    describe,
    randn,
    saved_for_backward,
    subsets,
    train_only,
)
from tests.ops.dropout_masks import assert_matches_with_mask, ffn_mask
from tests.ops.inputs import ffn_inputs, filled

SETTINGS = all_pairs(
    activation=list(ACTIVATIONS),
    gated=[False, True],
    dtype=[torch.float16, torch.bfloat16, torch.float32],
    product=["ours", "cuBLAS"],
    biases=[False, True],
    transposed=[False, True],
    dropout_p=[0.0, 0.25],
)


@contextlib.contextmanager
def product_by(who):
    tile = tiles.Tile(128, 64, 4, 2, 32) if who == "ours" else tiles.ELEMENTWISE
    with tiles.override(ffn_forward=tile, ffn_backward=tile), mock.patch.object(tiles, "FEW_ROWS", 0):
        yield


@torch.no_grad()
def keep_clear_of_the_kink(inputs, layer):
    """Redraws the tokens for which a rounding could change the sign of a ReLU's input, and so its whole gradient."""
    x, weight, bias = inputs["x"], inputs[f"w_{layer}"].float(), inputs[f"b_{layer}"]
    while (near := (x.float() @ weight.T + (0 if bias is None else bias)).abs().amin(1) < 0.015).any():
        x.copy_(torch.where(near[:, None], randn(*x.shape, dtype=x.dtype), x))


@pytest.mark.parametrize("setting", SETTINGS, ids=describe)
def test_every_pair_of_options(backend, setting):
    inputs = ffn_inputs(70, 40, 136, setting["dtype"], setting["gated"])
    for name, tensor in inputs.items():
        if name.startswith("b_") and not setting["biases"]:
            inputs[name] = None
        if name.startswith("w_") and setting["transposed"]:
            inputs[name] = tensor.detach().T.contiguous().T.requires_grad_()
    if setting["activation"] == "relu":
        keep_clear_of_the_kink(inputs, "gate" if setting["gated"] else "in")
    rate = setting["dropout_p"]
    keep = ffn_mask(inputs["x"], 136, rate) if rate else None
    with product_by(setting["product"]):
        assert_matches_with_mask("feed_forward", inputs, keep, activation=setting["activation"], dropout_p=rate)


@pytest.mark.parametrize(
    ("rows", "width", "hidden"),
    [(1, 1, 1), (63, 65, 64), (64, 63, 65), (65, 64, 63), (513, 16, 129), (127 + 9 * 128, 8, 130)],
)
@pytest.mark.parametrize("gated", [False, True])
def test_sizes_around_a_tile(backend, rows, width, hidden, gated):
    assert_matches_reference("feed_forward", ffn_inputs(rows, width, hidden, torch.float16, gated), activation="silu")


def test_no_rows(idle_backend):
    assert_matches_reference("feed_forward", ffn_inputs(0, dtype=torch.float16, gated=True))


def test_leading_axes_and_an_output_width_of_its_own(backend):
    inputs = ffn_inputs() | {"x": randn(2, 3, 32), "w_out": randn(7, 48, scale=0.2), "b_out": randn(7)}
    assert_matches_reference("feed_forward", inputs, activation="gelu")


@pytest.mark.parametrize(("activation", "gated"), [("relu", False), ("gelu", False), ("silu", True)])
def test_every_subset_of_trainable_inputs(backend, activation, gated):
    inputs = ffn_inputs(dtype=torch.float16, gated=gated)
    for trainable in subsets(list(inputs)):
        assert_matches_reference("feed_forward", train_only(inputs, trainable), activation=activation)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_elementwise_part_alone(backend, activation, gated, dtype):
    def reference(linear, gate):
        function = ff.reference.ops.ACTIVATIONS[activation]
        return function(linear) if gate is None else function(gate) * linear

    inputs = {
        "linear": randn(2, 5, 130, dtype=dtype, scale=2),
        "gate": randn(2, 5, 130, dtype=dtype) if gated else None,
    }
    options = FeedForwardOptions(activation, 0.0)
    ff.testing.assert_accurate(lambda linear, gate: activate(linear, gate, options), reference, inputs)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_hold_pointwise_from_zero_to_the_far_tails(launches, activation):
    magnitudes = torch.cat([torch.zeros(1), torch.logspace(-6, 6, 200)])
    x = torch.stack([magnitudes, -magnitudes]).to(DEVICE).requires_grad_()
    exact_x = x.detach().double().requires_grad_()
    out, exact = activate(x, None, FeedForwardOptions(activation, 0.0)), ACTIVATIONS[activation](exact_x)
    (out.sum() + exact.sum()).backward()
    torch.testing.assert_close(out, exact.float(), rtol=2e-6, atol=1e-6)
    torch.testing.assert_close(x.grad, exact_x.grad.float(), rtol=2e-6, atol=5e-6)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_comes_through_in_its_own_row(backend, activation):
    inputs = ffn_inputs(3, dtype=torch.float16)
    out = ff.feed_forward(**inputs | {"x": filled(inputs["x"], (1, 4), math.nan)}, activation=activation)
    assert out.isnan().all(1).tolist() == out.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("product", ["ours", "cuBLAS"])
@pytest.mark.parametrize(("activation", "gated"), [("relu", False), ("gelu", False), ("relu", True), ("silu", True)])
def test_one_hidden_tensor_is_saved_or_two_if_gated(launches, product, activation, gated):
    inputs = ffn_inputs(9, 32, 48, torch.bfloat16, gated)
    with product_by(product), saved_for_backward() as saved:
        ff.feed_forward(**inputs, activation=activation, dropout_p=0.1)
    given = {tensor.data_ptr() for tensor in inputs.values()}
    kept = [tuple(tensor.shape) for tensor in saved.values() if tensor.data_ptr() not in given and tensor.numel() > 2]
    assert kept == [(9, 48)] * (1 + gated)


@pytest.mark.parametrize(("trainable", "products"), [(["x"], 1), (["w_out"], 1), (["x", "w_in", "w_out"], 3)])
def test_backward_skips_the_products_that_nobody_asked_for(launches, trainable, products):
    out = ff.feed_forward(**train_only(ffn_inputs(dtype=torch.bfloat16), trainable))
    with OpCalls() as calls:
        out.backward(torch.ones_like(out))
    assert calls.names().count("mm") == products


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"w_in": torch.ones(48, 31)}, ValueError, r"w_in has shape \[48, 31\], expected \[hidden, 32\]"),
        ({"w_out": torch.ones(48, 32)}, ValueError, r"w_out has shape \[48, 32\], expected \[out, 48\]"),
        ({"b_in": torch.ones(32)}, ValueError, r"b_in has shape \[32\], expected \[48\]"),
        ({"b_out": torch.ones(32, device="meta")}, ValueError, "b_out is on meta"),
        ({"w_in": torch.ones(48, 32).half()}, TypeError, "w_in has dtype torch.float16, expected torch.float32"),
        ({"w_gate": torch.ones(47, 32)}, ValueError, r"w_gate has shape \[47, 32\], expected \[48, 32\]"),
        ({"b_gate": torch.ones(48)}, ValueError, "b_gate was given without w_gate"),
        ({"activation": "swish"}, ValueError, "activation must be one of 'relu', 'gelu', 'gelu_tanh', 'silu'"),
        ({"dropout_p": -0.1}, ValueError, "dropout_p must be between 0 and 1"),
    ],
)
def test_errors_name_the_argument(change, error, message):
    with pytest.raises(error, match=f"feed_forward: {message}"):
        ff.feed_forward(**ffn_inputs(device="cpu") | change)
