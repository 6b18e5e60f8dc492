"""The two blocks as functions, which build a sublayer and run it at each call."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

from torch import Tensor

from fusedformer.kernels.calls import Linear, Norm
from fusedformer.ops.blocks.attention import AttentionSublayer
from fusedformer.ops.blocks.attention_batch import AttentionBatch
from fusedformer.ops.blocks.feed_forward import FeedForwardSublayer, Mlp
from fusedformer.ops.blocks.projection import Projection, ProjectionLike
from fusedformer.ops.blocks.reading import read_norm, read_projection
from fusedformer.ops.blocks.residual import Residual
from fusedformer.ops.norm import NormLike
from fusedformer.ops.support.checks import check_rows, check_seed

LinearLike = Linear | Callable[[Tensor], Tensor]


def _projection(layer: LinearLike) -> ProjectionLike:
    if isinstance(layer, Linear):
        return Projection(layer.weight, layer.bias)
    return read_projection(layer) or layer


def _norm(norm: NormLike | None) -> NormLike | None:
    return norm if norm is None or isinstance(norm, Norm) else read_norm(norm) or norm


def _check_input(op: str, x: Tensor, seed: Tensor | None) -> None:
    check_rows(op, "x", x)
    if seed is not None:
        check_seed(op, seed, x.device)


class _FeedForwardKeywords(TypedDict, total=False):
    gate: LinearLike | None
    gate_first: bool | None
    activation: str
    activation_dropout_p: float
    pre_norm: NormLike | None
    post_norm: NormLike | None
    residual: Tensor | None
    dropout_p: float
    seed: Tensor | None


@overload
def feed_forward_block(
    x: Tensor,
    up: LinearLike,
    down: LinearLike,
    *,
    return_sum: Literal[False] = False,
    **options: Unpack[_FeedForwardKeywords],
) -> Tensor: ...
@overload
def feed_forward_block(
    x: Tensor, up: LinearLike, down: LinearLike, *, return_sum: Literal[True], **options: Unpack[_FeedForwardKeywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def feed_forward_block(
    x: Tensor, up: LinearLike, down: LinearLike, *, return_sum: bool, **options: Unpack[_FeedForwardKeywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
def feed_forward_block(
    x: Tensor,
    up: LinearLike,
    down: LinearLike,
    *,
    gate: LinearLike | None = None,
    gate_first: bool | None = None,
    activation: str = "relu",
    activation_dropout_p: float = 0.0,
    pre_norm: NormLike | None = None,
    post_norm: NormLike | None = None,
    residual: Tensor | None = None,
    dropout_p: float = 0.0,
    return_sum: bool = False,
    seed: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`post_norm(dropout(feed_forward(pre_norm(x))) + residual)`, as one autograd Function.

    Args:
        x: [..., width].
        up, down, gate: each an `ff.Linear` or a module. A plain `nn.Linear` is read, also inside PEFT's plain
            LoRA; one with hooks, a parametrisation or sharding is called, as is any other module.
        gate_first: if not None, `up` holds the gate too, in the first half of its outputs (True) or the second.
        activation: as in `feed_forward`.
        activation_dropout_p: dropout on the hidden layer.
        pre_norm, post_norm: each None, an `ff.Norm` or a callable. A plain `nn.LayerNorm` or `nn.RMSNorm` is read.
        residual: by default `x`. It may be fp32 beside a 16-bit `x`.
        dropout_p: dropout on the sublayer's output.
        return_sum: give `(result, the sum that entered post_norm)`.
        seed: an int64 tensor on the device, whose first element fixes the kernels' dropout masks. By default one is
            drawn. The torch path draws from torch's generator.

    A fused `post_norm` gives the dtype of `x`, and the sum has the wider of its terms' dtypes.
    """
    _check_input(FeedForwardSublayer.op, x, seed)
    mlp = Mlp(
        _projection(up),
        _projection(down),
        activation,
        None if gate is None else _projection(gate),
        gate_first,
        activation_dropout_p,
    )
    sublayer = FeedForwardSublayer(mlp, Residual(_norm(pre_norm), _norm(post_norm), dropout_p, return_sum))
    return sublayer.run(x, residual, seed)


class _AttentionKeywords(TypedDict, total=False):
    num_kv_heads: int | None
    memory: Tensor | None
    cu_seqlens: Tensor | None
    max_seqlen: int | Tensor | None
    memory_cu_seqlens: Tensor | None
    memory_max_seqlen: int | Tensor | None
    rope: tuple[Tensor, Tensor] | None
    rope_interleaved: bool
    q_norm: NormLike | None
    k_norm: NormLike | None
    attend: Callable[..., Tensor] | None
    attention_dropout_p: float
    pre_norm: NormLike | None
    post_norm: NormLike | None
    residual: Tensor | None
    dropout_p: float
    seed: Tensor | None
    causal: bool | str
    key_mask: Tensor | None
    mask: Tensor | None
    bias: Tensor | None
    window: tuple[int | None, int | None] | None
    position_bias: Tensor | None
    sinks: Tensor | None
    softcap: float | None
    scale: float | None


Qkv = LinearLike | Sequence[LinearLike | None]


@overload
def attention_block(
    x: Tensor,
    qkv: Qkv,
    out: LinearLike,
    *,
    num_heads: int,
    return_sum: Literal[False] = False,
    **options: Unpack[_AttentionKeywords],
) -> Tensor: ...
@overload
def attention_block(
    x: Tensor,
    qkv: Qkv,
    out: LinearLike,
    *,
    num_heads: int,
    return_sum: Literal[True],
    **options: Unpack[_AttentionKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention_block(
    x: Tensor, qkv: Qkv, out: LinearLike, *, num_heads: int, return_sum: bool, **options: Unpack[_AttentionKeywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention_block(
    x: Tensor,
    qkv: Qkv,
    out: LinearLike,
    *,
    num_heads: int,
    num_kv_heads: int | None = None,
    memory: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | Tensor | None = None,
    memory_cu_seqlens: Tensor | None = None,
    memory_max_seqlen: int | Tensor | None = None,
    rope: tuple[Tensor, Tensor] | None = None,
    rope_interleaved: bool = False,
    q_norm: NormLike | None = None,
    k_norm: NormLike | None = None,
    attend: Callable[..., Tensor] | None = None,
    attention_dropout_p: float = 0.0,
    pre_norm: NormLike | None = None,
    post_norm: NormLike | None = None,
    residual: Tensor | None = None,
    dropout_p: float = 0.0,
    return_sum: bool = False,
    seed: Tensor | None = None,
    scale: float | None = None,
    **attention_options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """`post_norm(dropout(out(attention(qkv(pre_norm(x))))) + residual)`, as one autograd Function.

    Args:
        x: padded [B, L, width], or packed [T, width].
        qkv: one projection whose outputs are Q, K and V side by side, or `(q, kv)`, or `(q, k, v)`.
        out: the output projection. Each projection is an `ff.Linear` or a module, as in `feed_forward_block`.
        num_heads, num_kv_heads: the second is by default the first, and divides it (GQA).
        memory: what the keys and values are projected from, for cross-attention; padded or packed like `x`.
        cu_seqlens, max_seqlen: the offsets and longest length of a packed `x`, as in `varlen_attention`.
        memory_cu_seqlens, memory_max_seqlen: those of a packed `memory`.
        rope, rope_interleaved, q_norm, k_norm: `(cos, sin)`, and the other arguments of `ff.rope`.
        attend: called as `attend(q, k, v)` in place of attention, for instance to use a KV cache. The heads are
            [B, H, L, D] or [T, H, D]. With `qkv=(q, None)` it gets None for `k` and `v`.
        attention_dropout_p: dropout on the attention weights.
        scale, **attention_options: `causal`, `key_mask`, `window` and the other options of `ff.attention`.

    The remaining arguments and the result are those of `feed_forward_block`.
    """
    _check_input(AttentionSublayer.op, x, seed)
    layers: Sequence[Any] = (qkv,) if isinstance(qkv, Linear) or not isinstance(qkv, Sequence) else qkv
    sublayer = AttentionSublayer(
        [None if layer is None else _projection(layer) for layer in layers],
        _projection(out),
        num_heads,
        num_heads if num_kv_heads is None else num_kv_heads,
        Residual(_norm(pre_norm), _norm(post_norm), dropout_p, return_sum),
        scale=scale,
        attention_dropout_p=attention_dropout_p,
        q_norm=_norm(q_norm),
        k_norm=_norm(k_norm),
        rope_interleaved=rope_interleaved,
    )
    batch = AttentionBatch(
        memory=memory,
        cu_seqlens=cu_seqlens,
        max_seqlen=max_seqlen,
        memory_cu_seqlens=memory_cu_seqlens,
        memory_max_seqlen=memory_max_seqlen,
        rope=rope,
        attend=attend,
        **attention_options,
    )
    return sublayer.run(x, batch, residual, seed)
