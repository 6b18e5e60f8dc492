"""What an attention sublayer is told about the batch."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer import _torch_compat
from fusedformer.ops import rotary
from fusedformer.ops.attn import Inputs, Options, Sizes, Window, checked_options, for_kernels
from fusedformer.ops.blocks.fused.attention import FusedBatch
from fusedformer.ops.support.trees import Flat, flatten

OP = "attention_block"
_OPTIONS = "cu_seqlens", "causal", "key_mask", "mask", "bias", "window", "position_bias", "sinks", "softcap"


class Heads(NamedTuple):
    """What a batch has to know of a sublayer."""

    count: int
    kv_count: int
    size: int
    scale: float | None
    dropout_p: float


class CheckedBatch(NamedTuple):
    inputs: Inputs  # without q, k, v and the seed
    options: Options


@dataclasses.dataclass(kw_only=True, eq=False)
class AttentionBatch:
    """The arguments of `ff.attention_block` that differ from call to call.

    The layers of one call share one. It checks its options for the first of them, and keeps the result, so make a
    new one for each forward pass and for each CUDA graph.
    """

    memory: Tensor | None = None
    cu_seqlens: Tensor | None = None
    max_seqlen: int | Tensor | None = None
    memory_cu_seqlens: Tensor | None = None
    memory_max_seqlen: int | Tensor | None = None
    rope: tuple[Tensor, Tensor] | None = None
    attend: Callable[..., Tensor] | None = None
    causal: bool | str = False
    key_mask: Tensor | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    window: Window | None = None
    position_bias: Tensor | None = None
    sinks: Tensor | None = None
    softcap: float | None = None
    _fused: dict[Hashable, Flat | None] = dataclasses.field(default_factory=dict, repr=False)

    def with_memory(self, memory: Tensor | None) -> "AttentionBatch":
        """Return the same batch for a layer that attends to another memory. What has been checked is shared."""
        return self if memory is self.memory else dataclasses.replace(self, memory=memory)

    def check_layout(self, x: Tensor, heads: Heads) -> None:
        is_packed = self.cu_seqlens is not None
        if x.dim() != (2 if is_packed else 3) and not (self.attend is not None and x.dim() == 2):
            raise ValueError(
                f"{OP}: x has shape {list(x.shape)}, expected [B, L, width], or [T, width] with cu_seqlens"
            )
        if self.memory_cu_seqlens is not None and (self.memory is None or not is_packed):
            raise ValueError(f"{OP}: memory_cu_seqlens needs memory and cu_seqlens")
        if self.attend is not None:
            ignored = [
                name for name in _OPTIONS if getattr(self, name) is not None and getattr(self, name) is not False
            ]
            if heads.scale is not None:
                ignored.append("scale")
            if heads.dropout_p:
                ignored.append("attention_dropout_p")
            if ignored:
                raise ValueError(f"{OP}: attend replaces attention, so {', '.join(ignored)} would be ignored")

    def checked(self, x: Tensor, heads: Heads, dtype: torch.dtype) -> CheckedBatch:
        """Check the options, and return them in attention's terms."""
        is_cross = self.memory is not None
        batch_size = None if x.dim() == 2 else x.shape[0]
        key_count = self._key_count(x)
        sizes = Sizes(batch_size, heads.count, heads.kv_count, x.shape[-2], key_count, heads.size, dtype, x.device)
        inputs, options = checked_options(
            OP,
            sizes,
            query_offsets=self.cu_seqlens,
            key_offsets=self.memory_cu_seqlens if is_cross else self.cu_seqlens,
            max_seqlen_q=self.max_seqlen,
            max_seqlen_k=self.memory_max_seqlen if is_cross else self.max_seqlen,
            causal=self.causal,
            key_mask=self.key_mask,
            mask=self.mask,
            bias=self.bias,
            window=self.window,
            position_bias=self.position_bias,
            sinks=self.sinks,
            softcap=self.softcap,
            scale=heads.scale,
            dropout_p=heads.dropout_p,
        )
        return CheckedBatch(inputs, options)

    def _key_count(self, x: Tensor) -> int:
        return (x if self.memory is None else self.memory).shape[-2]

    def fused(self, x: Tensor, heads: Heads, dtype: torch.dtype) -> Flat | None:
        """Return the fused Function's part, or None if this batch needs the single ops."""
        if _torch_compat.dispatcher_has_listeners():  # selective checkpointing must see the same ops when it recomputes
            return self._fuse(x, heads, dtype)
        memory_shape = None if self.memory is None else self.memory.shape
        key = heads, x.shape, memory_shape, dtype, x.device, torch.is_grad_enabled()
        try:
            return self._fused[key]
        except KeyError:
            pass
        fused = self._fused[key] = self._fuse(x, heads, dtype)
        return fused

    def _fuse(self, x: Tensor, heads: Heads, dtype: torch.dtype) -> Flat | None:
        self.check_layout(x, heads)
        if self.attend is not None:
            return None
        cos_and_sin = None
        if self.rope is not None:
            cos, sin = self.rope
            if self.memory is not None:
                return None
            rotary.check_tables(OP, (x.shape[0], heads.count, *x.shape[1:-1], heads.size), x.device, cos, sin)
            if rotary.why_unsupported(heads.size, cos, sin):
                return None
            cos_and_sin = cos, sin
        inputs, options = self.checked(x, heads, dtype)
        return flatten(FusedBatch(*for_kernels(inputs, options, self._key_count(x)), cos_and_sin))
