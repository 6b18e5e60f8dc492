"""Swap the kernels into a Hugging Face BERT: the same loss, with less memory held for backward.

The weights are random, to need no download. On a GPU the model is BERT-base, and the report ends with the speed-up.
On a CPU only the loss is fused, as the report says.
"""

import torch
from transformers import BertConfig, BertForMaskedLM

import fusedformer as ff

on_gpu = torch.cuda.is_available()
device = "cuda" if on_gpu else "cpu"
size = {} if on_gpu else {"vocab_size": 4000, "hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2}
model = BertForMaskedLM(BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0, **size)).to(device).train()
ids = torch.randint(model.config.vocab_size, (128 if on_gpu else 4, 128), device=device)
batch = {"input_ids": ids, "labels": ids}


def loss_and_megabytes():
    """The loss, and the size of all that autograd keeps for its backward pass."""
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        return model(**batch).loss.item(), sum(saved.values()) / 1e6


with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
    stock_loss, stock_memory = loss_and_megabytes()
    print(ff.swap(model, fuse_loss=True, verify=batch, timed=on_gpu))
    loss, memory = loss_and_megabytes()

print(f"Stock: loss {stock_loss:.3f}, {stock_memory:,.0f} MB. Swapped: loss {loss:.3f}, {memory:,.0f} MB.")
print("The same loss in less memory:", abs(loss - stock_loss) < 1e-3 * stock_loss and memory < stock_memory)
