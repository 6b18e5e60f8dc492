import math

import pytest
import torch

import fusedformer as ff
from fusedformer.ops.torch_path import beams as torch_path
from tests.helpers import DEVICE, DTYPES, OpCalls, randn

pytest_plugins = ["tests.emulator.fixtures"]
on_both = pytest.mark.usefixtures("either_backend")


def inputs_for(sentences, beams, vocabulary, dtype=torch.float32):
    return randn(sentences, beams, vocabulary, dtype=dtype, trainable=False), randn(sentences, beams, trainable=False)


def assert_matches(logits, beam_scores, k, banned=None):
    expected = ff.reference.beam_step(logits, beam_scores.double(), k, banned=banned)
    actual = ff.beam_step(logits, beam_scores, k, banned=banned)
    torch.testing.assert_close(actual, (expected[0].float(), *expected[1:]), equal_nan=True)
    return actual


@on_both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("beams", "vocabulary", "k"), [(1, 1, 1), (4, 3, 8), (3, 5, 15), (1, 33, 2), (4, 1100, 8), (2, 17_001, 4)]
)
def test_matches_the_reference(beams, vocabulary, k, dtype):
    assert_matches(*inputs_for(2, beams, vocabulary, dtype), k)


@on_both
def test_every_candidate_in_order():
    assert_matches(*inputs_for(1, 2, 130, torch.bfloat16), 260)


@on_both
@pytest.mark.parametrize("vocabulary", [3, 2000])
def test_ties_go_to_the_lowest_index(vocabulary):
    logits, beam_scores = inputs_for(2, 3, vocabulary)
    _, beams, tokens = ff.beam_step(logits.zero_(), beam_scores.zero_(), 8)
    assert (beams * vocabulary + tokens).tolist() == [list(range(8))] * 2
    assert_matches(torch.randint_like(logits[:, :1], 500).expand_as(logits), beam_scores, 8)


@on_both
@pytest.mark.parametrize("step", [1, 128])
def test_the_best_may_lie_in_one_block_or_with_one_thread(step):
    logits, beam_scores = inputs_for(1, 4, 2048)
    logits[0, 2, 5::step][:9] += 20
    assert_matches(logits, beam_scores, 8)


@on_both
@pytest.mark.parametrize("vocabulary", [4, 1500])
def test_dead_beams_and_banned_tokens(vocabulary):
    logits, beam_scores = inputs_for(3, 4, vocabulary)
    beam_scores[0, 1:] = beam_scores[1] = -math.inf
    logits[2, :, : vocabulary // 2] = -math.inf
    logits[:, :, -1] += 10
    banned = torch.arange(vocabulary, device=DEVICE) % 2 == 1
    scores, _, tokens = assert_matches(logits, beam_scores, 8, banned)
    assert not banned[tokens[scores > -math.inf]].any()


@on_both
@pytest.mark.parametrize("beam", [0, 2])
@pytest.mark.parametrize("poison", [math.nan, -math.nan, math.inf])
def test_nan_ranks_first(poison, beam):
    logits, beam_scores = inputs_for(2, 4, 1500)
    logits[0, beam, 700] = poison
    scores, beams, tokens = ff.beam_step(logits, beam_scores, 8)
    assert scores[0].isnan().all()
    assert scores[1].isfinite().all()
    assert (beams[0].tolist(), tokens[0].tolist()) == ([beam] * 8, list(range(8)))


@on_both
def test_nan_everywhere_names_only_candidates_that_exist():
    logits, beam_scores = inputs_for(1, 2, 3)
    _, beams, tokens = ff.beam_step(logits.fill_(math.nan), beam_scores, 6)
    assert (beams * 3 + tokens).tolist() == [list(range(6))]


def test_many_sentences_on_the_cpu_are_taken_in_parts(monkeypatch):
    monkeypatch.setattr(torch_path, "_CPU_SCORES_AT_ONCE", 2 * 3 * 50)
    assert_matches(*(tensor.cpu() for tensor in inputs_for(5, 3, 50)), 6)


@on_both
def test_any_layout_and_no_sentences():
    logits, beam_scores = inputs_for(4, 6, 50, torch.float16)
    banned = torch.arange(100, device=DEVICE) % 3 == 0
    assert_matches(logits[::2, ::2, 1:44], beam_scores[::2, ::2], 6, banned[:86:2])
    assert_matches(logits.transpose(0, 1)[:, :, ::2], beam_scores.T, 6)
    assert_matches(logits[:0], beam_scores[:0], 6)
    assert_matches(logits.new_ones(0, 6, 5000), beam_scores[:0], 6)


@on_both
def test_compiles_and_has_a_true_fake():
    logits, beam_scores = inputs_for(2, 3, 20)
    with OpCalls() as calls:
        expected = ff.beam_step(logits.requires_grad_(), beam_scores, 4)
    assert not expected[0].requires_grad
    torch.library.opcheck(*calls.ours()[0], test_utils=("test_schema", "test_faketensor"))
    compiled = torch.compile(ff.beam_step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(logits, beam_scores, 4), expected)


BAD_INPUT = [
    ({"logits": torch.ones(3, 20)}, r"logits has shape \[3, 20\]"),
    ({"beam_scores": torch.ones(2, 3).half()}, "beam_scores has dtype"),
    ({"beam_scores": torch.ones(3, 2)}, "beam_scores has shape"),
    ({"banned": torch.ones(20)}, "banned has dtype"),
    ({"banned": torch.ones(19).bool()}, "banned has shape"),
    ({"k": 0}, "k must be an int from 1"),
    ({"k": 61}, r"beams x vocabulary \(60\), not 61"),
    ({"logits": torch.ones(1).expand(2, 3, 2**29)}, "may be at most"),
]


@pytest.mark.parametrize(("change", "message"), BAD_INPUT, ids=[case[1] for case in BAD_INPUT])
def test_bad_input(change, message):
    with pytest.raises((TypeError, ValueError), match=f"^beam_step: .*{message}"):
        ff.beam_step(**{"logits": torch.ones(2, 3, 20), "beam_scores": torch.ones(2, 3), "k": 4} | change)


@pytest.mark.gpu
@on_both
def test_a_cuda_graph_follows_the_ban():
    inputs = inputs_for(2, 4, 3000)
    banned = torch.zeros(3000, dtype=torch.bool, device=DEVICE)
    tokens = ff.beam_step(*inputs, 8, banned=banned)[2]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = ff.beam_step(*inputs, 8, banned=banned)
    banned[tokens] = True
    graph.replay()
    torch.testing.assert_close(replayed, assert_matches(*inputs, 8, banned))
