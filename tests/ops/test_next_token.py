"""The fused search steps against their torch path, on the same random logits, for whole searches."""

import math

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels import next_token as kernels
from fusedformer.ops.next_token import beam_search_step, greedy_step
from fusedformer.transformer.generation.cache import Sizes
from fusedformer.transformer.generation.state import State
from tests.helpers import DEVICE, DTYPES, kernels_running, names, randn
from tests.transformer.models import EOS, PAD, tiny_config


def started(limits, beams, prompt_length=1):
    sizes = Sizes(len(limits), beams, max(limits) + prompt_length - 1, 0)
    state = State.empty(sizes, tiny_config(), 0, torch.empty(0, device=DEVICE), samples=False)
    state.clear(PAD)
    state.search.limits.copy_(torch.tensor(limits))
    state.search.positions.fill_(prompt_length - 1)
    state.search.lengths.copy_((state.search.limits[:, None] > 0) * prompt_length)
    return state


def banning_pad(vocabulary):
    return torch.arange(vocabulary, device=DEVICE) == PAD


def assert_same(fused, plain):
    """An ended sentence's beams are never read again."""
    active = plain.search.lengths[:, 0] > 0
    for name in "lengths", "positions", "steps", "checksum", "output":
        torch.testing.assert_close(getattr(fused.search, name), getattr(plain.search, name), msg=name)
    assert torch.equal(fused.search.tokens[active], plain.search.tokens[active])
    torch.testing.assert_close([tensor[active] for tensor in fused.beams], [tensor[active] for tensor in plain.beams])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [4, 37])
def test_greedy_search(vocabulary, dtype, monkeypatch):
    monkeypatch.setattr(kernels, "_TOKENS_AT_ONCE", 16)
    fused, plain = started([4, 0, 2, 4], 1, 3), started([4, 0, 2, 4], 1, 3)
    for _ in range(4):
        logits = randn(4, 2 * vocabulary, dtype=dtype, trainable=False).round()[:, ::2]  # with many ties
        with kernels_running() as launches:
            greedy_step(logits, banning_pad(vocabulary), fused.search, EOS)
        with ff.backend("torch"):
            greedy_step(logits, banning_pad(vocabulary), plain.search, EOS)
        assert names(launches) == ["greedy_step"]
        assert_same(fused, plain)


@pytest.mark.parametrize(("beams", "vocabulary", "penalty"), [(2, 5, 1.0), (3, 4, 0.0), (5, 3, 2.0), (4, 9, -1.0)])
def test_beam_search(beams, vocabulary, penalty, monkeypatch):
    monkeypatch.setattr(kernels, "_POSITIONS_AT_ONCE", 4)
    fused, plain = started([7, 0, 3], beams, 2), started([7, 0, 3], beams, 2)
    for step in range(7):
        logits = randn(3, beams, vocabulary, trainable=False)
        logits[0, :, EOS] += 2 * step - 9
        with kernels_running() as launches:
            beam_search_step(logits, banning_pad(vocabulary), fused.search, fused.beams, EOS, penalty)
        with ff.backend("torch"):
            beam_search_step(logits, banning_pad(vocabulary), plain.search, plain.beams, EOS, penalty)
        assert names(launches) == ["beam_search_step"]
        assert_same(fused, plain)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_logit_that_is_not_finite_shows_unless_its_sentence_has_ended(backend, beams, poison):
    state, logits = started([2, 0, 2], beams), randn(3, beams, 9, trainable=False)
    logits[:2, 0, 5] = poison
    if beams == 1:
        greedy_step(logits[:, 0], banning_pad(9), state.search, EOS)
    else:
        beam_search_step(logits, banning_pad(9), state.search, state.beams, EOS, 1.0)
    assert state.search.checksum.isfinite().tolist() == [False, True, True]
    assert 0 <= state.search.tokens.min() <= state.search.tokens.max() < 9
