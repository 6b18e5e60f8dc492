"""Published checkpoints, which have outliers and scales that random weights lack. These tests download."""

import copy

import pytest
import torch
import transformers

import fusedformer as ff
from tests.adapters.models import assert_same, kernels_in, swapped_copy
from tests.helpers import DEVICE

pytestmark = pytest.mark.slow

# For each checkpoint: its class, and the settings that keep only its first layers.
CHECKPOINTS = {
    "distilbert/distilgpt2": ("GPT2LMHeadModel", {"n_layer": 1}),
    "google-bert/bert-base-uncased": ("BertForMaskedLM", {"num_hidden_layers": 1}),
    "google-t5/t5-small": ("T5ForConditionalGeneration", {"num_layers": 1, "num_decoder_layers": 1}),
    "openai/whisper-tiny": ("WhisperForConditionalGeneration", {"encoder_layers": 1, "decoder_layers": 1}),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("LlamaForCausalLM", {"num_hidden_layers": 1}),
}
SENTENCES = [
    "Two dogs run across the wet grass.",
    "A child laughs.",
    "The old man repairs a bicycle in front of his shop.",
    "It rains.",
]
AUDIO_POSITIONS = 50  # one second, in place of Whisper's 30


def load(name, **options):
    model = getattr(transformers, CHECKPOINTS[name][0]).from_pretrained(name, dtype=torch.float32, **options)
    if model.main_input_name == "input_features":
        positions = model.model.encoder.embed_positions
        positions.weight.data = positions.weight.data[:AUDIO_POSITIONS]
        model.config.max_source_positions = positions.num_embeddings = AUDIO_POSITIONS
    return model.to(DEVICE)


def examples(name, model):
    """Padded to one length, with as many labels as each sentence has tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    text = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    inputs = {"input_ids": text.input_ids, "attention_mask": text.attention_mask}
    if model.main_input_name == "input_features":
        inputs = {"input_features": torch.randn(len(SENTENCES), 80, 2 * AUDIO_POSITIONS) * 0.3}
    return inputs | {"labels": text.input_ids.masked_fill(text.attention_mask == 0, -100)}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits(name, launches):
    stock = load(name)
    inputs = {key: value[:2].to(DEVICE) for key, value in examples(name, stock).items()}
    assert_same(swapped_copy(stock), stock.requires_grad_(False), inputs)
    assert kernels_in(launches) == {"attention", "norm", "ffn"}


def fine_tune(model, data, folder):
    """The loss and gradient norm of each step. A step accumulates two batches with unequal numbers of labels."""
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.02,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=torch.utils.data.StackDataset(**data))
    trainer.train()
    return torch.tensor([[float(row["loss"]), float(row["grad_norm"])] for row in trainer.state.log_history[:-1]])


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_trainer_follows_the_stock_loss(name, launches, tmp_path):
    """Without dropout, whose masks differ, and on the first layer only, since the interpreter is slow."""
    config = transformers.AutoConfig.from_pretrained(name)
    rates = {key: 0.0 for key, value in vars(config).items() if "drop" in key and isinstance(value, float)}
    stock = load(name, **rates, **CHECKPOINTS[name][1])
    model, data = copy.deepcopy(stock), examples(name, stock)
    assert not ff.swap(model, fuse_loss=True).left
    has_logits = []
    model.register_forward_hook(lambda _, __, output: has_logits.append("logits" in output))

    ours, theirs = fine_tune(model, data, tmp_path), fine_tune(stock, data, tmp_path)
    assert theirs[-1, 0] < 0.99 * theirs[0, 0]
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
    assert has_logits == [False] * 6
    assert kernels_in(launches) == {"attention", "norm", "ffn"}
