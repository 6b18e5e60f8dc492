"""Fine-tune a Hugging Face model through the fused kernels. It is small and random here, to need no download."""

import torch
from transformers import BertConfig, BertForMaskedLM

import fusedformer as ff

device = "cuda" if torch.cuda.is_available() else "cpu"
config = BertConfig(vocab_size=200, hidden_size=64, num_attention_heads=2, num_hidden_layers=2, intermediate_size=128)
model = BertForMaskedLM(config).to(device)
ids = torch.randint(200, (4, 16), device=device)

print(ff.swap(model, fuse_loss=True, verify={"input_ids": ids}))

optimizer, losses = ff.optim.AdamW(model.parameters(), lr=3e-3, max_grad_norm=1.0), []
for _ in range(10):
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print("The loss fell:", losses[-1] < losses[0])
