import copy
import logging

import pytest
import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import fusedformer as ff
import fusedformer.hf
from tests.adapters.models import assert_same, attention_forwards, batch, build, kernels_in, swapped_copy
from tests.helpers import DEVICE, kernels_running


@pytest.fixture(autouse=True)
def _no_gradients(request):
    with torch.set_grad_enabled("gradients" in request.node.name):
        yield


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def reasons(report):
    return " ".join(entry.reason for entry in report.left)


@pytest.mark.parametrize("family", ["bert", "gpt2", "t5", "opt"])
def test_loading_by_name(family, backend, tmp_path):
    stock = build(family)
    stock.save_pretrained(tmp_path)
    model = type(stock).from_pretrained(tmp_path, attn_implementation=fusedformer.hf.NAME).to(DEVICE)
    assert_close(model(**batch(stock, "left")).logits, stock(**batch(stock, "left")).logits)


def test_gradients_of_a_family_with_no_row(launches):
    stock = build("opt")
    assert_same(swapped_copy(stock), stock, batch(stock, "left"))
    assert kernels_in(launches) == {"attention", "norm"}


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5", "gemma2"])
def test_eager_is_reproduced_even_at_padding(family, launches):
    stock = build(family, attn_implementation="eager")
    assert_close(swapped_copy(stock)(**batch(stock, "left")).logits, stock(**batch(stock, "left")).logits)
    assert "attention" in kernels_in(launches)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_eager_still_returns_its_weights(family, launches):
    stock = build(family, attn_implementation="eager")
    ours, theirs = (model(**batch(stock), output_attentions=True).attentions for model in (swapped_copy(stock), stock))
    assert len(ours) == 1
    assert_close(ours, theirs)


def test_soft_cap_is_honoured_when_loaded_by_name(backend):
    stock, model = (build("gemma2", attn_implementation=name) for name in ("eager", "fusedformer"))
    assert_close(model(**batch(stock)).logits, stock(**batch(stock)).logits)


@pytest.mark.parametrize("padding", [None, "right"])
@pytest.mark.parametrize("family", ["gpt-oss", "bloom"])
def test_sinks_and_hand_written_attention_survive_our_name(family, padding):
    stock, model = (build(family, attn_implementation=name) for name in ("eager", "fusedformer"))
    with kernels_running() as launches:
        assert_close(model(**batch(stock, padding)).logits, stock(**batch(stock, padding)).logits)
    assert bool(launches) == (family == "gpt-oss")


def test_attention_that_is_left_says_why():
    assert "its code is its own" in reasons(ff.swap(build("bloom")))
    assert "attention weights" in reasons(ff.swap(build("bert", attn_implementation="eager", output_attentions=True)))
    assert "flex_attention" in reasons(ff.swap(build("llama", attn_implementation="flex_attention")))


def test_a_model_that_branches_on_the_name_refuses_ours():
    model = build("sparse", attn_implementation="fusedformer")
    with pytest.raises(NotImplementedError, match="DeepseekV32Attention may depend on the name"):
        model(**batch(model))


def test_an_unknown_argument_reaches_the_stock_function(launches, caplog):
    stock = build("llama")
    with caplog.at_level(logging.WARNING, "fusedformer"):
        assert_close(swapped_copy(stock)(**batch(stock), novelty=1).logits, stock(**batch(stock)).logits)
    assert "attention" not in kernels_in(launches)
    assert "was given novelty" in caplog.text


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize("queries", [1, 7])
def test_a_users_mask_is_taken_as_it_is(dtype, queries, launches):
    stock = build("llama")
    mask = torch.randn(2, 1, queries, 7, device=DEVICE)
    inputs = batch(stock) | {"attention_mask": mask > -0.5 if dtype == torch.bool else mask}
    assert_close(swapped_copy(stock)(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize("inference", [False, True])
def test_a_mask_edited_in_place_is_read(inference, launches):
    def reveal_everything(module, args, kwargs):
        kwargs["attention_mask"].fill_(True)

    stock = build("llama")
    stock.model.layers[0].self_attn.register_forward_pre_hook(reveal_everything, with_kwargs=True)
    model, inputs = swapped_copy(stock), batch(stock, "left")
    with torch.inference_mode(inference):
        assert_close(model(**inputs).logits, stock(**inputs).logits)


def test_our_name_set_after_swapping_an_eager_model_keeps_causality(backend):
    stock = build("llama", attn_implementation="eager")
    model = swapped_copy(stock)
    model.set_attn_implementation(fusedformer.hf.NAME)
    assert_close(model(**batch(stock)).logits, stock(**batch(stock)).logits)


def test_one_set_of_queries_may_serve_a_batch(launches):
    stock = build("bart").model.decoder.layers[0]
    x, memory = torch.randn(1, 3, 32, device=DEVICE), torch.randn(2, 5, 32, device=DEVICE)
    queries, keys = x.view(1, 2, 3, 16), memory.view(2, 2, 5, 16)
    model = swapped_copy(stock)
    ours, theirs = (
        ALL_ATTENTION_FUNCTIONS[layer.encoder_attn.config._attn_implementation](
            layer.encoder_attn, queries, keys, keys, None
        )
        for layer in (model, stock)
    )
    assert_close(ours, theirs)
    assert_close(model(x), stock(x))


def test_packed_sequences_stay_apart(launches):
    stock = build("llama")
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3]], device=DEVICE)
    inputs = {"input_ids": batch(stock)["input_ids"], "position_ids": positions, "use_cache": False}
    assert_close(swapped_copy(stock)(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("static", [False, True])
def test_prefill_in_chunks(static, padding, launches):
    stock = build("llama")
    model, (ids, mask) = swapped_copy(stock), batch(stock, padding).values()
    cache = transformers.StaticCache(model.config, max_cache_len=9) if static else transformers.DynamicCache()
    with torch.inference_mode():
        chunks = [model(ids[:, a:b], mask[:, :b], None, cache).logits for a, b in ((0, 3), (3, 6), (6, 7))]
    assert_close(torch.cat(chunks, 1), stock(ids, mask).logits)


def test_two_towers(launches):
    tower = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 48}
    text = tower | {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.CLIPConfig(text_config=text, vision_config=tower | {"image_size": 8, "patch_size": 4})
    model = transformers.CLIPModel(config).to(DEVICE).eval()
    stock = copy.deepcopy(model)
    ff.swap(model)
    inputs = batch(build("bert"), "right") | batch(build("vit"))
    assert_close(model(**inputs).logits_per_text, stock(**inputs).logits_per_text)
    assert attention_forwards(launches) == 2
