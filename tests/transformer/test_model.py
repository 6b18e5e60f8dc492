import collections
import copy

import pytest
import torch
from torch.func import functional_call

import fusedformer as ff
from tests.helpers import DEVICE, OpCalls
from tests.transformer.models import (
    PAD,
    VARIANTS,
    batch_for,
    build,
    gradients,
    padded,
    reference_for,
    scrambled,
    sentences,
    source_for,
    translation_batch,
    uneven_batch,
)


def assert_matches_reference(model, call):
    """The accuracy rule, on the output of `call(forward)` and the gradient of every parameter."""

    def with_parameters(module):
        return lambda **parameters: call(lambda *args, **kwargs: functional_call(module, parameters, args, kwargs))

    def reference(**parameters):
        return with_parameters(reference_for(model))(**parameters)

    ff.testing.assert_accurate(with_parameters(model), reference, dict(model.named_parameters()))


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_matches_the_reference(backend, variant):
    model = scrambled(build(variant))
    reference = reference_for(model).double()
    inputs, labels, options = batch_for(model, sentences([5, 0, 7]), sentences([3, 6, 0]))
    exact_inputs = [tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs]
    with torch.no_grad():
        torch.testing.assert_close(model(*inputs, **options), reference(*exact_inputs, **options).float())
    loss, exact = model(*inputs, labels, 0.1, **options), reference(*exact_inputs, labels, 0.1, **options)
    torch.testing.assert_close(loss, exact.float())
    torch.testing.assert_close(
        gradients(model, loss), gradients(reference, exact), check_dtype=False, atol=1e-5, rtol=0
    )


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["frames", "predicted-length"])
def test_the_rows_and_sequences_that_round_a_batch_up_on_a_gpu_change_nothing(variant):
    model = scrambled(build(variant, num_heads=2))
    inputs, labels, options = batch_for(model, sentences([2, 1] * 8 + [3]), sentences([1, 2] * 8 + [0]))
    reference = reference_for(model)
    loss, expected = model(*inputs, labels, **options), reference(*inputs, labels, **options)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model, loss), gradients(reference, expected))


@pytest.mark.parametrize("norm_first", [False, True])
def test_matches_torchs_own_layers(backend, norm_first):
    model = scrambled(build(norm_first=norm_first, num_encoder_layers=2, num_decoder_layers=2))
    theirs, batch = ff.reference.TorchTransformer(model.config).to(DEVICE), uneven_batch()
    theirs.load_state_dict(theirs.renamed(model.state_dict()))
    real = batch[1] != PAD
    with torch.no_grad():
        torch.testing.assert_close(model(*batch[:2])[real], theirs(*batch[:2])[real])
    ours = theirs.renamed(gradients(model, model(*batch)))
    torch.testing.assert_close(ours, gradients(theirs, theirs(*batch)))


@pytest.mark.parametrize("variant", ["post-norm", "pre-norm", "rotary"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_under_autocast_it_is_as_exact_as_the_reference(backend, variant, dtype):
    model, batch = scrambled(build(variant, activation="gelu"), 0.05), uneven_batch()
    reference = reference_for(model)
    exact_model = copy.deepcopy(reference).double()
    exact = gradients(exact_model, exact_model(*batch))

    def error(module):
        with torch.autocast(DEVICE, dtype):
            loss = module(*batch)
        assert loss.dtype == torch.float32
        return max((grad - exact[name]).abs().max() for name, grad in gradients(module, loss).items())

    assert 0 < error(model) <= 3 * error(reference)


def test_a_16_bit_model_matches_the_reference(backend):
    model, batch = scrambled(build(activation="gelu"), 0.05).bfloat16(), uneven_batch()
    assert_matches_reference(model, lambda forward: forward(*batch[:2]))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_reductions_and_padding_anywhere(reduction):
    model = scrambled(build())
    source = padded([[0, 0, 5, 6], [7, 0, 8, 0]])
    decoder_input, labels = padded([[0, 1, 0, 4], [1, 3, 2]]), padded([[0, 4, 0, 2], [3, 2, 0]])
    assert_matches_reference(model, lambda forward: forward(source, decoder_input, labels, 0.1, reduction))


@pytest.mark.parametrize("variant", ["post-norm", "learned", "frames", "predicted-length", "fixed-length"])
@pytest.mark.slow
def test_packed_and_filled_batches_give_what_padded_ones_do(backend, variant):
    model, sources = scrambled(build(variant)), sentences([5, 0, 7])
    inputs, labels, options = batch_for(model, sources, sentences([3, 6, 0]))
    with ff.backend("torch"):
        expected = model(*inputs, labels, **options)
    source = ff.Packed.from_sequences([row[: len(ids)] for row, ids in zip(inputs[0], sources, strict=True)])
    batch = [source, *(ff.Packed.from_padded(ids, PAD) for ids in (*inputs[1:], labels))]
    filled = [packed.fill(ff.Capacity(tokens=70, sequences=5, max_length=9)) for packed in batch]
    for packed in filled:
        packed.values[12:] = torch.nan if packed.values.is_floating_point() else 999
    loss = model(*filled)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model, loss), gradients(model, expected))


def test_a_large_batch_keeps_its_shapes():
    """On the CPU its rows are rounded up inside."""
    model, lengths = scrambled(build(d_model=128, d_ff=256)), torch.randint(1, 40, (41,)).tolist()
    batch = translation_batch(sentences(lengths), sentences(lengths[::-1]))
    assert_matches_reference(model.eval(), lambda forward: forward(*batch, reduction="none"))
    source, decoder_input, labels = (ff.Packed.from_padded(ids, PAD) for ids in batch)
    torch.testing.assert_close(decoder_input.unpack(model(source, decoder_input)), model(*batch[:2]))
    torch.testing.assert_close(model(source, decoder_input, labels.values), model(*batch))
    torch.testing.assert_close(source.unpack(model.encode(source)), model.encode(batch[0]))


@pytest.mark.parametrize("variant", ["post-norm", "rotary"])
def test_a_later_token_changes_no_earlier_logit(backend, variant):
    model, (source, decoder_input, _) = scrambled(build(variant)), uneven_batch()
    changed = decoder_input.clone()
    changed[1, 4] = 3 + changed[1, 4] % 2 if changed[1, 4] > 4 else 5
    with torch.no_grad():
        before, after = model(source, decoder_input), model(source, changed)
    assert torch.equal(before[:, :4], after[:, :4])
    assert not torch.allclose(before[1, 4:], after[1, 4:])


@pytest.mark.parametrize("shape", [(2, 3), (2, 0), (0, 3)])
def test_a_batch_of_padding_costs_no_loss(idle_backend, shape):
    model, nothing = build(dropout=0.1), torch.zeros(shape, dtype=torch.int64, device=DEVICE)
    assert torch.equal(model(nothing, nothing), torch.zeros(*shape, 11, device=DEVICE))
    loss = model(nothing, nothing, nothing)
    assert loss == 0
    assert not any(grad.any() for grad in gradients(model, loss).values())
    assert len(model.generate(nothing, max_new_tokens=2, num_beams=2)) == shape[0]


def test_checkpointing_repeats_the_dropout_masks(backend):
    batch, results = uneven_batch(), []
    for variant in ("post-norm", "checkpointed"):
        torch.manual_seed(1)
        model = build(variant, dropout=0.3, attention_dropout=0.3, activation_dropout=0.3)
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(*batch)
        results.append(gradients(model, loss))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["dropout", "attention_dropout", "activation_dropout"])
@pytest.mark.slow
def test_each_dropout_acts_in_training_only(backend, name):
    model, batch = build(**{name: 0.5}), uneven_batch()
    with torch.no_grad():
        assert model(*batch) != model(*batch)
        torch.testing.assert_close(model.eval()(*batch), reference_for(model)(*batch))


def test_every_dropout_has_a_seed_of_its_own(launches):
    model = build("pre-norm", dropout=0.1, attention_dropout=0.1, activation_dropout=0.1, num_decoder_layers=2)
    batch = uneven_batch()
    with OpCalls() as calls, torch.no_grad():
        model(*batch[:2])
    seeds = [
        args[index] for op, args in calls.ours() for index, a in enumerate(op._schema.arguments) if "seed" in a.name
    ]
    blocks = 2 + 2 * 3  # each with two dropouts, which the kernels tell apart
    uses = collections.Counter(int(seed[0]) for seed in seeds if seed is not None)
    assert sorted(uses.values()) == [1, 1] + [2] * blocks
    assert calls.names().count("randint") == 1


def test_labels_may_be_minus_100_or_lie_under_left_padding(backend):
    model = scrambled(build("decoder-only"))
    ids, labels = padded([[0, 0, 1, 7], [1, 5, 6, 0]]), padded([[0, 1, 7, 8], [-100, 6, 2, -100]])
    with torch.no_grad():
        expected = reference_for(model)(ids, padded([[0, 0, 7, 8], [0, 6, 2, 0]]))
        torch.testing.assert_close([model(ids, labels), reference_for(model)(ids, labels)], [expected] * 2)
        packed = ff.Packed.from_padded(ids, PAD)
        torch.testing.assert_close(model(packed, labels[ids != PAD]), expected)


@pytest.mark.parametrize("variant", ["predicted-length", "fixed-length"])
def test_minus_100_pads_a_non_autoregressive_models_labels(variant):
    model, (source, _, labels) = scrambled(build(variant)), uneven_batch()
    for module in model, reference_for(model):
        torch.testing.assert_close(module(source, labels.masked_fill(labels == PAD, -100)), model(source, labels))


def test_a_table_of_positions_grows_and_serves_training_after_inference():
    model, ids = scrambled(build("encoder-only", d_model=12)), padded(sentences([300]))
    with torch.inference_mode():
        model(ids[:, :3])
        torch.testing.assert_close(model(ids), reference_for(model)(ids), atol=1e-4, rtol=0)
    model(ids, ids).backward()


def test_frozen_weights_get_no_gradient_under_autocast():
    model = build()
    model.encoder.layers[0].feed_forward.up.weight.requires_grad_(False)
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model(*uneven_batch())
    loss.backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == [
        "encoder.layers.0.feed_forward.up.weight"
    ]


@pytest.mark.parametrize("variant", ["rotary", "frames"])
def test_attention_weights_are_those_that_the_reference_uses(variant, monkeypatch):
    model = scrambled(build(variant))
    (source, options), decoder_input = source_for(model, sentences([4, 2])), padded([[0, 1, 5], [1, 6, 7]])
    expected, real = [], ff.reference.ops.attention_weights
    monkeypatch.setattr(
        ff.reference.ops, "attention_weights", lambda *a, **k: expected.append(real(*a, **k)) or expected[-1]
    )
    reference_for(model)(source, decoder_input, **options)
    weights = model.attention_weights(source, decoder_input, **options)
    assert model.training
    real_queries = padded([[1] * 4, [1] * 2]), decoder_input, decoder_input
    for (ours,), (theirs, _), queries in zip(weights, expected, real_queries, strict=True):
        torch.testing.assert_close(ours, theirs * (queries != PAD)[:, None, :, None])


@pytest.mark.parametrize(("variant", "stack"), [("encoder-only", "encoder"), ("decoder-only", "decoder")])
def test_attention_weights_of_one_stack(variant, stack):
    (weights,) = getattr(build(variant).attention_weights(ff.Packed.from_sequences([[3, 4, 5]]).to(DEVICE)), stack)
    torch.testing.assert_close(weights.sum(3), torch.ones(1, 4, 3, device=DEVICE))
    assert bool(weights.triu(1).any()) == (stack == "encoder")
