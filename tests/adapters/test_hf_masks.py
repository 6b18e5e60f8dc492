"""What is read out of a dense mask means that mask, exactly."""

import random

import pytest
import torch

from fusedformer.adapters.parts.masks import structure_of


def dense(shape, key_mask=None, causal=False, window=None, cu_seqlens=None, max_seqlen=None):
    batch, query_count, key_count = shape
    visible = torch.ones(shape, dtype=torch.bool)
    for row in range(batch):
        for i in range(query_count):
            position = i + (key_count - query_count if causal == "bottom_right" else 0)
            for j in range(key_count):
                tokens = row * query_count + i, row * key_count + j
                visible[row, i, j] = (
                    (key_mask is None or key_mask[row, j])
                    and not (causal and j > position)
                    and (window is None or -window[0] <= j - position <= window[1])
                    and (cu_seqlens is None or not any(min(tokens) < x <= max(tokens) for x in cu_seqlens))
                )
    return visible[:, None]


def draw(generator):
    key_count = generator.randint(2, 6)
    query_count = generator.choice([key_count, generator.randint(2, key_count)])
    shape, square = (2, query_count, key_count), query_count == key_count
    options = {"causal": generator.choice([False, True] if square else [False, "top_left", "bottom_right"])}
    if generator.random() < 0.5 and (square or options["causal"] == "bottom_right"):
        options["window"] = generator.randint(0, 3), 0 if options["causal"] else generator.randint(0, 3)
    if square and generator.random() < 0.4 and options.get("window", (1,))[0]:
        options["cu_seqlens"] = sorted({0, key_count, 2 * key_count, *generator.sample(range(2 * key_count), 2)})
    elif generator.random() < 0.5:
        options["key_mask"] = torch.tensor([[generator.random() < 0.8 for _ in range(key_count)] for _ in range(2)])
    return shape, options


def test_drawn_structures_are_found_and_spoilt_ones_are_not_misread():
    generator = random.Random(0)
    for _ in range(120):
        shape, options = draw(generator)
        mask = dense(shape, **options)
        found = structure_of(mask, None, shape, finite=False)
        assert found is not None, options
        assert torch.equal(dense(shape, **found), mask), options
        mask.view(-1)[generator.randrange(mask.numel())].logical_not_()
        found = structure_of(mask, None, shape, finite=False)
        assert found is None or torch.equal(dense(shape, **found), mask), options


@pytest.mark.parametrize(("hidden", "is_read"), [(-torch.inf, True), (torch.finfo().min, True), (-5.0, False)])
def test_a_float_mask_is_read_only_if_it_just_hides(hidden, is_read):
    mask = torch.full((1, 1, 3, 3), hidden).triu(1)
    assert structure_of(mask, None, (1, 3, 3), finite=True) == ({"causal": True} if is_read else None)


def test_an_edit_in_inference_mode_is_seen():
    with torch.inference_mode():
        mask = torch.ones(1, 1, 3, 3, dtype=torch.bool).tril()
        assert structure_of(mask, None, (1, 3, 3), finite=False) == {"causal": True}
        mask[..., 2, 0] = False
        assert structure_of(mask, None, (1, 3, 3), finite=False) == {"causal": True, "window": (1, 0)}
