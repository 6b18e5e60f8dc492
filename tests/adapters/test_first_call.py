"""The first call of each kind of fused part is compared with the stock code, and leaves no trace."""

import re

import pytest
import torch
import transformers
from torch import nn

import fusedformer as ff
from fusedformer._torch_compat import running_node_number
from fusedformer.adapters import comparing
from fusedformer.kernels import norm as norm_kernels
from tests.adapters.models import batch, build, enable_checkpointing, swapped_copy
from tests.adapters.padded import assert_same_step, examples, step
from tests.helpers import DEVICE, randn


def plant_wrong_norm(monkeypatch, in_backward_alone):
    """The norm's kernels are given a weight that is a tenth too large."""
    right = norm_kernels._vectors

    def wrong(norm, statistics):
        is_wrong = norm.weight is not None and (running_node_number() is not None or not in_backward_alone)
        return right(norm._replace(weight=norm.weight * 1.1) if is_wrong else norm, statistics)

    monkeypatch.setattr(norm_kernels, "_vectors", wrong)


@pytest.mark.skipif(DEVICE == "cuda", reason="a replayed launch would keep the fault, or miss it")
@pytest.mark.parametrize(("in_backward", "symptom"), [(False, "its output"), (True, "its gradient of")])
@pytest.mark.parametrize("options", [{}, {"unpad": True}])
def test_a_wrong_kernel_is_found_and_not_used(options, in_backward, symptom, monkeypatch, launches, caplog):
    stock = build("bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0).train()
    model = swapped_copy(stock, check=True, **options)
    plant_wrong_norm(monkeypatch, in_backward)
    for _ in range(2):
        assert_same_step(model, stock, examples(stock))
    assert re.search(f"BertLayer .* {symptom}.* differed from the stock code's", caplog.text)
    with pytest.raises(AssertionError):
        assert_same_step(swapped_copy(stock, check=False, **options), stock, examples(stock))


def test_like_parts_are_compared_once_for_each_dtype(launches):
    model = nn.Sequential(*(nn.LayerNorm(16) for _ in range(3))).to(DEVICE).eval()
    ff.swap(model)
    counts = []
    for dtype in (torch.float32, torch.float32, torch.float16):
        before = len(launches)
        with torch.no_grad():
            model.to(dtype)(randn(4, 16, dtype=dtype))
        counts.append(len(launches) - before)
    assert counts == [4, 3, 4]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_it_leaves_the_generator_hooks_and_gradients_as_they_would_be(reentrant, launches):
    results = []
    for check in (False, True):
        model = swapped_copy(build("bert"), check=check, unpad=True).train()
        if reentrant is not None:
            enable_checkpointing(model, reentrant)
        calls = []
        model.bert.embeddings.LayerNorm.register_forward_hook(lambda *_, calls=calls: calls.append("module"))
        model.bert.encoder.layer[0].output.dense.weight.register_hook(lambda _, calls=calls: calls.append("weight"))
        torch.manual_seed(0)
        output, gradients = step(model, examples(model))
        results.append((output.loss, gradients, torch.rand(3).to(DEVICE), len(calls)))
    assert comparing.mismatches
    assert not any(comparing.mismatches.values())
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_batch_that_overflows_raises_no_alarm(launches, caplog):
    model = build("llama").train()
    ff.swap(model)
    inputs = batch(model)
    model(inputs_embeds=torch.full((2, 7, 32), torch.inf, device=DEVICE))
    model(**inputs)
    assert "swap:" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "name",
    ["sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"],
)
def test_no_false_alarm_in_bf16_on_real_weights(name, autocast, launches, caplog):
    cls = transformers.T5EncoderModel if "t5" in name else transformers.AutoModel
    model = cls.from_pretrained(name, dtype=torch.float32 if autocast else torch.bfloat16, num_hidden_layers=2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = tokenizer(["Two dogs run across the wet grass.", "Rain."], padding=True, return_tensors="pt").to(DEVICE)
    for options in ({}, {"unpad": True}):
        ff.swap(model.to(DEVICE).train(), **options)
        with torch.autocast(DEVICE, torch.bfloat16, autocast):
            model(text.input_ids, attention_mask=text.attention_mask)
        assert comparing.mismatches
        assert not any(comparing.mismatches.values())
    assert "falls back" not in caplog.text
