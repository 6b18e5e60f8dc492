import itertools
import math

import pytest
import torch

import fusedformer as ff
from fusedformer.transformer import generation
from tests.helpers import DEVICE, OpCalls, kernels_running, names
from tests.transformer.graph_stand_in import graphs_in_use
from tests.transformer.models import (
    BOS,
    EOS,
    PAD,
    VARIANTS,
    build,
    padded,
    reference_for,
    rows_of,
    scrambled,
    sentences,
    source_for,
)

DECODING = [name for name, (kind, _) in VARIANTS.items() if kind in ("Transformer", "DecoderOnlyTransformer")]


def talkative(variant="post-norm", **options):
    """With small embeddings, a random model does more than repeat its last token."""
    model = scrambled(build(variant, num_decoder_layers=2, **options), 0.3)
    with torch.no_grad():
        model.embedding.weight *= 0.3
    return model


@torch.no_grad()
def log_probabilities(reference, sentence, prefix):
    """Of the token after `prefix`, by a full pass."""
    if isinstance(reference, ff.reference.DecoderOnlyTransformer):
        return reference(padded([sentence + prefix]))[0, -1].log_softmax(0)
    source, options = source_for(reference, [sentence])
    return reference(source, padded([[reference.config.bos_id, *prefix]]), **options)[0, -1].log_softmax(0)


def greedy_by_full_passes(model, sentence, limit, least=0):
    reference, tokens = reference_for(model), []
    while len(tokens) < limit and EOS not in tokens:
        scores = log_probabilities(reference, sentence, tokens)
        scores[[PAD, EOS] if len(tokens) < least else [PAD]] = -math.inf
        tokens.append(int(scores.argmax()))
    return tokens


@pytest.mark.parametrize("variant", DECODING)
def test_cached_decoding_equals_full_passes(variant):
    model, sources = talkative(variant), sentences([5, 1, 7, 3])
    source, options = source_for(model, sources)
    limits = [9, 4, 7, 9]
    tokens = model.generate(source, max_new_tokens=limits, min_new_tokens=3, **options)
    expected = [greedy_by_full_passes(model, ids, limit, 3) for ids, limit in zip(sources, limits, strict=True)]
    assert tokens.tolist() == padded(expected).tolist()


@pytest.mark.parametrize("variant", ["post-norm", "rotary", "decoder-only"])
@pytest.mark.parametrize("num_beams", [1, 3])
def test_the_kernels_decode_as_the_torch_path_does(variant, num_beams):
    model, source = talkative(variant, num_heads=2, num_kv_heads=1), padded(sentences([5, 2]))
    options = {"max_new_tokens": [3, 4], "min_new_tokens": 3, "num_beams": num_beams}
    with ff.backend("torch"):
        expected = model.generate(source, **options)
    with kernels_running() as launches:
        assert torch.equal(model.generate(source, **options), expected)
    assert "attention_decode" in names(launches)


@pytest.mark.parametrize("variant", ["post-norm", "decoder-only"])
@pytest.mark.parametrize(("penalty", "least"), [(0, 0), (1, 0), (2.5, 0), (-1, 0), (0, 2)])
def test_beam_search_equals_exhaustive_search(variant, penalty, least):
    model, sources, limit = talkative(variant, vocab_size=5), sentences([4, 1, 3], 5), 3
    reference, expected = reference_for(model), []
    prefixes = [prefix for length in range(limit) for prefix in itertools.product([BOS, 3, 4], repeat=length)]
    for sentence in sources:
        table = {prefix: log_probabilities(reference, sentence, list(prefix)).tolist() for prefix in prefixes}
        outputs = [(*prefix, EOS) for prefix in prefixes if len(prefix) >= least]
        outputs += itertools.product([BOS, 3, 4], repeat=limit)
        scores = {
            ids: sum(table[ids[:i]][token] for i, token in enumerate(ids)) / len(ids) ** penalty for ids in outputs
        }
        expected.append(list(max(scores, key=scores.get)))
    options = {"max_new_tokens": limit, "min_new_tokens": least, "num_beams": 16, "length_penalty": penalty}
    assert rows_of(model.generate(padded(sources), **options)) == expected


@pytest.mark.parametrize("variant", ["post-norm", "decoder-only"])
@pytest.mark.parametrize("num_beams", [1, 3])
def test_a_sentence_gives_the_same_alone_as_in_a_batch(variant, num_beams):
    model, sources = talkative(variant), sentences([1, 6, 2, 4, 1, 3])
    with torch.no_grad():
        model.embedding.weight[EOS] *= 0.3
    together = rows_of(model.generate(padded(sources), num_beams=num_beams))
    assert len({len(ids) for ids in together}) > 2
    assert together == [rows_of(model.generate(padded([ids]), num_beams=num_beams))[0] for ids in sources]


def test_finished_sentences_cost_no_work():
    model, source, rows = talkative(device="cpu"), padded(sentences([3] * 4), "cpu"), []
    model.decoder.register_forward_pre_hook(lambda module, args: rows.append(len(args[0])))
    with torch.no_grad():
        model.embedding.weight[EOS] = 0
        tokens = model.generate(source, max_new_tokens=[1, 5, 0, 3])
    assert [len(ids) for ids in rows_of(tokens)] == [1, 5, 0, 3]
    assert rows == [3, 2, 2, 1, 1]


def test_generation_leaves_the_mode_and_the_arguments_alone():
    model, source, limits = talkative(dropout=0.5), padded(sentences([3, 4])), torch.tensor([1, 6], device=DEVICE)
    model.encoder.eval()
    tokens = model.generate(source, max_new_tokens=limits)
    assert (model.training, model.encoder.training, limits.tolist()) == (True, False, [1, 6])
    assert torch.equal(tokens, model.eval().generate(source, max_new_tokens=limits))
    assert model.generate(source, max_new_tokens=0).shape == (2, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_other_precisions(dtype):
    model, source = talkative(), padded(sentences([3, 4]))
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "num_beams": 2}
    with torch.autocast(DEVICE, torch.bfloat16):
        assert model.generate(source, **options).shape == (2, 3)
    assert model.to(dtype).generate(source, **options).shape == (2, 3)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.4}, {"top_k": 3}, {"top_p": 0.6}, {"top_k": 5, "top_p": 0.7, "temperature": 2}]
)
def test_sampling_draws_from_the_stated_distribution(options):
    model, sentence, count = talkative(), [3, 4, 5], 4000
    scores = log_probabilities(reference_for(model), sentence, []) / options.get("temperature", 1)
    scores[PAD] = -math.inf
    scores[scores < scores.topk(options.get("top_k", 11)).values[-1]] = -math.inf
    expected = scores.softmax(0)
    mass_of_likelier = ((expected[None] > expected[:, None]) * expected).sum(1)
    expected *= mass_of_likelier < options.get("top_p", 1)
    tokens = model.generate(padded([sentence]).expand(count, -1), max_new_tokens=1, do_sample=True, **options)
    shares = tokens[:, 0].bincount(minlength=11) / count
    assert not shares[expected == 0].any()
    torch.testing.assert_close(shares, expected / expected.sum(), atol=0.03, rtol=0)


def test_a_generator_makes_sampling_repeatable():
    model, source = talkative(), padded(sentences([3, 4, 5]))
    first, again, other = (
        model.generate(source, do_sample=True, generator=torch.Generator().manual_seed(seed)).tolist()
        for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("variant", "options"),
    [("post-norm", {}), ("learned", {"num_beams": 2}), ("decoder-only", {"do_sample": True, "top_p": 0.9})],
)
def test_a_replayed_graph_gives_the_same_tokens(variant, options, monkeypatch):
    model, source = talkative(variant, num_heads=1), padded(sentences([4, 2, 3]))
    options = options | {"max_new_tokens": [3, 7, 3], "min_new_tokens": 3}
    with torch.no_grad():
        model.embedding.weight[EOS] = 0
    torch.manual_seed(1)
    expected = model.generate(source, **options)
    monkeypatch.setattr(generation, "_REPLAYS_PER_SYNC", 4)
    monkeypatch.setattr(generation, "_FEWEST_ROWS_WORTH_A_NEW_GRAPH", 1)
    torch.manual_seed(1)
    with kernels_running() as launches, graphs_in_use() as graphs:
        assert torch.equal(model.generate(source, **options), expected)
    assert len(graphs) == 2
    assert "attention_decode" in names(launches)


def test_the_encoders_keys_are_projected_once_and_the_cache_is_never_reordered():
    model = talkative()
    kv_bias = model.decoder.layers[0].cross_attention.kv.bias
    with kernels_running(), OpCalls() as calls:
        model.generate(padded(sentences([3, 2])), max_new_tokens=2, min_new_tokens=2, num_beams=3)
    assert sum(any(arg is kv_bias for arg in args) for _, args in calls.calls) == 1
    keys = {args[1].data_ptr() for op, args in calls.ours() if "decode" in str(op)}
    assert len(keys) == 2 * 2


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("post-norm", {}),
        ("post-norm", {"num_beams": 2}),
        ("post-norm", {"do_sample": True, "top_k": 2}),
        ("predicted-length", {}),
    ],
)
def test_nan_does_not_become_a_token(variant, options):
    model = build(variant)
    with torch.no_grad():
        model.encoder.layers[0].feed_forward.down.bias[3] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        model.generate(padded([[3, 4]]), **options)


@pytest.mark.parametrize("variant", ["post-norm", "decoder-only"])
def test_one_long_sentence_does_not_size_every_cache(variant, monkeypatch):
    model, sources, batch_sizes = talkative(variant), sentences([2] * 30 + [400] + [3] * 30), []
    model.decoder.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])) if len(args) > 2 else None)
    tokens = model.generate(padded(sources), max_new_tokens=1)
    assert batch_sizes == [1, 60]
    monkeypatch.setattr(generation, "_SLOTS_WORTH_WASTING", 10**9)
    assert torch.equal(tokens, model.generate(padded(sources), max_new_tokens=1))
