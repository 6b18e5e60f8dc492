"""What a layer's rows may attend to. The layers are the same in training and generation; their scope differs."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fusedformer.ops.attn import Inputs, Options, attend, attention_weights, unstack
from fusedformer.ops.precision import at_least_fp32
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.rows import Rows

EncodePositions = Callable[[Tensor, torch.dtype], Tensor]


class Scope(Protocol):
    """Heads are [T, H, D], stacked as `Inputs` allows."""

    def position_codes(self, encode: EncodePositions, dtype: torch.dtype) -> Tensor: ...

    def attend_self(self, layer: int, heads: Inputs, dropout_p: float) -> Tensor: ...

    def attend_source(self, layer: int, heads: Inputs, dropout_p: float) -> Tensor: ...


class AttentionCall(NamedTuple):
    """One layer's attention, as a `PackedScope` recorded it."""

    q: Tensor
    k: Tensor
    v: Tensor
    queries: Rows
    keys: Rows
    options: Options

    def weights(self) -> Tensor:
        """The [B, H, Lq, Lk] softmax weights, laid out as the inputs were, with zeros for padding."""
        (q, query_is_real), (k, key_is_real) = _padded(self.q, self.queries), _padded(self.k, self.keys)
        visible = query_is_real[:, None, :, None] & key_is_real[:, None, None]
        return attention_weights(Inputs(q, k, k, mask=visible), self.options)


def _padded(heads: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    lay_out = rows.unpack if rows.padding is None else rows.as_given
    return lay_out(heads.to(at_least_fp32(heads.dtype))).transpose(1, 2), lay_out(torch.ones_like(rows.owners)) > 0


class Recording(NamedTuple):
    """Each layer's calls."""

    self_attention: list[AttentionCall]
    cross_attention: list[AttentionCall]


class PackedScope:
    """Each row sees its own sequence, or only the past of it, and the source sequence of the same number."""

    def __init__(
        self,
        config: TransformerConfig,
        rows: Rows,
        source: Rows | None = None,
        *,
        causal: bool = False,
        recording: Recording | None = None,
    ) -> None:
        self._config, self._rows, self._source, self._causal, self._recording = config, rows, source, causal, recording

    def position_codes(self, encode: EncodePositions, dtype: torch.dtype) -> Tensor:
        return encode(self._rows.positions, dtype)

    def attend_self(self, layer: int, heads: Inputs, dropout_p: float) -> Tensor:
        calls = None if self._recording is None else self._recording.self_attention
        return self._attend(heads, self._rows, self._causal, dropout_p, calls)

    def attend_source(self, layer: int, heads: Inputs, dropout_p: float) -> Tensor:
        assert self._source is not None
        calls = None if self._recording is None else self._recording.cross_attention
        return self._attend(heads, self._source, False, dropout_p, calls)

    def _attend(
        self, heads: Inputs, keys: Rows, causal: bool, dropout_p: float, calls: list[AttentionCall] | None
    ) -> Tensor:
        config, queries = self._config, self._rows
        options = Options(
            config.head_size**-0.5, config.kv_heads, right=0 if causal else None, dropout_p=dropout_p,
            max_seqlen_q=queries.max_length, max_seqlen_k=keys.max_length,
        )  # fmt: skip
        if calls is not None:
            q, k, v = unstack(heads.q, heads.k, heads.v, config.kv_heads)
            calls.append(AttentionCall(q, k, v, queries, keys, options))
        inputs = Inputs(*heads[:3], query_offsets=queries.offsets, key_offsets=keys.offsets, seed=heads.seed)
        return attend("varlen_attention", inputs, options)[0]
