"""The flattened peer does the padded batch's work. torch's flash kernel needs a card, so a formula stands in."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from bench import agreement
from bench.case import Setting
from bench.cases import fine_tuning


def flash_varlen(q, k, v, offsets, _, longest, __, dropout, causal, ___, *, scale, window_size_left, **others):
    assert longest >= offsets.diff().max()
    outs = []
    for start, end in itertools.pairwise(offsets.tolist()):
        distances = torch.arange(end - start)[:, None] - torch.arange(end - start)
        mask = (distances.abs() <= (window_size_left or end)) & ((distances >= 0) | (not causal))
        heads = (tensor[start:end].transpose(0, 1) for tensor in (q, k, v))
        outs.append(F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return (torch.cat(outs),)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("BERT-base", True),
        ("BERT-base, masked LM", False),
        ("ModernBERT-base", False),
        ("GPT-2", False),
        ("Llama, width 2048", True),
    ],
)
def test_a_flattened_batch_gives_the_padded_ones_loss_and_gradients(family, lora, monkeypatch):
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_varlen)
    work = fine_tuning.padded_to(family, 3, 80, 4, torch.float32)._replace(lora=lora)

    def results(flatten):
        torch.manual_seed(0)
        setting = Setting(torch.device("cpu"), quick=True)
        return fine_tuning._trial(setting, work, lambda model: None, flatten=flatten).results()

    assert agreement.relative_error(results(flatten=True), results(flatten=False)) < 1e-4
