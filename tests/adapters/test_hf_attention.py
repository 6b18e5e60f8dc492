import copy
import functools
import logging

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.masking_utils import create_causal_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import fusedformer as ff
import fusedformer.hf
from fusedformer.adapters.huggingface.attention import attend
from tests.adapters.models import attention_forwards, batch, build, kernels_in, swapped_copy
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
    mask = torch.randn(2, 1, queries, 7).to(DEVICE)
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


def test_one_set_of_queries_may_serve_a_batch():
    module = swapped_copy(build("bart")).model.decoder.layers[0].encoder_attn
    queries, keys = torch.randn(1, 2, 3, 16).to(DEVICE), torch.randn(2, 2, 5, 16).to(DEVICE)
    with kernels_running():
        ours = attend(ALL_ATTENTION_FUNCTIONS["sdpa"], module, queries, keys, keys, None)[0]
    assert_close(ours, F.scaled_dot_product_attention(queries, keys, keys).transpose(1, 2))


DOCUMENTS = [[5, 6, 7, 8, 9], [10], [11, 12, 13]]


def flattened(documents):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    inputs = collate([{"input_ids": document} for document in documents])
    return {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in inputs.items() if name != "labels"}


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize(
    ("family", "name"),
    [("llama", "sdpa"), ("mistral", "sdpa"), ("mistral", "fusedformer"), ("bert", "sdpa"), ("gpt-oss", "eager")],
)
def test_packed_documents_stay_apart(family, name, use_cache, backend):
    stock, model = (build(family, attn_implementation=x) for x in ("eager", name))
    if name != "fusedformer":
        ff.swap(model)
    alone = torch.cat([stock(torch.tensor([document], device=DEVICE)).logits for document in DOCUMENTS], 1)
    assert_close(model(**flattened(DOCUMENTS), use_cache=use_cache).logits, alone)


@pytest.mark.parametrize("keywords", [{"output_attentions": True}, {"novelty": 1}])
@pytest.mark.parametrize("name", ["sdpa", "eager"])
def test_packed_documents_stay_apart_in_the_stock_function_too(name, keywords):
    stock = build("llama", attn_implementation=name)
    alone = torch.cat([stock(torch.tensor([document], device=DEVICE)).logits for document in DOCUMENTS], 1)
    assert_close(swapped_copy(stock)(**flattened(DOCUMENTS), **keywords).logits, alone)


def test_offsets_that_do_not_fit_are_refused():
    inputs = flattened(DOCUMENTS)
    with pytest.raises(ValueError, match="cu_seq_lens_q must rise from 0 to at most the 9 tokens"):
        swapped_copy(build("llama"))(**inputs | {"cu_seq_lens_q": inputs["cu_seq_lens_q"] * 2})


@pytest.mark.skipif(DEVICE == "cuda", reason="the interpreter counts the FLOPs")
@pytest.mark.parametrize(
    "case", ["offsets", *(pytest.param(x, marks=pytest.mark.slow) for x in ("positions", "window"))]
)
def test_packed_and_windowed_calls_do_the_work_of_our_own_op(case):
    length, window = 512, 32
    model = swapped_copy(build("mistral", sliding_window=window if case == "window" else None))
    inputs = flattened([[3] * 64] * (length // 64))
    offsets, q, k = inputs["cu_seq_lens_q"], torch.randn(length, 2, 16), torch.randn(length, 1, 16)
    kept = {"offsets": inputs, "positions": ["input_ids", "position_ids"], "window": ["input_ids"]}[case]
    with kernels_running() as theirs:
        model(**{name: inputs[name] for name in kept}, use_cache=case != "positions")
    with kernels_running() as ours:
        if case == "window":
            ff.attention(*(x.transpose(0, 1)[None] for x in (q, k, k)), causal=True, window=(window - 1, 0))
        else:
            ff.varlen_attention(q, k, k, offsets, offsets, 64, 64, causal=True)
    flops = [sum(x.flops for x in launches if x.name.startswith("attention")) for launches in (theirs, ours)]
    assert 0 < flops[0] <= 1.25 * flops[1]


@pytest.mark.slow
def test_a_mask_edited_under_the_compiler_is_read(launches):
    def prefix_language_model(model):
        mask = create_causal_mask(model.config, embeddings, padding, None)
        mask[:, :, :4, :4] = True
        return model(inputs_embeds=embeddings, attention_mask=mask, use_cache=False).logits

    stock = build("llama")
    embeddings, padding = torch.randn(2, 7, 32).to(DEVICE), batch(stock, "right")["attention_mask"]
    compiled = torch.compile(prefix_language_model, backend="eager", fullgraph=True)
    assert_close(compiled(swapped_copy(stock)), prefix_language_model(stock))


def test_the_config_can_still_ask_for_weights(launches):
    stock = build("llama", attn_implementation="eager")
    model = swapped_copy(stock)
    stock.config.output_attentions = model.config.output_attentions = True
    assert_close(model(**batch(stock)).attentions, stock(**batch(stock)).attentions)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sdpa", "eager"])
def test_generate_batch(name):
    stock = build("llama", attn_implementation=name)
    generation = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)
    tokens = []
    for model in (stock, swapped_copy(stock)):
        paging = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32, use_cuda_graph=False)
        with kernels_running():
            results = model.generate_batch(DOCUMENTS, generation, paging, progress_bar=False)
        tokens.append([result.generated_tokens for result in results.values()])
    assert tokens[0] == tokens[1]
    assert [len(generated) for generated in tokens[0]] == [3, 3, 3]


@pytest.mark.parametrize("place", ["table", "file", "torch"])
def test_a_patched_attention_function_is_called(place, launches, monkeypatch):
    def halved(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args[:3], args[3] / 2, *args[4:], **kwargs))

    stock = build("llama", attn_implementation="eager" if place == "file" else "sdpa")
    model, before = swapped_copy(stock), stock(**batch(stock)).logits
    if place == "table":
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", halved(ALL_ATTENTION_FUNCTIONS["sdpa"]))
    elif place == "file":
        monkeypatch.setattr(modeling_llama, "eager_attention_forward", halved(modeling_llama.eager_attention_forward))
    else:
        sdpa = F.scaled_dot_product_attention
        monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *args, **kwargs: sdpa(*args, **kwargs) / 2)
    after = stock(**batch(stock)).logits
    assert not torch.allclose(before, after)
    assert_close(model(**batch(stock)).logits, after)


def test_rotary_tables_whose_halves_differ_are_honoured(launches):
    stock = build("gemma2")
    stock.model.rotary_emb.register_forward_hook(lambda _, __, tables: [x * torch.arange(16).to(x) / 9 for x in tables])
    assert_close(swapped_copy(stock)(**batch(stock)).logits, stock(**batch(stock)).logits)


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
    ff.swap(model, check=False)
    inputs = batch(build("bert"), "right") | batch(build("vit"))
    assert_close(model(**inputs).logits_per_text, stock(**inputs).logits_per_text)
    assert attention_forwards(launches) == 2
