"""Whole Hugging Face layers run as fused blocks, and give what their own code gives."""

import pytest
import torch
import transformers
from torch import nn

import fusedformer as ff
from tests.adapters.models import FAMILIES, assert_same, batch, build, fused_functions_behind, swapped_copy
from tests.helpers import DEVICE, randn

OTHERS = ["electra", "modernbert", "qwen3", "phi3", "smollm3", "mbart", "opt"]


@pytest.mark.parametrize("family", FAMILIES + OTHERS)
def test_each_layer_is_one_function(family, launches):
    model = swapped_copy(build(family))
    cache = {"use_cache": False} if model.can_generate() else {}
    logits = model(**batch(model, "right"), **cache).logits
    assert fused_functions_behind(logits) == ([2, 3] if model.config.is_encoder_decoder else [2])


@pytest.mark.parametrize(
    ("family", "options"), [("modernbert", {}), ("phi3", {}), ("opt", {"do_layer_norm_before": False})]
)
def test_outputs_and_gradients(family, options, launches):
    stock = build(family, use_cache=False, **options)
    assert_same(swapped_copy(stock), stock, batch(stock, "right"))


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_cross_attention_to_an_empty_source(family, launches):
    stock = build(family, use_cache=False)
    inputs = batch(stock)
    inputs["attention_mask"][1] = 0
    torch.testing.assert_close(swapped_copy(stock)(**inputs).logits, stock(**inputs).logits, atol=1e-4, rtol=1e-4)


def test_pruned_heads_are_counted_from_the_weights(launches):
    stock = build("bert", num_attention_heads=4)
    attention = stock.bert.encoder.layer[0].attention
    for name in ("query", "key", "value"):
        setattr(attention.self, name, nn.Linear(32, 16, device=DEVICE))
    attention.output.dense = nn.Linear(16, 32, device=DEVICE)
    model, inputs = swapped_copy(stock), batch(stock, "right")
    logits = model(**inputs).logits
    torch.testing.assert_close(logits, stock(**inputs).logits, atol=1e-4, rtol=1e-4)
    assert fused_functions_behind(logits) == [2]


def test_rotary_tables_whose_halves_differ_are_honoured(launches):
    def skew(module, arguments, tables):
        tables[0][..., 0] *= 0.5

    stock = build("llama", use_cache=False)
    stock.model.rotary_emb.register_forward_hook(skew)
    inputs = batch(stock, "right")
    real = inputs["attention_mask"].bool()
    for options in ({}, {"unpad": True}):
        torch.testing.assert_close(swapped_copy(stock, **options)(**inputs).logits[real], stock(**inputs).logits[real])


def test_a_known_method_whose_children_were_never_built_is_left(launches):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "encoder_hidden_size": 24}
    model = transformers.Blip2QFormerModel(transformers.Blip2QFormerConfig(num_hidden_layers=1, **sizes))
    inputs = {"query_embeds": randn(2, 4, 32), "encoder_hidden_states": randn(2, 5, 24)}
    expected = model.to(DEVICE).eval()(**inputs).last_hidden_state
    ff.swap(model)
    torch.testing.assert_close(model(**inputs).last_hidden_state, expected)
