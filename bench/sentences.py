"""Random sentence pairs with the lengths of real ones, and the models that they are timed on."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import fusedformer as ff

Pair = tuple[Tensor, Tensor]

BASE = ff.TransformerConfig(37_000)
SMALL = ff.TransformerConfig(8000, d_model=128, num_heads=4, num_encoder_layers=4, num_decoder_layers=4, d_ff=256)
TINY = ff.TransformerConfig(500, d_model=32, num_heads=2, num_encoder_layers=1, num_decoder_layers=1, d_ff=64)

# The mean, and the deviation of the logarithm.
NEWS_LENGTHS = 28.0, 0.6
MULTI30K_LENGTHS = 15.5, 0.33


def sentence_pairs(count: int, lengths: tuple[float, float], vocab_size: int) -> list[Pair]:
    """Returns pairs with log-normal lengths; a translation is within about 15% of its source's."""
    generator = torch.Generator().manual_seed(0)
    source = log_normal_lengths(count, lengths, generator)
    target = source * (math.log(1.15) * torch.randn(count, generator=generator)).exp()
    sides = [side.round().clamp(1, 250).long().tolist() for side in (source, target)]
    ids = [torch.randint(3, vocab_size, (sum(side),), generator=generator).split(side) for side in sides]
    return list(zip(*ids, strict=True))


def log_normal_lengths(count: int, lengths: tuple[float, float], generator: torch.Generator) -> Tensor:
    mean, sigma = lengths
    return (mean * (sigma * torch.randn(count, generator=generator) - sigma**2 / 2).exp()).round().clamp(min=1).long()


def cut_into_batches(pairs: Sequence[Pair], tokens: int) -> list[list[Pair]]:
    """Returns batches in the pairs' order, with at most `tokens` on each side."""
    batches: list[list[Pair]] = [[]]
    room = [tokens, tokens]
    for pair in pairs:
        if any(len(side) > left for side, left in zip(pair, room, strict=True)):
            batches.append([])
            room = [tokens, tokens]
        batches[-1].append(pair)
        room = [left - len(side) for side, left in zip(pair, room, strict=True)]
    return batches


def padded_batch(pairs: Sequence[Pair], device: torch.device) -> tuple[Tensor, ...]:
    """Returns the source, decoder input and labels."""
    sides = [source for source, _ in pairs], [target.roll(1) for _, target in pairs], [target for _, target in pairs]
    return tuple(pad_sequence(side, batch_first=True).to(device) for side in sides)
