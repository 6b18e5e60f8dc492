"""Attention of a few new queries to a preallocated cache, for generation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.attn.call import Inputs, Options
from fusedformer.ops.attn.arguments import Window, check_operands, resolve_options
from fusedformer.ops.attn.function import OPTIONS_SCHEMA, empty_like_heads, runs_kernels
from fusedformer.ops.backends import can_read_values
from fusedformer.ops.checks import INDEX_DTYPES, check_tensor, check_values
from fusedformer.ops.library import kernel_op, needs_gradient
from fusedformer.ops.precision import autocast_inputs
from fusedformer.ops.torch_path.attention.padded import masked_attention

_OP = "decode_attention"


@kernel_op(
    f"attention_decode(Tensor q, Tensor k, Tensor v, Tensor lengths, Tensor? ancestors, {OPTIONS_SCHEMA}) -> Tensor",
    launcher="attn.decode:forward",
)
def decode_op(q: Tensor, _k: Tensor, v: Tensor, *_rest: Any) -> Tensor:
    return empty_like_heads(q, v.shape[-1])


def _follow_ancestors(k: Tensor, v: Tensor, ancestors: Tensor) -> tuple[Tensor, ...]:
    """The [B, Hkv, L, D] keys and values that a [B, L] table selects."""
    heads, capacity = k.shape[1:3]
    in_row = torch.arange(heads * capacity, device=k.device).view(heads, capacity)[:, : ancestors.shape[1]]
    index = torch.add(in_row, ancestors.long().unsqueeze(1), alpha=heads * capacity)
    return tuple(F.embedding(index, cache.reshape(-1, cache.shape[3])) for cache in (k, v))


def _torch_decode(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, ancestors: Tensor | None, options: Options
) -> Tensor:
    shape, shortest, longest = q.shape, 0, k.shape[2]
    if shape[2] == 1 and options.left is None and shape[1] != k.shape[1]:
        # A lone query sees every used slot, so a group of heads can be the queries of one, and read its keys once.
        rows = q.reshape(shape[0], k.shape[1], shape[1] // k.shape[1], shape[3])
        out = _torch_decode(rows, k, v, lengths, ancestors, options._replace(right=None))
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


def attend_cache(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, ancestors: Tensor | None, options: Options
) -> Tensor:
    """`decode_attention` for checked input."""
    if runs_kernels(_OP, q, v):
        return decode_op(q, k, v, lengths, ancestors, *options)
    return _torch_decode(q, k, v, lengths, ancestors, options)


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    *,
    ancestors: Tensor | None = None,
    causal: bool = True,
    window: Window | None = None,
    softcap: float | None = None,
    scale: float | None = None,
) -> Tensor:
    """Attention to the used part of a cache, with no host read and no gradient.

    Args:
        q: [B, H, Lq, D], a few queries per sequence.
        k, v: the cache, [rows, Hkv, capacity, D] and [rows, Hkv, capacity, Dv]. Unused slots may hold anything.
        lengths: [B] integers, the used slots of each sequence, the new tokens' included.
        ancestors: [B, capacity] integers. Sequence b finds position j in cache row `ancestors[b, j]`, so beam
            search reorders this table and never the cache. By default sequence b owns row b.
        causal: the queries are the last Lq positions, and each sees none after itself. False, for
            cross-attention, shows every used slot.
    """
    q, k, v = autocast_inputs(q, k, v)
    check_tensor(_OP, "q", q, shape=("B", "H", "Lq", "D"))
    check_operands(_OP, q, k, v, (q.shape[0] if ancestors is None else "rows", "Hkv", "capacity", q.shape[3]))
    check_tensor(_OP, "lengths", lengths, dtypes=INDEX_DTYPES, shape=q.shape[:1], device=q.device)
    if ancestors is not None:
        check_tensor(_OP, "ancestors", ancestors, dtypes=INDEX_DTYPES, shape=(q.shape[0], k.shape[2]), device=q.device)
    if needs_gradient(q, k, v):
        raise RuntimeError(f"{_OP}: q, k or v requires a gradient, which it has none of; call it under torch.no_grad()")
    if window is not None and not causal:
        raise ValueError(f"{_OP}: window needs causal=True, which gives the queries their positions")
    q, options = resolve_options(
        _OP,
        q,
        k,
        aligned=False,
        causal="bottom_right" if causal else False,
        window=window,
        softcap=softcap,
        scale=scale,
    )
    if q.is_cpu or not runs_kernels(_OP, q, v):
        check_values(_OP, (lengths >= 0) & (lengths <= k.shape[2]), "lengths must lie between 0 and the capacity")
        if ancestors is not None:
            unused = torch.arange(k.shape[2], device=q.device) >= lengths[:, None]
            check_values(
                _OP, unused | ((ancestors >= 0) & (ancestors < len(k))), "ancestors names a row not in the cache"
            )
    return attend_cache(q, k, v, lengths, ancestors, options)
