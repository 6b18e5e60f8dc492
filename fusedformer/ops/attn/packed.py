"""Attention on sequences packed end to end."""

from typing import Literal, Unpack, overload

import torch
from torch import Tensor

from fusedformer.kernels.attn.call import Inputs
from fusedformer.ops.attn.arguments import Keywords, Window, check_operands, check_per_head, resolve_options
from fusedformer.ops.attn.function import attend, runs_kernels
from fusedformer.ops.checks import INDEX_DTYPES, check_offsets, check_tensor
from fusedformer.ops.precision import autocast_inputs

_OP = "varlen_attention"


@overload
def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor, *, return_lse: Literal[False] = False, **options: Unpack[Keywords],
) -> Tensor: ...  # fmt: skip
@overload
def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor, *, return_lse: Literal[True], **options: Unpack[Keywords],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor, *, return_lse: bool, **options: Unpack[Keywords],
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip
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
    check_operands(_OP, q, k, v, ("Tk", "Hkv", q.shape[2]))
    check_tensor(_OP, "cu_seqlens_q", cu_seqlens_q, dtypes=(torch.int32,), shape=("B + 1",), device=q.device)
    check_tensor(_OP, "cu_seqlens_k", cu_seqlens_k, dtypes=(torch.int32,), shape=cu_seqlens_q.shape, device=q.device)
    if cu_seqlens_q.shape[0] == 0:
        raise ValueError(f"{_OP}: cu_seqlens_q is empty, but must start with 0")
    check_per_head(_OP, q, position_bias, sinks)
    max_seqlen_q, max_seqlen_k = _longest("max_seqlen_q", max_seqlen_q, q), _longest("max_seqlen_k", max_seqlen_k, k)
    kernels_check_offsets = not q.is_cpu and runs_kernels(_OP, q, v)  # on the device, at no launch
    for side, offsets, rows, longest in (("q", cu_seqlens_q, q, max_seqlen_q), ("k", cu_seqlens_k, k, max_seqlen_k)):
        if not kernels_check_offsets:
            check_offsets(_OP, (f"cu_seqlens_{side}", side, f"max_seqlen_{side}"), offsets, rows.shape[0], longest)
    q, options = resolve_options(
        _OP, q, k, aligned=_same_tensor(cu_seqlens_q, cu_seqlens_k), longest=(max_seqlen_q, max_seqlen_k),
        causal=causal, window=window, softcap=softcap, scale=scale, dropout_p=dropout_p,
    )  # fmt: skip
    inputs = Inputs(
        q, k, v, query_offsets=cu_seqlens_q, key_offsets=cu_seqlens_k, position_bias=position_bias, sinks=sinks
    )
    out, lse = attend(_OP, inputs, options, return_lse)
    return (out, lse) if return_lse else out


def _longest(name: str, given: int | Tensor, rows: Tensor) -> int:
    """A bound on the lengths that the host knows. The number of rows is always one."""
    if isinstance(given, Tensor):
        check_tensor(_OP, name, given, dtypes=INDEX_DTYPES, shape=())
        if not given.is_cpu or torch.compiler.is_compiling():
            return rows.shape[0]
        given = int(given)
    if not isinstance(given, (int, torch.SymInt)) or given < 0:
        raise ValueError(f"{_OP}: {name} must be an int from 0, not {given!r}")
    return given


def _same_tensor(first: Tensor, second: Tensor) -> bool:
    """Reentrant checkpointing hands on each argument as an alias of its own."""
    return first is second or (not torch.compiler.is_compiling() and first.is_set_to(second))
