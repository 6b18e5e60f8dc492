import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import fusedformer as ff
from tests.adapters.models import FAMILIES, RELATIVES, assert_same, batch, build, swapped_copy
from tests.helpers import DEVICE, saved_for_backward

LANGUAGE_MODELS = [name for name in FAMILIES + RELATIVES if name != "vit"]


def training_pair(family, **options):
    """Only the outermost module is in training mode, so there is no dropout."""
    stock = build(family, **options)
    stock.training = True
    return swapped_copy(stock, fuse_loss=True), stock


def loss_of(output):
    return output.loss


@pytest.mark.parametrize("family", LANGUAGE_MODELS)
def test_loss_and_gradients(family):
    model, stock = training_pair(family)
    inputs = batch(stock, "right", labels=True)
    assert_same(model, stock, inputs, loss_of)
    ours, theirs = model(**inputs), stock(**inputs)
    assert ours.logits is None
    assert list(ours) == [name for name in theirs if name != "logits"]


@pytest.mark.parametrize("family", ["gpt2", "bart"])
def test_beside_the_kernels(family, launches):
    model, stock = training_pair(family)
    with ff.backend("kernels"):
        assert_same(model, stock, batch(stock, "right", labels=True), loss_of)


@pytest.mark.parametrize("family", ["gpt2", "bart"])
def test_autocast(family, launches):
    """The loss is one fp32 number made of bf16 logits, so the rule holds it to bf16's precision."""
    model, stock = training_pair(family)
    inputs = batch(stock, "right", labels=True)
    with ff.backend("kernels"):
        assert_same(model, stock, inputs, lambda output: output.loss.bfloat16(), torch.bfloat16)
        with torch.autocast(DEVICE, torch.bfloat16):
            assert model(**inputs).loss.dtype == stock(**inputs).loss.dtype


def test_the_logits_are_not_saved():
    sizes = []
    for model in training_pair("llama", vocab_size=1009):
        with saved_for_backward() as saved:
            model(**batch(model, labels=True))
        sizes.append({tensor.numel() for tensor in saved.values()})
    assert 2 * 7 * 1009 in sizes[1] - sizes[0]


@pytest.mark.parametrize("family", ["llama", "t5", "bert"])
@pytest.mark.parametrize("name", ["num_items_in_batch", "shift_labels", "ignore_index"])
def test_loss_keywords_count_where_they_did(family, name):
    model, stock = training_pair(family)
    inputs = batch(stock, labels=True)
    values = {"num_items_in_batch": torch.tensor(31), "ignore_index": int(inputs["labels"][0, 2])}
    inputs[name] = values.get(name, inputs["labels"].flip(1))
    torch.testing.assert_close(model(**inputs).loss, stock(**inputs).loss)


def test_tuples_and_given_decoder_inputs():
    model, stock = training_pair("t5")
    inputs = batch(stock) | batch(stock, "right", labels=True)
    torch.testing.assert_close(model(**inputs, return_dict=False)[0], stock(**inputs).loss)


def test_logits_remain_in_eval_and_without_labels():
    model, stock = training_pair("gpt2")
    assert torch.equal(model(**batch(stock)).logits, stock(**batch(stock)).logits)
    assert torch.equal(model.eval()(**batch(stock, labels=True)).logits, stock(**batch(stock)).logits)


def test_a_resized_head_is_still_fused():
    model, _ = training_pair("llama")
    model.resize_token_embeddings(64, mean_resizing=False)
    assert model(**batch(model, labels=True)).logits is None


def test_an_error_leaves_the_head_working():
    model, stock = training_pair("gpt2")
    with pytest.raises(ValueError, match="both"):
        model(**batch(stock, labels=True), inputs_embeds=torch.zeros(2, 7, 32, device=DEVICE))
    assert torch.equal(model(**batch(stock)).logits, stock(**batch(stock)).logits)


@pytest.mark.parametrize(
    ("family", "customise"),
    [
        ("llama", lambda model: setattr(model, "loss_function", lambda logits, **_: logits.sum())),
        ("llama", lambda model: model.lm_head.register_forward_hook(lambda _, __, logits: logits * 2)),
        ("bert", lambda model: model.cls.register_forward_hook(lambda _, __, logits: logits * 2)),
    ],
)
def test_a_customised_loss_is_kept(family, customise):
    models = training_pair(family)
    for model in models:
        customise(model)
    ours, theirs = (model(**batch(model, labels=True)) for model in models)
    assert torch.equal(ours.loss, theirs.loss)
    assert [entry.part for entry in ff.swap(models[0], fuse_loss=True).left] == ["loss"]


def test_a_hook_on_the_criterion_takes_effect():
    models = training_pair("distilbert")
    for model in models:
        model.mlm_loss_fct.register_forward_hook(lambda _, __, loss: loss * 2)
    torch.testing.assert_close(*(model(**batch(model, labels=True)).loss for model in models))


def test_a_replica_for_data_parallel_keeps_the_fused_loss(monkeypatch):
    replication = sys.modules["torch.nn.parallel.replicate"]
    monkeypatch.setattr(replication, "_broadcast_coalesced_reshape", lambda xs, *_, **__: [[x.clone() for x in xs]])
    ours, theirs = (replication.replicate(x, [0])[0](**batch(x, labels=True)) for x in training_pair("llama"))
    assert ours.logits is None
    torch.testing.assert_close(ours.loss, theirs.loss)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "bart"])
def test_with_graph_breaks_the_logits_stay_uncomputed(family, caplog):
    """Llama's break is a hook's. BART builds its criterion, which takes a break to fuse."""
    torch.compiler.reset()
    model, stock = training_pair(family, vocab_size=1009)
    if family == "llama":
        model.model.norm.register_forward_hook(torch.compiler.disable(lambda *_: None))
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    inputs = batch(stock, labels=True) | {"use_cache": False}
    output = compiled(**inputs)
    torch.testing.assert_close(output.loss, stock(**inputs).loss)
    assert output.logits is None
    assert f"{type(model).__name__} falls back" not in caplog.text
    assert graphs
    shape = ", ".join(map(str, [*inputs["labels"].shape, 1009]))
    assert not any(shape in graph.print_readable(print_output=False) for graph in graphs)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_patched_cross_entropy_gets_real_logits(family, monkeypatch):
    models = training_pair(family)
    monkeypatch.setattr(F, "cross_entropy", lambda logits, *_, **__: logits.clone().sum())
    assert torch.equal(*(model(**batch(model, labels=True)).loss for model in models))


def test_a_hook_and_a_thread_that_call_the_head_get_real_logits():
    def watch(model, seen):
        def hook(_, __, hidden):
            seen.append(model.lm_head(hidden))
            with ThreadPoolExecutor(1) as pool:
                seen.append(pool.submit(model.lm_head, hidden).result())

        model.model.layers[0].register_forward_hook(hook)
        return model(**batch(model, labels=True)), seen

    (ours, our_logits), (theirs, their_logits) = (
        watch(model, []) for model in training_pair("llama", num_hidden_layers=2)
    )
    assert ours.logits is None
    torch.testing.assert_close((ours.loss, our_logits), (theirs.loss, their_logits))


def test_a_model_with_no_language_model_says_so():
    assert [entry.part for entry in ff.swap(build("vit"), fuse_loss=True).left] == ["loss"]
