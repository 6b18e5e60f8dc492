"""One unpadded call: where its real tokens lie, and what its masks and biases mean for packed attention."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.adapters.parts.attention import AttentionFunction
from fusedformer.adapters.refusal import Refusal
from fusedformer.adapters.unpadding.batches import Flags
from fusedformer.adapters.unpadding.routes import Route, TokenLayout
from fusedformer.adapters.unpadding.stack_plan import visible
from fusedformer.ops.blocks import AttentionBatch
from fusedformer.ops.packing import HostTokens

Kept = TypeVar("Kept")

SIGNIFICANT_BITS = 6  # of the number of rows
_SIGNIFICANT_BITS_FOR_GRAPHS = 5
_MATMUL_TILE_BITS = 7  # fewer than 128 rows take no less time

AttentionKey = tuple[nn.Module, int]
"""Names an attention among a stack's: its layer, and its place there."""


class RunPadded(Refusal):
    """A layer has found that this call must not drop its padding. The stack starts it again."""


class NeedsMasks(RunPadded):
    """A layer cannot do with stand-ins. The stack starts the call again, with its masks."""


class MaskForm(NamedTuple):
    """Of a 4-D mask."""

    dtype: torch.dtype = torch.bool
    has_queries: bool = True  # or else one row serves them all


class Visibility(NamedTuple):
    """What a real query sees of its own sequence's real keys."""

    causal: bool = False
    window: tuple[int, int] | None = None


def tokens_for_graphs(mask: Flags, device: torch.device, has_memory: bool) -> HostTokens:
    """Return tokens whose sizes are rounded further, since each size takes a graph, as does each pair with a memory.

    Calls that then run eagerly keep these sizes, and so the same kernels and dropout masks.
    """
    most_bits = _SIGNIFICANT_BITS_FOR_GRAPHS - 1 if has_memory else _SIGNIFICANT_BITS_FOR_GRAPHS
    bits = int(np.count_nonzero(mask)).bit_length() - _MATMUL_TILE_BITS
    tokens = HostTokens(mask, device, max(1, min(bits, most_bits)))
    tokens.max_seqlen = 1 << (tokens.max_seqlen - 1).bit_length()  # the next power of 2
    return tokens


@dataclasses.dataclass(eq=False)
class Packing:
    """Shared by all the layers of the call."""

    tokens: HostTokens
    memory: HostTokens | None
    has_holes: bool  # so distances between packed tokens are not the stock ones
    shares_results: bool = True  # not under checkpointing, which runs each layer again by itself
    has_masks: bool = True  # and not stand-ins for them
    visibilities: dict[AttentionKey, Visibility] = dataclasses.field(default_factory=dict)
    needs_masks: bool = False
    _results: dict[Hashable, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    _readings: dict[tuple[int, bool], tuple[Tensor, Visibility | None]] = dataclasses.field(default_factory=dict)

    def once(self, work: Callable[..., Kept], *args: Any, **kwargs: Any) -> Kept:
        """Return `work(*args, **kwargs)`, for all the layers that have the same arguments."""
        values = *args, *kwargs.values()
        if not self.shares_results and any(isinstance(each, Tensor) and each.requires_grad for each in values):
            return work(*args, **kwargs)
        key = work.__qualname__, *kwargs, *[id(each) if isinstance(each, Tensor) else each for each in values]
        kept = self._results.get(key)
        if kept is None:
            kept = self._results[key] = values, work(*args, **kwargs)  # with the values, whose ids must stay taken
        return kept[1]

    def keys_of(self, is_cross: bool) -> HostTokens:
        return self.memory if is_cross and self.memory is not None else self.tokens

    def pack(self, tensor: Tensor, layout: TokenLayout) -> Tensor:
        """As one sequence that holds all the tokens."""
        tokens = self._tokens_of(layout)
        if layout.has_batch and tensor.shape[layout.axis - 1] > 1:
            flat = tensor.flatten(layout.axis - 1, layout.axis)
            return flat.index_select(layout.axis - 1, tokens.places).unsqueeze(layout.axis - 1)
        return tensor.index_select(layout.axis, tokens.places % tokens.shape[1])

    def unpack(self, tensor: Tensor, layout: TokenLayout) -> Tensor:
        if not layout.has_batch:
            raise RunPadded("a child that needs the padded batch is given positions that were packed")
        rows = tensor.squeeze(layout.axis - 1).movedim(layout.axis - 1, 0)
        return self._tokens_of(layout).unpack(rows).movedim((0, 1), (layout.axis - 1, layout.axis))

    def _tokens_of(self, layout: TokenLayout) -> HostTokens:
        if layout.is_memory and self.memory is None:
            raise RunPadded("its layers attend to something other than encoder_hidden_states")
        return self.memory if layout.is_memory and self.memory is not None else self.tokens

    def attention_options(
        self,
        key: AttentionKey,
        route: Route,
        function: AttentionFunction,
        is_cross: bool,
        mask: Any,
        keywords: dict[str, Any],
    ) -> dict[str, Any] | None:
        """Options of an `AttentionBatch` that mean what the stock call does, or None if there are none."""
        bias = keywords.get("position_bias")
        visibility = self.visibilities.get(key)
        if self.has_masks:
            visibility = self._read(function, is_cross, mask, keywords)
            if bias is not None and not (route.has_relative_bias and self.once(self._fits_a_table, bias, is_cross)):
                visibility = None
        if visibility is None or function.why_unsupported(mask, keywords) is not None:
            self.require_masks()
            return None
        self.visibilities[key] = visibility
        table = None if bias is None or is_cross else self.once(self._table_of, bias)
        options = {"causal": visibility.causal, "window": visibility.window, "position_bias": table}
        return options | function.extras(keywords)

    def require_masks(self) -> None:
        self.needs_masks = True
        if not self.has_masks:
            raise NeedsMasks("a layer has changed, and now needs its mask")

    def batch(self, is_cross: bool, **options: Any) -> AttentionBatch:
        tokens = self.tokens
        if is_cross and self.memory is not None:
            options |= {"memory_cu_seqlens": self.memory.cu_seqlens, "memory_max_seqlen": self.memory.max_seqlen}
        return AttentionBatch(cu_seqlens=tokens.cu_seqlens, max_seqlen=tokens.max_seqlen, **options)

    def _read(
        self, function: AttentionFunction, is_cross: bool, mask: Any, keywords: dict[str, Any]
    ) -> Visibility | None:
        if mask is not None:
            return self.read_mask(mask, is_cross)
        keys = self.memory if is_cross else self.tokens
        is_causal = function.is_causal(self.tokens.shape[1], keywords)
        if keys is None or keys.count != keys.shape.numel():
            raise RunPadded("its attention is not given the padding mask")
        return None if is_causal and is_cross else Visibility(is_causal)

    def read_mask(self, mask: Tensor, is_cross: bool) -> Visibility | None:
        """Return what the mask shows, or None if only the stock function can apply it."""
        if not self.has_read(mask, is_cross):
            self.assume(mask, is_cross, self._read_mask(mask, is_cross))
        return self._readings[id(mask), is_cross][1]

    def has_read(self, mask: object, is_cross: bool) -> bool:
        return (id(mask), is_cross) in self._readings

    def mask_form(self, is_cross: bool) -> MaskForm:
        """Return that of the masks that were read."""
        for (_, was_cross), (mask, _) in self._readings.items():
            if was_cross == is_cross:
                return MaskForm(mask.dtype, mask.shape[2] > 1)
        return MaskForm()

    def assume(self, mask: Tensor, is_cross: bool, visibility: Visibility | None) -> None:
        self._readings[id(mask), is_cross] = mask, visibility

    def _read_mask(self, mask: Any, is_cross: bool) -> Visibility | None:
        """Guess, and accept only what rebuilds the real queries' rows exactly. It waits for the GPU once."""
        keys = self.memory if is_cross else self.tokens
        if keys is None or type(mask) is not Tensor or mask.dim() != 4 or mask.shape[3] != keys.shape[1]:
            raise RunPadded("its mask is not [batch, heads, queries, keys]")
        queries = self.tokens.mask[:, None, :, None]
        real = queries & keys.mask[:, None, None, :]
        shown = visible(mask) & queries
        # An additive mask may also hold values between those that show and those that hide.
        not_hidden = shown if mask.dtype == torch.bool else (mask > torch.finfo(mask.dtype).min) & queries

        positions = torch.arange(max(real.shape[2:]), device=mask.device, dtype=torch.int32)
        distances = positions[: real.shape[3]] - positions[: real.shape[2], None]  # from each query to each key
        shown_distances = distances * shown.any(1).any(0)
        real_distances = distances * real.any(1).any(0)
        reach_back = -shown_distances.min()
        reach_ahead = shown_distances.max()
        guess = real if is_cross else real & (distances >= -reach_back) & (distances <= reach_ahead)
        facts = [
            reach_back,
            reach_ahead,
            real_distances.max(),
            (not_hidden & ~real).any(),
            ((guess == shown) & (not_hidden == shown)).all(),
        ]
        backward, forward, farthest, shows_padding, is_exact = torch.stack([x.int() for x in facts]).tolist()
        if shows_padding:
            raise RunPadded("its attention sees padded positions")
        if not is_exact or mask.requires_grad:
            return None
        if is_cross or (backward == farthest and forward in (0, farthest)):
            return Visibility(causal=not is_cross and forward == 0)
        return None if self.has_holes else Visibility(forward == 0, (backward, forward))

    def _fits_a_table(self, bias: Tensor, is_cross: bool) -> bool:
        """Whether it depends on the distance alone. In cross-attention it must be zero."""
        if is_cross:
            return not bias.requires_grad and not bias.any()
        if self.has_holes or bias.dim() != 4 or bias.shape[2:] != (self.tokens.shape[1],) * 2:
            return False
        return bool((bias[..., 1:, 1:] == bias[:1, :, :-1, :-1]).all() & (bias == bias[:1]).all())

    def _table_of(self, bias: Tensor) -> Tensor:
        """[H, 2R + 1]: a column for each distance. R is rounded up, so that few shapes occur."""
        length = min(self.tokens.max_seqlen, self.tokens.shape[1])
        corner = bias[0, :, :length, :length]
        table = torch.cat([corner[:, 1:, 0].flip(1), corner[:, 0]], 1)
        spare = (1 << self.tokens.max_seqlen.bit_length()) - length
        return F.pad(table, (spare, spare))

    def attend_padded(
        self, stock: Callable[..., Any], is_cross: bool, q: Tensor, k: Tensor, v: Tensor, *args: Any, **keywords: Any
    ) -> Tensor:
        """The stock attention function on the padded batch, from and to [T, H, D]."""
        keys = self.keys_of(is_cross)
        heads = [tokens.unpack(x).transpose(1, 2) for tokens, x in ((self.tokens, q), (keys, k), (keys, v))]
        return self.tokens.pack(stock(*heads, *args, **keywords)[0])
