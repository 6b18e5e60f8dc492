"""Users derive from transformers' models, and then take, compute and return other things."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.adapters.models import swapped_copy
from tests.adapters.padded import assert_same_step, examples, two_layers
from tests.helpers import DEVICE


class TakesAnything(transformers.LlamaForCausalLM):
    def forward(self, *args, labels=None, **kwargs):
        return super().forward(*args, labels=labels, **kwargs)


class HidesThePrompt(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        return super().forward(input_ids, attention_mask, labels=F.pad(labels[:, 2:], (2, 0), value=-100))


class LabelsEveryToken(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        logits = self.lm_head(self.model(input_ids, attention_mask)[0]).flatten(0, 1)
        loss = F.cross_entropy(logits, input_ids.masked_fill(attention_mask == 0, -100).flatten())
        return transformers.modeling_outputs.CausalLMOutput(loss)


class AddsToItsOutput(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        output = super().forward(input_ids, attention_mask, labels=labels)
        output["first"] = output.second = output.loss.detach()
        return output


def without_dropout(cls):
    config = two_layers("bart", dropout=0.0) if cls is transformers.BartForCausalLM else two_layers("llama")
    return cls(config.config).train()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])])
@pytest.mark.parametrize("cls", [TakesAnything, HidesThePrompt, LabelsEveryToken, transformers.BartForCausalLM])
def test_the_loss_counts_the_labels_that_the_code_counts(cls, device):
    """On a GPU the labelled rows are gathered without a wait, by a bound on their number."""
    stock = without_dropout(cls).to(device)
    inputs = {name: value.to(device) for name, value in examples(two_layers("llama")).items()}
    if cls is LabelsEveryToken:
        inputs["labels"][:, 2:] = -100
    ours, _ = assert_same_step(swapped_copy(stock, unpad=True, fuse_loss=True), stock, inputs)
    assert ours.logits is None


def test_what_is_added_to_the_output_stays():
    model = swapped_copy(without_dropout(AddsToItsOutput).to(DEVICE), fuse_loss=True)
    output = model(**examples(model))
    assert output.logits is None
    assert output["first"] == output.second == output.loss


@pytest.mark.parametrize(
    "pick", [lambda hidden: hidden, lambda hidden: hidden[:, 0], lambda hidden: {"states": hidden}], ids=range(3)
)
def test_a_stack_may_return_a_tensor_or_a_dictionary(pick, packed_layers):
    class Encoder(transformers.BertModel):
        def forward(self, input_ids, attention_mask=None, **kwargs):
            return pick(super().forward(input_ids, attention_mask, **kwargs)[0])

    stock = Encoder(two_layers("bert").config).to(DEVICE).eval()
    inputs = examples(two_layers("bert"))
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    expected = transformers.BertModel.forward(stock, ids, mask)[0] * mask[..., None]
    torch.testing.assert_close(swapped_copy(stock, unpad=True)(ids, mask), pick(expected))
    assert packed_layers


def test_the_class_of_a_swapped_model_builds_a_stock_one():
    model = swapped_copy(two_layers("llama"), unpad=True, fuse_loss=True)
    assert type(type(model)(model.config)) is transformers.LlamaForCausalLM
