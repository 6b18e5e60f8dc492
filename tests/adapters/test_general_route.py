"""A layer that the blocks cannot run runs its own code on packed tokens, unless that code mixes tokens."""

import copy

import peft
import pytest
import torch
from torch import nn

import fusedformer as ff
from tests.adapters import zoo
from tests.adapters.models import build, swapped_copy
from tests.adapters.padded import assert_same_step, examples, two_layers
from tests.helpers import DEVICE

QUICK = ["mpnet", "deberta-v2", "gemma2", "mixtral"]
OTHERS = ["gemma3_text", "qwen3_moe", "gpt_oss", "deepseek_v3", "olmo2", "granite", "gpt_neox", "esm"]


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_loss_and_gradients_are_stocks(name, packed_layers, caplog):
    stock, inputs = zoo.build(name)
    model = copy.deepcopy(stock)
    ff.swap(model, unpad=True)
    _, stock_loss, stock_gradients = zoo.loss_and_gradients(stock, inputs)
    for _ in range(2):
        _, loss, gradients = zoo.loss_and_gradients(model, inputs)
        torch.testing.assert_close(loss, stock_loss)
        assert (gradients - stock_gradients).norm() < 2e-5 * stock_gradients.norm()
    assert packed_layers == [16] * 2 * stock.config.num_hidden_layers
    assert "swap:" not in caplog.text


def test_experts_are_called_between_the_fused_sublayers():
    fused = {(entry.module, entry.part) for entry in ff.swap(zoo.build("mixtral")[0]).fused}
    assert ("MixtralDecoderLayer", "add + norm") in fused


def test_whispers_decoder(packed_layers):
    stock = build("whisper")
    labels = examples(two_layers("t5"))["labels"]
    inputs = {"input_features": torch.randn(3, 4, 14).to(DEVICE), "labels": labels}
    assert_same_step(swapped_copy(stock, unpad=True), stock, inputs)
    assert packed_layers == [(labels != -100).sum()]


def test_a_balancing_loss_that_reads_the_routers_logits():
    stock, inputs = zoo.build("mixtral")
    ours, theirs = (each(**inputs, output_router_logits=True) for each in (swapped_copy(stock, unpad=True), stock))
    torch.testing.assert_close((ours.loss, ours.aux_loss), (theirs.loss, theirs.aux_loss))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


EACH_TOKEN_ALONE = {
    "another activation": lambda x: x * x.sin(),
    "a clamp": lambda x: x.clamp(-0.1, 0.1),
    "a softmax over features": lambda x: x.softmax(-1),
}
ACROSS_TOKENS = {
    "a mean over the sentence": lambda x: x - x.mean(1, keepdim=True),
    "a mean over the batch": lambda x: x - x.mean(0),
    "the first token": lambda x: x * x[:, :1],
    "a shift": lambda x: x.roll(1, 1),
    "a running sum": lambda x: x.cumsum(1),
    "the length": lambda x: x / x.shape[1],
    "the position": lambda x: x + torch.arange(x.shape[1], device=x.device)[:, None],
    "a branch on a value": lambda x: x.relu() if x.isfinite().all() else x,
    "the largest of all": lambda x: x / x.abs().max(),
    "a share that is still zero": lambda x: x + 0.0 * x.mean(1, keepdim=True),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", EACH_TOKEN_ALONE | ACROSS_TOKENS)
def test_a_replaced_activation(name, when, packed_layers):
    stock = two_layers("bert")
    model = swapped_copy(stock, unpad=True) if when == "after" else copy.deepcopy(stock)
    for each in (model, stock):
        each.bert.encoder.layer[1].intermediate.intermediate_act_fn = Calls((EACH_TOKEN_ALONE | ACROSS_TOKENS)[name])
    if when == "before":
        (row,) = [entry for entry in ff.swap(model, unpad=True, check=False).entries if entry.part == "unpadding"]
        assert ("mix" in (row.reason or "")) == (name in ACROSS_TOKENS and name != "the position")
    assert_same_step(model, stock, examples(stock))
    if name in EACH_TOKEN_ALONE:
        assert len(packed_layers) == 2


def test_a_replaced_norm_and_a_replaced_forward(packed_layers):
    stock = two_layers("llama")
    layer = stock.model.layers[0]
    layer.input_layernorm = Calls(lambda x: (0.5 * x).tanh())
    layer.mlp.act_fn.forward = nn.functional.mish
    assert_same_step(swapped_copy(stock, unpad=True), stock, examples(stock))
    assert len(packed_layers) == 2


@pytest.mark.parametrize(
    ("config", "is_packed"),
    [
        (peft.LilyConfig(target_modules=["value"], r=4, num_B=4, init_weights=False), False),
        (peft.LoraConfig(target_modules=["value"], r=2, use_dora=True, init_lora_weights=False), True),
        (peft.IA3Config(target_modules=["value"], feedforward_modules=[], init_ia3_weights=False), True),
    ],
    ids=["Lily, which pools over the batch", "DoRA", "IA3"],
)
def test_other_methods_of_peft(config, is_packed, packed_layers):
    stock = peft.get_peft_model(two_layers("bert"), config).eval()
    assert_same_step(swapped_copy(stock, unpad=True), stock, examples(stock))
    assert bool(packed_layers) == is_packed


def test_prefix_tuning_of_a_classifier():
    config = peft.PrefixTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)
    stock = peft.get_peft_model(two_layers("llama", "ForSequenceClassification"), config)
    inputs = examples(stock) | {"labels": torch.tensor([0, 1, 1], device=DEVICE)}
    assert_same_step(swapped_copy(stock, unpad=True), stock, inputs)


@pytest.mark.filterwarnings("ignore")
def test_a_model_that_is_quantised_after_the_swap():
    stock = two_layers("t5").cpu()
    inputs = {name: value.cpu() for name, value in examples(stock).items()}
    models = (torch.ao.quantization.quantize_dynamic(x, {nn.Linear}) for x in (swapped_copy(stock, unpad=True), stock))
    torch.testing.assert_close(*(model(**inputs).loss for model in models), atol=0.05, rtol=0)


def test_a_bias_whose_largest_distance_is_below_its_exact_buckets():
    stock = two_layers("t5", relative_attention_max_distance=3)
    assert_same_step(swapped_copy(stock, unpad=True), stock, examples(stock))


def test_a_layer_that_is_swapped_again():
    stock = two_layers("llama")
    model = swapped_copy(stock, unpad=True)
    ff.swap(model.model.layers[0])
    assert_same_step(model, stock, examples(stock))
