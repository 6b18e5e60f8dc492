import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedformer as ff
from tests.helpers import randn
from tests.ops.inputs import filled, random_mask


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
