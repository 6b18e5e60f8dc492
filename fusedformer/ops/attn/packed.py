"""Attention on sequences packed end to end."""

from typing import Literal, Unpack, overload

from torch import Tensor

from fusedformer.ops.attn.arguments import Keywords, Window, checked_options, checked_sizes, with_positive_scale
from fusedformer.ops.attn.function import attend
from fusedformer.ops.support.checks import check_tensor
from fusedformer.ops.support.precision import autocast_inputs

_OP = "varlen_attention"


@overload
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Keywords],
) -> Tensor: ...
@overload
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[Keywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    *,
    return_lse: bool,
    **options: Unpack[Keywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    *,
    causal: bool | str = False,
    window: Window | None = None,
    position_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` within each sequence of a packed batch. The kernels read the offsets only on the device.

    Args:
        q, k, v: [Tq, H, D], [Tk, Hkv, D] and [Tk, Hkv, Dv].
        cu_seqlens_q, cu_seqlens_k: B + 1 int32 offsets from 0; sequence i is rows `offsets[i]:offsets[i + 1]`,
            and may be empty. Rows past the last offset may hold anything, and give zeros.
        max_seqlen_q, max_seqlen_k: at least the longest lengths. An int lets the call skip the kernels for longer
            sequences; a 0-d tensor on a GPU is not read, so as not to wait for it.
        causal: True if both offsets are the same tensor; otherwise "top_left" or "bottom_right".

    The other options are `attention`'s. The logsumexp is [H, Tq].
    """
    q, k, v = autocast_inputs(q, k, v)
    check_tensor(_OP, "q", q, shape=("Tq", "H", "D"))
    sizes = checked_sizes(_OP, q, k, v, ("Tk", "Hkv", q.shape[2]))
    q, scale = with_positive_scale(q, scale)
    inputs, options = checked_options(
        _OP,
        sizes,
        operands=(q, k, v),
        query_offsets=cu_seqlens_q,
        key_offsets=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        causal=causal,
        window=window,
        position_bias=position_bias,
        sinks=sinks,
        softcap=softcap,
        scale=scale,
        dropout_p=dropout_p,
    )
    out, lse = attend(_OP, inputs, options, return_lse)
    return (out, lse) if return_lse and lse is not None else out
