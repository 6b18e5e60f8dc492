"""The demo's timing: one training step of ours, and of `nn.Transformer` at its best without a compiler."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedformer as ff
from fusedformer import graphs
from fusedformer.timing import Step, time_in_turns

CONFIG = ff.TransformerConfig(8000, d_model=128, num_heads=4, num_encoder_layers=4, num_decoder_layers=4, d_ff=256)
SENTENCES = 128
_LENGTH = 16


def describe(device: torch.device) -> str:
    how = "bf16, each in a CUDA graph" if device.type == "cuda" else "fp32"
    return f"Forward, backward and AdamW, {how}: d_model 128, 4 + 4 layers, 8,000 classes, {SENTENCES} sentences."


def time_steps(device: torch.device) -> dict[str, float]:
    """Returns milliseconds, ours first. Sentences have 14 to 16 tokens: the padding that sorting by length leaves."""
    is_padding = torch.arange(_LENGTH) >= torch.randint(_LENGTH - 2, _LENGTH + 1, (2, SENTENCES, 1))[[0, 1, 1]]
    batch = torch.randint(3, CONFIG.vocab_size, is_padding.shape).masked_fill(is_padding, CONFIG.pad_id).to(device)
    fused_backend = SDPBackend.EFFICIENT_ATTENTION if device.type == "cuda" else SDPBackend.FLASH_ATTENTION
    steps = {
        "fusedformer": _our_step(batch),
        "nn.Transformer, fused SDPA": _stock_step(batch, fused_backend),
        "nn.Transformer, plain attention": _stock_step(batch, SDPBackend.MATH),
    }
    timings = time_in_turns(steps, device, min_rounds=5, max_rounds=5)
    return {name: timing.median_ms for name, timing in timings.items()}


def _our_step(batch: Tensor) -> Step:
    model = ff.Transformer(CONFIG).to(batch.device)
    packed = [ff.Packed.from_padded(ids, CONFIG.pad_id) for ids in batch]
    capacities = [ff.Capacity(len(side.values), SENTENCES, _LENGTH) for side in packed]
    autocast = torch.bfloat16 if batch.is_cuda else None
    return partial(ff.GraphedStep(model, ff.optim.AdamW(model.parameters()), capacities, autocast=autocast), *packed)


def _stock_step(batch: Tensor, attention: SDPBackend) -> Step:
    model = ff.reference.TorchTransformer(CONFIG).to(batch.device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=batch.is_cuda)

    def step() -> None:
        with sdpa_kernel(attention), torch.autocast(batch.device.type, torch.bfloat16, batch.is_cuda):
            loss = model(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return partial(graphs.Graph(batch.device).run, step) if batch.is_cuda else step
