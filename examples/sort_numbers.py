"""Teach the Transformer to sort, on packed batches. On a GPU each step is one CUDA graph."""

import random

import torch

import fusedformer as ff

STEPS = 300
BATCH_SIZE = 32
LONGEST = 5
device = "cuda" if torch.cuda.is_available() else "cpu"
random.seed(0)
torch.manual_seed(0)

config = ff.TransformerConfig(13, 32, 2, num_encoder_layers=1, num_decoder_layers=1, d_ff=64, dropout=0.0)
model = ff.Transformer(config).to(device)
optimizer = ff.optim.AdamW(model.parameters(), lr=1e-2, max_grad_norm=1.0)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
step = ff.GraphedStep(model, optimizer, ff.Capacity(BATCH_SIZE * (LONGEST + 1), BATCH_SIZE, LONGEST + 1))

for _ in range(STEPS):
    sources = [random.sample(range(3, 13), random.randint(1, LONGEST)) for _ in range(BATCH_SIZE)]
    decoder_inputs = [[config.bos_id, *sorted(numbers)] for numbers in sources]
    labels = [[*sorted(numbers), config.eos_id] for numbers in sources]
    step(*map(ff.Packed.from_sequences, (sources, decoder_inputs, labels)))
    schedule.step()

(output,) = model.generate(torch.tensor([[9, 4, 12, 7]], device=device), num_beams=4).tolist()
print(output, "is sorted:", output == [4, 7, 9, 12, config.eos_id])
