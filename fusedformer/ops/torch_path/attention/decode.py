"""Attention of a few new queries to a KV cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.attn.call import Inputs, Options
from fusedformer.ops.backends import can_read_values
from fusedformer.ops.torch_path.attention.padded import masked_attention


def _follow_ancestors(k: Tensor, v: Tensor, ancestors: Tensor) -> tuple[Tensor, ...]:
    """The [B, Hkv, L, D] keys and values that a [B, L] table selects."""
    heads, capacity = k.shape[1:3]
    in_row = torch.arange(heads * capacity, device=k.device).view(heads, capacity)[:, : ancestors.shape[1]]
    index = torch.add(in_row, ancestors.long().unsqueeze(1), alpha=heads * capacity)
    return tuple(F.embedding(index, cache.reshape(-1, cache.shape[3])) for cache in (k, v))


def _attend_to_cache(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, ancestors: Tensor | None, options: Options
) -> Tensor:
    shape, shortest, longest = q.shape, 0, k.shape[2]
    sees_all = options.left is None and (options.bottom_right or options.right is None)
    if shape[2] == 1 and sees_all and shape[1] != k.shape[1]:
        # A lone query sees every used slot, so a group of heads can be the queries of one, and read its keys once.
        rows = q.reshape(shape[0], k.shape[1], shape[1] // k.shape[1], shape[3])
        out = _attend_to_cache(rows, k, v, lengths, ancestors, options._replace(right=None))
        return out.reshape(*shape[:3], v.shape[3])
    can_look = q.is_cpu and can_read_values(q)
    if can_look and shape[0]:
        shortest, longest = min(on_host := lengths.tolist()), max(on_host)
    used = None if shortest == longest else torch.arange(longest, device=q.device) < lengths.unsqueeze(1)
    if ancestors is not None:
        k, v = _follow_ancestors(k, v, ancestors[:, :longest] if used is None else ancestors[:, :longest] * used)
    elif longest < k.shape[2]:
        k, v = k.narrow(2, 0, longest), v.narrow(2, 0, longest)
    if used is None:
        return masked_attention(Inputs(q, k, v), options, longest - shape[2])[0]

    visible, gap = used[:, None, None], lengths.view(-1, 1, 1, 1) - shape[2] if options.bottom_right else 0
    if can_look:  # unused slots can only turn the result into NaN, so copy the cache without them only if they did
        out = masked_attention(Inputs(q, k, v, mask=visible), options, gap)[0]
        if not out.sum().isnan():
            return out
    k, v = (torch.where(visible.mT, cache, 0) for cache in (k, v))
    return masked_attention(Inputs(q, k, v, mask=visible), options, gap)[0]


def _append(k: Tensor, v: Tensor, lengths: Tensor, new_k: Tensor, new_v: Tensor) -> None:
    """Write the new tokens to each sequence's last used slots. One that would come before slot 0 is left out."""
    rows = torch.arange(len(lengths), device=k.device)
    for age in reversed(range(new_k.shape[2] if k.shape[2] else 0)):
        slots, fits = (lengths - 1 - age).clamp(min=0), (lengths > age).view(-1, 1, 1)
        for cache, new in (k, new_k), (v, new_v):
            cache[rows, :, slots] = torch.where(fits, new[:, :, -1 - age], cache[rows, :, slots])


def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    ancestors: Tensor | None,
    options: Options,
    new_k: Tensor | None = None,
    new_v: Tensor | None = None,
) -> Tensor:
    if new_k is not None and new_v is not None:
        _append(k, v, lengths, new_k, new_v)
        if ancestors is not None:
            is_new = torch.arange(k.shape[2], device=q.device) >= lengths[:, None] - q.shape[2]
            ancestors = torch.where(is_new, torch.arange(len(q), device=q.device)[:, None], ancestors)
    return _attend_to_cache(q, k, v, lengths, ancestors, options)
