"""The losses and the beam step as their formulas state them, with the signatures of the fused ones."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    logits = input.movedim(min(input.dim() - 1, 1), -1).to(torch.promote_types(input.dtype, torch.float32))
    logits = logits * logit_scale if softcap is None else softcap * torch.tanh(logits * logit_scale / softcap)
    weight = logits.new_ones(logits.shape[-1]) if weight is None else weight.to(logits.dtype)
    live = target != ignore_index
    label = torch.where(live, target, 0).long()
    surprise = logits.logsumexp(-1, keepdim=True) - logits
    losses = weight[label] * surprise.gather(-1, label[..., None])[..., 0]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * (weight * surprise).mean(-1)
    if z_loss:
        losses = losses + z_loss * weight[label] * logits.logsumexp(-1) ** 2
    losses = torch.where(live, losses, 0)
    reduced = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / (weight[label] * live).sum()}
    return reduced[reduction].to(input.dtype)


def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, linear_bias: Tensor | None = None, **options: Any
) -> Tensor:
    logits = F.linear(input, linear_weight, linear_bias)
    return cross_entropy(logits.movedim(-1, min(logits.dim() - 1, 1)), target, **options)


def beam_step(
    logits: Tensor, beam_scores: Tensor, k: int, *, banned: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    logits = logits.to(beam_scores.dtype)
    totals = logits - logits.logsumexp(-1, keepdim=True) + beam_scores[..., None]
    if banned is not None:
        totals = torch.where(banned, -math.inf, totals)
    scores, order = totals.flatten(1).sort(descending=True, stable=True)
    return scores[:, :k], order[:, :k] // logits.shape[-1], order[:, :k] % logits.shape[-1]
