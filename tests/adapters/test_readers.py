"""Whatever reads the padding gets stock's result or an error, and what does not is left in peace."""

import pytest
import torch
import transformers
from torch import nn

import fusedformer as ff
from tests.adapters.models import swapped_copy
from tests.adapters.padded import assert_same_step, examples, two_layers
from tests.helpers import DEVICE

ERROR = r"unpad=True.*reads padding.*check=False"


def encoder(padding="right", **options):
    model = two_layers("bert").bert
    ff.swap(model, unpad=True, **options)
    inputs = examples(two_layers("bert"), padding)
    del inputs["labels"]
    return model, inputs, inputs["attention_mask"][..., None]


def recurrent(hidden, mask):
    torch.manual_seed(0)
    return nn.LSTM(32, 4, batch_first=True, bidirectional=True, device=DEVICE)(hidden)[0] * mask


READERS = {
    "an unmasked mean": lambda hidden, mask: hidden.mean(1),
    "the last position": lambda hidden, mask: hidden[:, -1],
    "a recurrent layer": recurrent,
    "a division by the norm": lambda hidden, mask: (hidden / hidden.norm(dim=-1, keepdim=True) * mask)[..., 0],
    "a convolution": lambda hidden, mask: nn.functional.avg_pool1d(hidden.mT, 3, 1, 1).mT * mask,
}
OTHERS = {
    "a masked mean": lambda hidden, mask: (hidden * mask).sum(1) / mask.sum(1),
    "a masked maximum": lambda hidden, mask: hidden.masked_fill(mask == 0, -1e9).amax(1),
    "the first token": lambda hidden, mask: hidden[:, 0],
    "a mask that leaves rounding": lambda hidden, mask: hidden * (mask + 1e-9),
    "a loss that overflows": lambda hidden, mask: hidden * torch.inf,
}


@pytest.mark.parametrize("name", READERS)
def test_a_reader_raises_in_the_first_backward(name):
    model, inputs, mask = encoder()
    loss = READERS[name](model(**inputs)[0], mask).sin().sum()
    with pytest.raises(RuntimeError, match=ERROR):
        loss.backward()


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_head_trains(name, packed_layers):
    model, inputs, mask = encoder()
    OTHERS[name](model(**inputs)[0], mask).sin().sum().backward()
    assert len(packed_layers) == 2


def test_a_reader_of_an_earlier_layer_raises():
    model, inputs, _ = encoder()
    with pytest.raises(RuntimeError, match=ERROR):
        model(**inputs, output_hidden_states=True).hidden_states[1].sum().backward()


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu), "cpu"])
def test_a_later_reader_raises_by_the_next_step(device):
    model, inputs, mask = encoder()
    inputs = {name: value.to(device) for name, value in inputs.items()}
    model.to(device).train()
    (model(**inputs)[0] * mask.to(device)).sum().backward()
    loss = model(**inputs)[0].sum()
    with pytest.raises(RuntimeError, match=ERROR):  # noqa: PT012
        loss.backward()
        model(**inputs)


def test_without_the_check_a_model_trains_on_the_zeros():
    model, inputs, mask = encoder(check=False)
    hidden = model(**inputs)[0]
    hidden.sum().backward()
    assert not (hidden * (1 - mask)).any()


def test_timing_sends_no_gradient_to_the_padding():
    model, inputs, _ = encoder()
    assert ff.swap(model.train(), unpad=True, verify=inputs, timed=True).speedup > 0


def test_labels_on_padding_that_the_trainer_hides_from_the_head(tmp_path):
    model = two_layers("bert", "ForTokenClassification")
    ff.swap(model, unpad=True)
    inputs = examples(model)
    rows = torch.utils.data.StackDataset(**inputs | {"labels": inputs["input_ids"] % 2})
    arguments = transformers.TrainingArguments(tmp_path, label_smoothing_factor=0.1, dataloader_pin_memory=False)
    with pytest.raises(RuntimeError, match=ERROR):
        transformers.Trainer(model, arguments, train_dataset=rows).train()


@pytest.mark.parametrize("training", [False, True])
def test_what_predicts_a_real_token_is_stocks_in_either_mode(training):
    stock = two_layers("llama").train(training)
    inputs = examples(stock, "left") | {"labels": None}
    ours, theirs = (each(**inputs).logits[:, :-1] for each in (swapped_copy(stock, unpad=True), stock))
    predicts = inputs["attention_mask"][:, 1:].bool()
    torch.testing.assert_close(ours[predicts], theirs[predicts])


def test_masked_positions_that_hold_a_token_are_computed(packed_layers):
    """As ColBERT's queries hold [MASK]."""
    model, inputs, mask = encoder()
    inputs["input_ids"].masked_fill_(mask[..., 0] == 0, 4)
    torch.testing.assert_close(model(**inputs)[0], two_layers("bert").bert(**inputs)[0])
    assert not packed_layers


def test_a_hook_after_the_layers_gets_stocks_padding():
    stock = two_layers("bert", "ForSequenceClassification")
    stock.bert.pooler.register_forward_pre_hook(lambda _, arguments: arguments[0].mean(1, keepdim=True))
    inputs = examples(stock) | {"labels": torch.tensor([0, 1, 1], device=DEVICE)}
    assert_same_step(swapped_copy(stock, unpad=True), stock, inputs)


def test_hidden_states_lie_on_the_way_to_the_loss(packed_layers):
    def gradients(model):
        output = model(**examples(model), output_hidden_states=True)
        return torch.autograd.grad(output.loss, output.hidden_states)

    stock = two_layers("bert")
    torch.testing.assert_close(gradients(swapped_copy(stock, unpad=True)), gradients(stock))
    assert packed_layers


def test_a_decoder_that_does_not_shift_its_labels():
    stock = transformers.BartForCausalLM(two_layers("bart").config).to(DEVICE).eval()
    inputs = examples(two_layers("llama"))
    inputs["labels"][1, 4] = 9  # on the first pad
    torch.testing.assert_close(swapped_copy(stock, unpad=True)(**inputs).loss, stock(**inputs).loss)


def test_one_source_for_several_targets():
    stock = two_layers("t5")
    inputs = examples(stock)
    encoded = stock.encoder(inputs["input_ids"][:1])[0].detach()
    inputs = {"encoder_outputs": (encoded,), "labels": inputs["labels"]}
    assert_same_step(swapped_copy(stock, unpad=True), stock, inputs)


def test_question_answering_is_stocks_and_says_so_at_once(caplog):
    stock = two_layers("bert", "ForQuestionAnswering")
    model = swapped_copy(stock, unpad=True)
    assert "unpad=True does nothing for BertForQuestionAnswering, because question answering" in caplog.text
    inputs = examples(stock)
    del inputs["labels"]
    torch.testing.assert_close(model(**inputs).start_logits, stock(**inputs).start_logits)
