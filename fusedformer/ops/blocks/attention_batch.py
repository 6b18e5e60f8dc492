"""What an attention sublayer is told about the batch."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fusedformer import _torch_compat
from fusedformer.ops import rotary
from fusedformer.ops.attn import Inputs, Options, Sizes, Window, attend, checked_options, for_kernels, runs_kernels
from fusedformer.ops.attn.routes import attend_with_torch, repays_unfusing, should_use_torch, unused_rows
from fusedformer.ops.blocks.fused.attention import FusedBatch
from fusedformer.ops.support.trees import Flat, flatten

Kept = TypeVar("Kept")

OP = "attention_block"
_UNKNOWN: Any = object()
_OPTIONS = "cu_seqlens", "causal", "key_mask", "mask", "bias", "window", "position_bias", "sinks", "softcap"


class Heads(NamedTuple):
    """What a batch has to know of a sublayer."""

    query_heads: int
    kv_heads: int
    size: int
    scale: float | None
    dropout_p: float


class _Checked(NamedTuple):
    """A batch in attention's terms, for one kind of heads."""

    inputs: Inputs  # without q, k, v and the seed
    options: Options
    uses_torch: bool  # its kernels are the faster for this call
    unused_rows: Tensor | None  # which those need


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
    _kept: dict[Hashable, Any] = dataclasses.field(default_factory=dict, repr=False)

    def with_memory(self, memory: Tensor | None) -> "AttentionBatch":
        """Return the same batch for a layer that attends to another memory. What has been checked is shared."""
        return self if memory is self.memory else dataclasses.replace(self, memory=memory)

    def check_layout(self, shape: Sequence[int], heads: Heads) -> None:
        is_packed = self.cu_seqlens is not None
        if len(shape) != (2 if is_packed else 3) and not (self.attend is not None and len(shape) == 2):
            raise ValueError(f"{OP}: x has shape {list(shape)}, expected [B, L, width], or [T, width] with cu_seqlens")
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

    def attention(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        *,
        scale: float | None = None,
        dropout_p: float = 0.0,
        kv_heads: int | None = None,
        seed: Tensor | None = None,
    ) -> Tensor:
        """Return the attention of this batch's heads, from our kernels or, where they are the faster, torch's.

        The heads are checked, of one dtype, and [T, H, D] or [B, H, L, D]. With `kv_heads` they may lie side by side,
        as in `Inputs`. `rope` and `attend` are not applied.
        """
        if kv_heads is None:
            assert k is not None
            kv_heads = k.shape[1]
        count = q.shape[1] - 2 * kv_heads if k is None else q.shape[1]
        heads = Heads(count, kv_heads, q.shape[-1], scale, dropout_p)
        tokens = _tokens_of(q)
        key_count = _tokens_of(q if k is None else k)[-1]
        checked = self._once(self._check, heads, tokens, key_count, q.dtype, q.device)
        inputs = checked.inputs._replace(q=q, k=k, v=v, seed=seed)
        if checked.uses_torch and (v is None or v.shape[-1] == heads.size) and runs_kernels(OP, q, v):
            return attend_with_torch(inputs, checked.options, checked.unused_rows)
        return attend(OP, inputs, checked.options)[0]

    def fused(self, x: Tensor, heads: Heads, dtype: torch.dtype) -> Flat | None:
        """Return the fused Function's part, or None if this batch needs the single ops."""
        memory_shape = None if self.memory is None else self.memory.shape
        return self._once(self._fuse, heads, x.shape, memory_shape, dtype, x.device)

    def _once(self, work: Callable[..., Kept], *arguments: Hashable) -> Kept:
        # Selective checkpointing must see the same ops when it recomputes a layer.
        if torch.compiler.is_compiling() or _torch_compat.dispatcher_has_listeners():
            return work(*arguments)
        key = work.__name__, torch.is_grad_enabled(), arguments
        kept = self._kept.get(key, _UNKNOWN)
        if kept is _UNKNOWN:
            kept = self._kept[key] = work(*arguments)
        return kept

    def _check(
        self, heads: Heads, tokens: Sequence[int], key_count: int, dtype: torch.dtype, device: torch.device
    ) -> _Checked:
        sizes, inputs, options = self._check_options(heads, tokens, key_count, dtype, device)
        if not should_use_torch(sizes, inputs, options):
            return _Checked(inputs, options, False, None)
        return _Checked(inputs, options, True, unused_rows(OP, sizes, inputs, options))

    def _check_options(
        self, heads: Heads, tokens: Sequence[int], key_count: int, dtype: torch.dtype, device: torch.device
    ) -> tuple[Sizes, Inputs, Options]:
        is_cross = self.memory is not None or self.memory_cu_seqlens is not None
        batch_size = None if len(tokens) == 1 else tokens[0]
        sizes = Sizes(batch_size, heads.query_heads, heads.kv_heads, tokens[-1], key_count, heads.size, dtype, device)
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
        return sizes, inputs, options

    def _fuse(
        self, heads: Heads, shape: torch.Size, memory_shape: torch.Size | None, dtype: torch.dtype, device: torch.device
    ) -> Flat | None:
        self.check_layout(shape, heads)
        if self.attend is not None:
            return None
        cos_and_sin = None
        if self.rope is not None:
            cos, sin = self.rope
            if memory_shape is not None:
                return None
            rotary.check_tables(OP, (shape[0], heads.query_heads, *shape[1:-1], heads.size), device, cos, sin)
            if rotary.why_unsupported(heads.size, cos, sin):
                return None
            cos_and_sin = cos, sin
        key_count = (memory_shape or shape)[-2]
        sizes, inputs, options = self._check_options(heads, shape[:-1], key_count, dtype, device)
        if repays_unfusing(sizes, options) and should_use_torch(sizes, inputs, options):
            return None
        return flatten(FusedBatch(*for_kernels(inputs, options, key_count), cos_and_sin))


def _tokens_of(heads: Tensor) -> tuple[int, ...]:
    """Return (T,) or (B, L)."""
    return (heads.shape[0],) if heads.dim() == 3 else (heads.shape[0], heads.shape[2])
