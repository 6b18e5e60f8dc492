import pytest
import torch

import fusedformer as ff
from tests.helpers import DEVICE, kernels_running, names
from tests.transformer.models import (
    BOS,
    EOS,
    VARIANTS,
    batch_for,
    build,
    padded,
    reference_for,
    rows_of,
    sentences,
    source_for,
    translation_batch,
)


def task(count):
    """Swap each token for its mirror image in the vocabulary; tokens differ within a sentence."""
    sources = [(3 + torch.randperm(8)[:length]).tolist() for length in torch.randint(1, 5, (count,))]
    return sources, [[13 - token for token in ids] for ids in sources]


def train(model, batches, rate=1e-2, decay=False, autocast=False):
    optimizer, losses = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.98), fused=True), []
    for step, (inputs, labels, options) in enumerate(batches):
        optimizer.param_groups[0]["lr"] = rate * (min((step + 1) / 10, 1 - step / len(batches)) if decay else 1)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = model(*inputs, labels, **options)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_each_variant_learns(variant):
    needs_time = variant in ("rotary", "decoder-only", "fixed-length")
    model = build(variant, **{"num_decoder_layers": 2} if variant in ("rotary", "decoder-only") else {})
    sources, targets = task(50)
    with ff.backend("torch"):
        train(model, [batch_for(model, *task(32)) for _ in range(400 if needs_time else 200)], decay=True)
        source, options = source_for(model, sources)
        if variant == "encoder-only":
            outputs = [[*ids, EOS] for ids in rows_of(model(source).argmax(2))]
        elif variant == "decoder-only":
            outputs = rows_of(model.generate(padded([[*ids, BOS] for ids in sources])))
        else:
            outputs = rows_of(model.generate(source, **options))
    assert sum(output == [*target, EOS] for output, target in zip(outputs, targets, strict=True)) >= 45


def test_a_length_factor_stretches_and_shortens():
    model, source = build("predicted-length"), padded(sentences([3, 5]))
    with torch.no_grad():
        model.length_predictor.bias[6] = 100
    for factor, length in [(1, 6), (0.5, 3), (1.45, 9)]:
        assert [len(ids) for ids in rows_of(model.generate(source, length_factor=factor))] == [length] * 2


def training_batches():
    lengths = torch.randint(1, 20, (4, 8)).tolist()
    batches = [translation_batch(ids := sentences(each, 100), [sentence[::-1] for sentence in ids]) for each in lengths]
    return [(batch[:2], batch[2], {"label_smoothing": 0.1}) for batch in batches] * 5


def small_model(depth=2, **options):
    return build(vocab_size=100, d_model=64, num_heads=2, num_encoder_layers=depth, num_decoder_layers=depth, **options)


@pytest.mark.parametrize("steps", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_training_through_the_kernels_follows_the_reference(steps):
    model, batches = small_model(), training_batches()[:steps]
    expected = train(reference_for(model), batches, 1e-3)
    with kernels_running() as launches:
        losses = train(model, batches, 1e-3)
    assert {"attention_short_backward", "ffn_backward", "norm_backward"} <= set(names(launches))
    torch.testing.assert_close(losses, expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_the_loss_falls_through_the_kernels_in_bf16_with_dropout(launches):
    model = small_model(depth=1, dropout=0.1, attention_dropout=0.1, activation_dropout=0.1)
    losses = train(model, training_batches(), 2e-3, autocast=True)
    assert losses[-4:].mean() < losses[:4].mean() - 0.3
