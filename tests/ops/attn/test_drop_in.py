import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import fusedformer as ff
from tests.helpers import DEVICE, OpCalls, randn
from tests.ops.inputs import attention_inputs, filled, random_mask


@contextlib.contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def assert_matches_torch(query, key, value, **options):
    def reference(**inputs):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(**inputs)

    inputs = {"query": randn(*query, 5, 16), "key": randn(*key, 7, 16), "value": randn(*value, 7, 8)}
    ff.testing.assert_accurate(ff.scaled_dot_product_attention, reference, inputs | options)


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.5}], ids=["dense", "causal"])
@pytest.mark.parametrize(
    "leading",
    [
        ((), (), ()),
        ((3,), (3,), (3,)),
        ((3,), (), (1,)),
        ((2, 3), (2, 3), (2, 3)),
        ((2, 3), (1, 3), (2, 1)),
        ((1, 1), (2, 3), (3,)),
        ((2, 3), (2, 1), (2, 1)),
        ((2, 2, 3), (2, 2, 3), (2, 2, 3)),
        ((2, 1, 3), (2, 3), (1, 2, 1)),
    ],
    ids=str,
)
def test_leading_axes_broadcast(backend, leading, options):
    assert_matches_torch(*leading, **options)


@pytest.mark.parametrize("leading", [(0,), (0, 3), (2, 0), (2, 0, 3)])
def test_an_empty_leading_axis(idle_backend, leading):
    assert_matches_torch(*[leading] * 3)


@pytest.mark.parametrize("leading", [((2, 6), (2, 2), (2, 2)), ((6,), (2,), (3,)), ((2, 2, 4), (2, 1, 2), (2, 2, 1))])
def test_grouped_heads(backend, leading):
    assert_matches_torch(*leading, enable_gqa=True)


@pytest.mark.parametrize("boolean", [False, True])
@pytest.mark.parametrize(
    ("leading", "mask"),
    [
        ((), (5, 7)),
        ((3,), (3, 1, 7)),
        ((2, 3), (5, 7)),
        ((2, 3), (2, 1, 1, 7)),
        ((2, 2, 3), (3, 5, 7)),
        ((2, 2, 3), (2, 1, 5, 7)),
        ((2, 2, 3), (2, 1, 3, 5, 7)),
    ],
    ids=str,
)
def test_masks_broadcast(backend, leading, mask, boolean):
    assert_matches_torch(*[leading] * 3, attn_mask=random_mask(*mask) if boolean else randn(*mask))


def test_a_row_hidden_completely_gives_zeros_as_in_torch(backend):
    assert_matches_torch((2,), (2,), (2,), attn_mask=filled(randn(5, 7), 2, -math.inf))


@pytest.mark.parametrize(("make_bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
def test_torch_s_causal_mask_objects(backend, make_bias, diagonal):
    q, k, v = attention_inputs(5, 7).values()
    mask = torch.ones(5, 7, dtype=torch.bool, device=DEVICE).tril(diagonal)
    out = ff.scaled_dot_product_attention(q, k, v, make_bias(5, 7))
    torch.testing.assert_close(out, ff.reference.attention(q, k, v, mask=mask))


@pytest.mark.parametrize("length", [8, 40])
def test_it_can_take_the_place_of_torch_s_function(backend, length, monkeypatch):
    inputs = attention_inputs(length, length)
    monkeypatch.setattr(F, "scaled_dot_product_attention", ff.scaled_dot_product_attention)
    out = F.scaled_dot_product_attention(*inputs.values(), is_causal=True)
    torch.testing.assert_close(out, ff.reference.attention(**inputs, causal=True))


@pytest.mark.gpu(arithmetic=False)
@pytest.mark.parametrize(
    ("length", "dtype", "options", "scope", "runs_ours"),
    [
        (256, torch.bfloat16, {"is_causal": True}, contextlib.nullcontext, False),
        (16, torch.float32, {}, contextlib.nullcontext, False),
        (128, torch.bfloat16, {}, contextlib.nullcontext, True),
        (256, torch.bfloat16, {"dropout_p": 0.1}, contextlib.nullcontext, True),
        (256, torch.bfloat16, {}, lambda: ff.backend("kernels"), True),
        (256, torch.bfloat16, {}, deterministic_algorithms, True),
    ],
    ids=["long", "fp32", "short", "dropout", "forced", "deterministic"],
)
def test_torch_gets_the_calls_at_which_it_is_faster(length, dtype, options, scope, runs_ours):
    with scope(), torch.no_grad(), OpCalls() as calls:
        ff.scaled_dot_product_attention(*attention_inputs(length, length, dtype).values(), **options)
    assert bool(calls.ours()) == runs_ours


def test_dropout_is_passed_on(backend):
    q = randn(2, 5, 16)
    assert not ff.scaled_dot_product_attention(q, q, q, None, 1.0).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": torch.ones(16)}, r"query has shape \[16\]"),
        ({"key": torch.ones(2, 4, 7, 8)}, r"key has shape \[2, 4, 7, 8\], expected \[..., 7, 16\]"),
        ({"key": torch.ones(2, 2, 7, 16)}, "key has 2 heads, which does not broadcast, without enable_gqa, to 4"),
        ({"key": torch.ones(2, 3, 7, 16), "enable_gqa": True}, "key has 3 heads, which does not divide 4"),
        ({"value": torch.ones(3, 4, 7, 16)}, "the batch axes of query, key and value do not broadcast"),
        ({"attn_mask": torch.ones(1, 1, 1, 7, 7)}, r"attn_mask has shape \[1, 1, 1, 7, 7\], which does not broadcast"),
        ({"attn_mask": torch.ones(3, 7, 7)}, r"attn_mask has shape \[3, 7, 7\], which does not broadcast"),
    ],
)
def test_errors_name_the_argument(change, message):
    inputs = dict.fromkeys(["query", "key", "value"], torch.ones(2, 4, 7, 16))
    with pytest.raises(ValueError, match=f"scaled_dot_product_attention: {message}"):
        ff.scaled_dot_product_attention(**inputs | change)
