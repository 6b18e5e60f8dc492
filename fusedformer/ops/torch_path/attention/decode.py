"""Attention of a few new queries to a KV cache.

Torch's fused CPU attention is built for many queries a head, and takes about 40 ns a key for one. So on the CPU the
cache is read where it lies, as a table of [D] vectors: a sampled matmul (SDDMM) gives the scores, and an embedding
bag weighs the values. That is several times as fast, and following `ancestors` copies nothing.
"""

import functools
import math
import warnings

import torch
from torch import Tensor

from fusedformer.kernels.attn.call import Inputs, Options
from fusedformer.ops.backends import can_read_values
from fusedformer.ops.checks import check_values
from fusedformer.ops.precision import without_autocast
from fusedformer.ops.torch_path.attention.direct import VECTOR_WIDTH
from fusedformer.ops.torch_path.attention.padded import masked_attention

_OP = "decode_attention"
_BAD_LENGTH = "lengths must lie between 0 and the capacity"
_BAD_ANCESTOR = "ancestors names a row not in the cache"
_FEWEST_SCORES_IN_PLACE = 1024  # below that, the fused op's one call wins
_MOST_QUERIES_IN_PLACE = 8  # for one key head; above that, its matmuls win


def check_indices(k: Tensor, lengths: Tensor, ancestors: Tensor | None, new_tokens: int) -> None:
    check_values(_OP, (lengths >= 0) & (lengths <= k.shape[2]), _BAD_LENGTH)
    if ancestors is not None:
        unread = torch.arange(k.shape[2], device=k.device) >= lengths[:, None] - new_tokens
        check_values(_OP, unread | ((ancestors >= 0) & (ancestors < len(k))), _BAD_ANCESTOR)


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
    """Checks `lengths` and `ancestors` as it reads them."""
    batch_size, heads, query_count, _ = q.shape
    new_tokens = 0 if new_k is None else query_count
    shortest, longest, can_look = 0, k.shape[2], q.is_cpu and can_read_values(q) and batch_size > 0
    if can_look:
        shortest, longest = (lengths.item(),) * 2 if batch_size == 1 else map(int, lengths.aminmax())
        if shortest < 0 or longest > k.shape[2]:
            raise ValueError(f"{_OP}: {_BAD_LENGTH}")
    else:
        check_indices(k, lengths, ancestors, new_tokens)
    ragged = None if shortest == longest else lengths

    if new_k is not None and new_v is not None:
        for cache, new in (k, new_k), (v, new_v):
            _append(cache, new, ragged, longest)
    used = None if ragged is None else torch.arange(longest, device=q.device) < ragged.unsqueeze(1)
    rows = None if ancestors is None else _rows_to_read(ancestors, ragged, longest, new_tokens)
    if rows is not None and can_look and longest:
        lowest, highest = map(int, rows.aminmax())
        if lowest < 0 or highest >= len(k):
            raise ValueError(f"{_OP}: {_BAD_ANCESTOR}")

    sees_all = options.left is None and (options.right is None or (options.bottom_right and query_count == 1))
    if shortest and sees_all and options.softcap is None and _is_quicker_in_place(q, k, v, longest, rows is not None):
        with without_autocast(q):
            return _attend_in_place(q, k, v, rows, used, longest, options.scale)

    if rows is None:
        k, v = k.narrow(2, 0, longest), v.narrow(2, 0, longest)
    else:
        k, v = (cache.transpose(1, 2)[rows, torch.arange(longest, device=q.device)].transpose(1, 2) for cache in (k, v))
    if not sees_all:
        return _attend_to_used(q, k, v, used, lengths.view(-1, 1, 1, 1) - query_count, options, can_look)
    # A group of heads can be the queries of one, and so read its keys once.
    grouped = (
        q if heads == k.shape[1] else q.reshape(batch_size, k.shape[1], heads // k.shape[1] * query_count, q.shape[3])
    )
    out = _attend_to_used(grouped, k, v, used, 0, options._replace(right=None, bottom_right=False), can_look)
    return out if grouped is q else out.reshape(batch_size, heads, query_count, v.shape[3])


def _append(cache: Tensor, new: Tensor, ragged: Tensor | None, longest: int) -> None:
    """Write the new tokens to each sequence's last used slots. One that would come before slot 0 is left out."""
    batch_size, _, count, _ = new.shape
    if ragged is None:
        own = cache if len(cache) == batch_size else cache[:batch_size]
        own.narrow(2, max(longest - count, 0), min(count, longest)).copy_(
            new if count <= longest else new[:, :, count - longest :]
        )
        return
    rows = torch.arange(batch_size, device=cache.device)
    for age in reversed(range(count)):
        slots, fits = (ragged - 1 - age).clamp(min=0), (ragged > age).view(-1, 1, 1)
        cache[rows, :, slots] = torch.where(fits, new[:, :, -1 - age], cache[rows, :, slots])


def _rows_to_read(ancestors: Tensor, ragged: Tensor | None, longest: int, new_tokens: int) -> Tensor:
    """[B, longest]: the cache row of each slot. New tokens lie in a sequence's own row; unused slots read row 0."""
    slots, own = (torch.arange(size, device=ancestors.device) for size in (longest, len(ancestors)))
    lengths = longest if ragged is None else ragged.unsqueeze(1)
    rows = torch.where(slots < lengths - new_tokens, ancestors.narrow(1, 0, longest), own.unsqueeze(1))
    return rows if ragged is None else rows * (slots < lengths)


def _attend_to_used(
    q: Tensor, k: Tensor, v: Tensor, used: Tensor | None, length_gap: Tensor | int, options: Options, can_look: bool
) -> Tensor:
    if used is None:
        return masked_attention(Inputs(q, k, v), options, k.shape[2] - q.shape[2])[0]
    visible = used[:, None, None]
    if can_look:  # unused slots can only turn the result into NaN, so copy the cache without them only if they did
        out = masked_attention(Inputs(q, k, v, mask=visible), options, length_gap)[0]
        if not out.sum().isnan():
            return out
    k, v = (torch.where(visible.mT, cache, 0) for cache in (k, v))
    return masked_attention(Inputs(q, k, v, mask=visible), options, length_gap)[0]


def _is_quicker_in_place(q: Tensor, k: Tensor, v: Tensor, longest: int, follows_ancestors: bool) -> bool:
    batch_size, heads, query_count, size = q.shape
    is_worth_it = follows_ancestors or (
        batch_size * heads * query_count * longest >= _FEWEST_SCORES_IN_PLACE
        and heads // k.shape[1] * query_count <= _MOST_QUERIES_IN_PLACE
    )
    return (
        is_worth_it
        and q.dtype in (torch.float32, torch.float64)
        and q.numel() > 0
        and (k.shape, k.stride(), k.stride(3)) == (v.shape, v.stride(), 1)
        and math.gcd(*k.stride()[:3]) % size == 0
    )


def _attend_in_place(
    q: Tensor, k: Tensor, v: Tensor, rows: Tensor | None, used: Tensor | None, longest: int, scale: float
) -> Tensor:
    batch_size, heads, query_count, size = q.shape
    row_step, head_step, slot_step = (stride // size for stride in k.stride()[:3])
    vectors = 1 + (k.shape[0] - 1) * row_step + (k.shape[1] - 1) * head_step + (k.shape[2] - 1) * slot_step
    keys, values = k.as_strided((vectors, size), (size, 1)), v.as_strided((vectors, size), (size, 1))

    rows = torch.arange(batch_size, device=q.device).unsqueeze(1) if rows is None else rows
    starts = torch.add(torch.arange(longest, device=q.device) * slot_step, rows, alpha=row_step)
    if used is not None:  # an unused slot may hold NaN, which a weight of 0 would not hide
        starts = starts.where(used, starts[:, :1])
    head_offsets = _head_offsets(query_count, heads, heads // k.shape[1], head_step)
    index = (starts.unsqueeze(1) + head_offsets).view(-1)  # [B, Lq * H, longest]
    bags = torch.arange(0, len(index) + 1, longest, device=q.device)

    queries = q.transpose(1, 2).reshape(-1, size)
    sampled = torch.sparse_csr_tensor(
        bags, index, q.new_zeros(len(index)), (len(queries), vectors), check_invariants=False
    )
    scores = torch.sparse.sampled_addmm(sampled, queries, keys.T, alpha=scale, out=sampled).values()
    if used is not None:
        scores.view(batch_size, -1, longest).add_(torch.where(used, 0, -math.inf).unsqueeze(1))
    scores = scores.view(-1, longest)
    # Along the last axis, torch's softmax is slow for less than one vector.
    weights = scores.softmax(1) if longest >= VECTOR_WIDTH or len(scores) < 64 else scores.T.softmax(0).T
    out = torch.embedding_bag(values, index, bags, False, 0, False, weights.reshape(-1), True)[0]
    return out.view(batch_size, query_count, heads, size).transpose(1, 2)


@functools.lru_cache(maxsize=64)
def _head_offsets(query_count: int, heads: int, group: int, head_step: int) -> Tensor:
    """[Lq * H, 1]: how many vectors into a slot each query's key head lies."""
    with warnings.catch_warnings(action="ignore"):  # torch says once that CSR tensors are in beta
        torch.zeros(1, 1, device="cpu").to_sparse_csr()
    return (torch.arange(heads, device="cpu") // group * head_step).repeat(query_count).unsqueeze(1)
