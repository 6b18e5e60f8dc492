"""What describes an attention call, on the host. Imports no Triton."""

from typing import NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    """q, k and v are [B, H, L, D], or [T, H, D] with offsets.

    Projections may stay stacked along the head axis, so that one buffer receives their gradient: `k` holds
    keys then values if `v` is None, and `q` holds all three if `k` is None too.
    """

    q: Tensor
    k: Tensor | None
    v: Tensor | None
    bias: Tensor | None = None  # four axes, like `mask`
    key_mask: Tensor | None = None
    mask: Tensor | None = None
    query_offsets: Tensor | None = None
    key_offsets: Tensor | None = None
    seed: Tensor | None = None


class Options(NamedTuple):
    """Query i sees key j if `-left <= j - own position <= right`. Causal is `right = 0`."""

    scale: float  # positive
    kv_heads: int
    left: int | None = None
    right: int | None = None
    bottom_right: bool = False  # the own position is i + Lk - Lq, not i
    softcap: float | None = None
    dropout_p: float = 0.0
    max_seqlen_q: int = 0  # for packed input
    max_seqlen_k: int = 0


_MIDDLE, _END = len(Inputs._fields), len(Inputs._fields + Options._fields)


def unstack(q: Tensor, k: Tensor | None, v: Tensor | None, kv_heads: int) -> tuple[Tensor, ...]:
    """Views of q, k and v, however they are stacked."""
    if k is None:
        return tuple(q.split_with_sizes([q.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1))
    if v is None:
        return q, *k.split_with_sizes([kv_heads, kv_heads], 1)
    return q, k, v


def parse(arguments: tuple) -> tuple[Inputs, Options, tuple]:
    """An op's flat arguments: inputs, options, and whatever follows."""
    return Inputs._make(arguments[:_MIDDLE]), Options._make(arguments[_MIDDLE:_END]), arguments[_END:]
