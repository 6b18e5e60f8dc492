import itertools
import math

import pytest
import torch

import fusedformer as ff
from fusedformer.transformer.generation import loop
from tests.helpers import DEVICE, OpCalls, kernels_running, names
from tests.transformer.models import (
    BOS,
    EOS,
    PAD,
    VARIANTS,
    build,
    padded,
    reference_for,
    rows_of,
    sentences,
    source_for,
    talkative,
)

DECODING = [name for name, (kind, _) in VARIANTS.items() if kind in ("Transformer", "DecoderOnlyTransformer")]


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
    assert {"attention_decode", "greedy_step" if num_beams == 1 else "beam_search_step"} <= set(names(launches))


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
    assert rows == [4, 2, 2, 1, 1]  # the first step reads every prompt


def test_generation_leaves_the_mode_and_the_arguments_alone():
    model, source, limits = talkative(dropout=0.5), padded(sentences([3, 4])), torch.tensor([1, 6], device=DEVICE)
    model.encoder.eval()
    tokens = model.generate(source, max_new_tokens=limits)
    assert (model.training, model.encoder.training, limits.tolist()) == (True, False, [1, 6])
    assert torch.equal(tokens, model.eval().generate(source, max_new_tokens=limits))
    assert model.generate(source, max_new_tokens=0).shape == (2, 0)


def test_another_thread_sees_the_model_in_its_own_mode():
    model, modes = talkative(dropout=0.5), set()
    model.decoder.register_forward_hook(lambda *_: modes.update(module.training for module in model.modules()))
    model.generate(padded([[3]]), max_new_tokens=2)
    assert modes == {True}


@pytest.mark.parametrize("variant", ["post-norm", "pre-norm", "decoder-only"])
@pytest.mark.parametrize("precision", ["autocast", "bfloat16", "float64"])
def test_other_precisions_choose_the_likeliest_tokens_up_to_rounding(variant, precision):
    model, sentence = talkative(variant), sentences([4])[0]
    model = model if precision == "autocast" else model.to(getattr(torch, precision))
    reference = reference_for(model).double()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "autocast"):
        (tokens,) = model.generate(padded([sentence]), max_new_tokens=6, min_new_tokens=6).tolist()
        assert model.generate(padded([sentence]), max_new_tokens=3, min_new_tokens=3, num_beams=2).shape == (1, 3)
    for index, token in enumerate(tokens):
        scores = log_probabilities(reference, sentence, tokens[:index])
        assert scores[token] >= scores[[BOS, *range(3, 11)]].max() - (0 if precision == "float64" else 0.05)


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


@pytest.mark.parametrize("variant", ["learned", "decoder-only"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True}], ids=str)
def test_a_cache_that_grows_gives_the_same_tokens(variant, options, monkeypatch):
    model, source, results = talkative(variant), padded(sentences([4, 1, 3])), []
    for slots in 64, 1:
        monkeypatch.setattr(loop, "_FIRST_NEW_SLOTS", slots)
        torch.manual_seed(1)
        results.append(model.generate(source, min_new_tokens=5, max_new_tokens=[5, 20, 11], **options))
    assert torch.equal(*results)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True}], ids=str)
def test_a_generous_limit_costs_no_memory(options):
    model = talkative()
    with torch.no_grad():
        model.decoder.layers[-1].feed_forward_norm.bias += 99 * model.embedding.weight[EOS]
    with OpCalls() as calls:
        assert model.generate(padded(sentences([3, 2])), max_new_tokens=10**6, **options).tolist() == [[EOS]] * 2
    tensors = [arg for _, args in calls.calls for arg in args if isinstance(arg, torch.Tensor)]
    assert max(tensor.numel() for tensor in tensors) < 10**5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True}], ids=str)
def test_torchs_default_dtype_changes_nothing(dtype, options):
    model, source, results = talkative(vocab_size=500), padded(sentences([3] * 20)), []
    for default in dtype, torch.float32:
        torch.manual_seed(1)
        torch.set_default_dtype(default)
        try:
            results.append(model.generate(source, max_new_tokens=3, **options))
        finally:
            torch.set_default_dtype(torch.float32)
    assert torch.equal(*results)


def test_the_encoders_keys_are_projected_once_and_the_cache_is_never_reordered():
    model, projections = talkative(num_heads=1), []
    model.decoder.layers[0].cross_attention.kv.register_forward_hook(lambda *_: projections.append(1))
    with kernels_running(), OpCalls() as calls:
        model.generate(padded(sentences([2])), max_new_tokens=3, min_new_tokens=3, num_beams=2)
    assert len(projections) == 1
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
def test_nan_does_not_become_a_token(backend, variant, options):
    model = build(variant)
    with torch.no_grad():
        model.encoder.layers[0].feed_forward.down.bias[3] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        model.generate(padded([[3, 4]]), **options)


@pytest.mark.parametrize("variant", ["post-norm", "decoder-only"])
def test_one_long_sentence_does_not_size_every_cache(variant, monkeypatch):
    model, sources, batch_sizes = talkative(variant), sentences([2] * 30 + [400] + [3] * 30), []
    model.decoder.register_forward_pre_hook(
        lambda _, args: batch_sizes.append(len(args[0])) if args[1].batch.cached_positions is not None else None
    )
    tokens = model.generate(padded(sources), max_new_tokens=2, min_new_tokens=2)
    assert list(dict.fromkeys(batch_sizes)) == [1, 60]
    monkeypatch.setattr(loop, "_SLOTS_WORTH_WASTING", 10**9)
    assert torch.equal(tokens, model.generate(padded(sources), max_new_tokens=2, min_new_tokens=2))
