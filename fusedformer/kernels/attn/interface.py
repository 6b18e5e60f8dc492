"""What the attention ops hand to their launchers, and get back. Imports no Triton."""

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
    position_bias: Tensor | None = None  # [H, 2R + 1]
    sinks: Tensor | None = None  # [H]

    @property
    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v, of inputs that are not stacked."""
        assert self.k is not None
        assert self.v is not None
        return self.q, self.k, self.v

    def unstacked(self, kv_heads: int) -> "Inputs":
        """Returns the same inputs, with q, k and v as three tensors."""
        if self.v is not None:
            return self
        q, k, v = unstack(self.q, self.k, self.v, kv_heads)
        return self._replace(q=q, k=k, v=v)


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

    @property
    def is_causal(self) -> bool:
        return self.right == 0

    @property
    def has_window(self) -> bool:
        """Causal counts as one."""
        return self.left is not None or self.right is not None


class Outputs(NamedTuple):
    out: Tensor
    statistics: Tensor  # what the backward pass needs of each row's softmax
    lse: Tensor | None


class Gradients(NamedTuple):
    """One for each trainable field of `Inputs`."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    bias: Tensor | None
    position_bias: Tensor | None
    sinks: Tensor | None


class Wanted(NamedTuple):
    """Which `Gradients` to compute."""

    q: bool = False
    k: bool = False
    v: bool = False
    bias: bool = False
    position_bias: bool = False
    sinks: bool = False


_IN_EVERY_CALL = {
    *("q", "k", "v", "query_offsets", "key_offsets", "seed"),  # of `Inputs`
    *("scale", "kv_heads", "bottom_right", "dropout_p", "max_seqlen_q", "max_seqlen_k"),  # of `Options`
}
_INPUT_FEATURES = [(name, place) for place, name in enumerate(Inputs._fields) if name not in _IN_EVERY_CALL]
_OPTION_FEATURES = [(name, place) for place, name in enumerate(Options._fields) if name not in _IN_EVERY_CALL]


def features(inputs: Inputs, options: Options) -> set[str]:
    """Returns the names of the optional fields in use; none for a plain call.

    A shortcut lists the features that it can handle, so a new field takes none until it is added to that list.
    """
    in_use = {name for name, place in _INPUT_FEATURES if inputs[place] is not None}
    in_use |= {name for name, place in _OPTION_FEATURES if options[place] is not None}
    return in_use | {"dropout_p"} if options.dropout_p else in_use


def unstack(q: Tensor, k: Tensor | None, v: Tensor | None, kv_heads: int) -> tuple[Tensor, ...]:
    """Returns views of q, k and v, however they are stacked."""
    if k is None:
        return tuple(q.split_with_sizes([q.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1))
    if v is None:
        return q, *k.split_with_sizes([kv_heads, kv_heads], 1)
    return q, k, v
