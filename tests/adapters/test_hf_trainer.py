"""The documented recipe trains as the stock `Trainer` does."""

import pytest
import torch
import transformers

import fusedformer as ff
import fusedformer.hf
from fusedformer.adapters.loss import logits
from tests.adapters import zoo


def train(name, base, smoothing, folder, fused):
    model, inputs = zoo.build(name)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(inputs["labels"])
    rows = [{key: x[row % 2].cpu().roll(row // 2) for key, x in inputs.items()} for row in range(4)]
    arguments = transformers.Seq2SeqTrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        adam_epsilon=1e-3,
        label_smoothing_factor=smoothing,
        max_steps=2,
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    if fused:
        ff.swap(model, fuse_loss=True)
        base = type("Trainer", (fusedformer.hf.FusedTrainer, base), {})
    trainer = base(model, arguments, train_dataset=rows, eval_dataset=rows)
    loss = trainer.train().training_loss
    assert isinstance(trainer.optimizer.optimizer, ff.optim.AdamW) == fused
    return loss, trainer.evaluate()["eval_loss"], model.state_dict()


@pytest.mark.parametrize(
    ("name", "base", "smoothing"),
    [
        ("llama", "Trainer", 0.1),
        ("bart", "Seq2SeqTrainer", 0.1),
        pytest.param("llama", "Trainer", 0.0, marks=pytest.mark.slow),
        pytest.param("bert", "Trainer", 0.1, marks=pytest.mark.slow),
    ],
)
def test_the_same_losses_and_weights_without_logits(name, base, smoothing, tmp_path, monkeypatch):
    calls, op = [], logits.linear_cross_entropy
    monkeypatch.setattr(logits, "linear_cross_entropy", lambda *args, **kwargs: calls.append(1) or op(*args, **kwargs))
    ours, theirs = (train(name, getattr(transformers, base), smoothing, tmp_path, fused) for fused in (True, False))
    assert len(calls) == 4
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
