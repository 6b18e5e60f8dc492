"""The checks that every attention entry point shares."""

import math
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from fusedformer.kernels.attn.interface import Inputs, Options
from fusedformer.ops.support.backends import KERNEL_DTYPES
from fusedformer.ops.support.checks import (
    INDEX_DTYPES,
    check_broadcasts,
    check_choice,
    check_constant,
    check_offsets,
    check_probability,
    check_tensor,
)

Window = tuple[int | None, int | None]
_WIDEST_WINDOW = 2**30  # keeps a position plus a window within 32 bits


class Keywords(TypedDict, total=False):
    """The options that padded and packed attention share, for the overloads that give their return types."""

    causal: bool | str
    window: Window | None
    position_bias: Tensor | None
    sinks: Tensor | None
    softcap: float | None
    scale: float | None
    dropout_p: float


class Sizes(NamedTuple):
    """What a call's options are checked against."""

    batch_size: int | None  # None for packed sequences
    heads: int
    kv_heads: int
    query_count: int
    key_count: int
    head_size: int
    dtype: torch.dtype
    device: torch.device


def checked_sizes(op: str, q: Tensor, k: Tensor, v: Tensor, key_shape: tuple[int | str, ...]) -> Sizes:
    """Check `k` and `v` against a checked `q`. Heads are axis 1 in every layout."""
    shape = q.shape
    dtype = q.dtype
    device = q.device
    check_tensor(op, "k", k, dtypes=(dtype,), shape=key_shape, device=device)
    *key_rows, size = k.shape
    check_tensor(op, "v", v, dtypes=(dtype,), shape=(*key_rows, "Dv"), device=device)
    heads = shape[1]
    kv_heads = key_rows[1]
    if kv_heads == 0 or heads == 0 or heads % kv_heads:
        raise ValueError(f"{op}: key has {kv_heads} heads, which does not divide the query's {heads}")
    if size == 0 or v.shape[-1] == 0:
        raise ValueError(f"{op}: {'v' if size else 'q'} has a head size of 0")
    if len(shape) == 3:
        return Sizes(None, heads, kv_heads, shape[0], key_rows[0], size, dtype, device)
    return Sizes(shape[0], heads, kv_heads, shape[2], key_rows[2], size, dtype, device)


def _checked_per_score(op: str, name: str, tensor: Tensor, sizes: Sizes) -> Tensor:
    """Check that the mask or the bias broadcasts to [B, H, Lq, Lk], and give it four axes."""
    if overrides_torch_functions(tensor):
        raise TypeError(
            f"{op}: {name} is a {type(tensor).__name__}, whose meaning need not be its elements; "
            "pass a plain tensor, or for torch's causal mask objects causal='top_left' or causal='bottom_right'"
        )
    dtypes = (torch.bool,) if name == "mask" else (sizes.dtype, *KERNEL_DTYPES)
    check_tensor(op, name, tensor, dtypes=dtypes, device=sizes.device)
    check_broadcasts(op, name, tensor, (sizes.batch_size or 0, sizes.heads, sizes.query_count, sizes.key_count))
    return with_rank(tensor, 4)


def overrides_torch_functions(value: object) -> bool:
    """Whether this is a tensor subclass that gives torch's functions a meaning of its own."""
    if type(value) is Tensor or not isinstance(value, Tensor):
        return False
    handler = getattr(type(value).__torch_function__, "__func__", None)  # None if switched off, as in a Parameter
    return handler is not None and handler is not Tensor.__torch_function__.__func__  # type: ignore[attr-defined]


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def with_positive_scale(q: Tensor, scale: float | None) -> tuple[Tensor, float | None]:
    """The kernels find the largest score before they scale, so a scale that is not positive moves into `q`."""
    if scale is None or isinstance(scale, Tensor) or not -math.inf < scale <= 0:
        return q, scale
    return (-q, -scale) if scale else (q * 0, 1.0)


def checked_options(
    op: str,
    sizes: Sizes,
    *,
    query_offsets: Tensor | None = None,
    key_offsets: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = 0,
    max_seqlen_k: int | Tensor | None = 0,
    causal: bool | str = False,
    key_mask: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    window: Window | None = None,
    position_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    operands: tuple[Any, Any, Any] = (None, None, None),
) -> tuple[Inputs, Options]:
    """Check a call's options, and give them in the kernels' terms. `operands` are q, k and v, if they exist yet."""
    batch_size, heads, kv_heads, _, key_count, head_size, dtype, device = sizes
    longest = 0, 0
    if batch_size is None:
        if key_mask is not None or mask is not None or bias is not None:
            raise ValueError(f"{op}: packed sequences take no key_mask, mask or bias")
        longest = _checked_lengths(op, sizes, query_offsets, key_offsets, max_seqlen_q, max_seqlen_k)
    if key_mask is not None:
        check_tensor(op, "key_mask", key_mask, dtypes=(torch.bool,), shape=(batch_size or 0, key_count), device=device)
    if mask is not None:
        mask = _checked_per_score(op, "mask", mask, sizes)
    if bias is not None:
        bias = _checked_per_score(op, "bias", bias, sizes)
    if position_bias is not None:
        shape = heads, "2R + 1"
        check_tensor(op, "position_bias", position_bias, dtypes=(dtype, *KERNEL_DTYPES), shape=shape, device=device)
        if position_bias.shape[1] % 2 == 0:
            raise ValueError(f"{op}: position_bias has {position_bias.shape[1]} columns, expected an odd 2R + 1")
    if sinks is not None:
        check_tensor(op, "sinks", sinks, dtypes=(dtype, *KERNEL_DTYPES), shape=(heads,), device=device)

    check_choice(op, "causal", causal, (False, True, "top_left", "bottom_right"))
    if not isinstance(causal, str) and (causal or window is not None):
        _check_aligned(op, "causal=True" if causal else "window", sizes, query_offsets, key_offsets)
    left, right = (None, None) if window is None else _checked_window(op, window)
    check_constant(op, "softcap", softcap)
    check_constant(op, "scale", scale)
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"{op}: softcap must be positive and finite, not {softcap}")
    if scale is not None and not 0 < scale < math.inf:
        raise ValueError(f"{op}: scale must be {'positive' if -math.inf < scale <= 0 else 'finite'}, not {scale}")
    check_probability(op, "dropout_p", dropout_p)

    inputs = Inputs(
        *operands,
        bias=bias,
        key_mask=key_mask,
        mask=mask,
        query_offsets=query_offsets,
        key_offsets=key_offsets,
        position_bias=position_bias,
        sinks=sinks,
    )
    return inputs, Options(
        head_size**-0.5 if scale is None else float(scale),
        kv_heads,
        left,
        0 if causal else right,
        causal == "bottom_right",
        None if softcap is None else float(softcap),
        float(dropout_p),
        *longest,
    )


def _checked_lengths(
    op: str,
    sizes: Sizes,
    query_offsets: Tensor | None,
    key_offsets: Tensor | None,
    longest_q: int | Tensor | None,
    longest_k: int | Tensor | None,
) -> tuple[int, int]:
    """Check a packed call's offsets, and return bounds on its lengths. On a GPU the kernels check the values."""
    device = sizes.device
    check_tensor(op, "cu_seqlens_q", query_offsets, dtypes=(torch.int32,), shape=("B + 1",), device=device)
    assert query_offsets is not None
    if key_offsets is not query_offsets:
        check_tensor(op, "cu_seqlens_k", key_offsets, dtypes=(torch.int32,), shape=query_offsets.shape, device=device)
    if query_offsets.shape[0] == 0:
        raise ValueError(f"{op}: cu_seqlens_q is empty, but must start with 0")
    longest_q = _known_bound(op, "max_seqlen_q", longest_q, sizes.query_count)
    longest_k = _known_bound(op, "max_seqlen_k", longest_k, sizes.key_count)
    if query_offsets.is_cpu:
        check_offset_values(
            op, query_offsets, key_offsets, (sizes.query_count, sizes.key_count), (longest_q, longest_k)
        )
    return longest_q, longest_k


def check_offset_values(
    op: str, query_offsets: Any, key_offsets: Any, row_counts: tuple[int, int], longest: tuple[int, int]
) -> None:
    check_offsets(op, ("cu_seqlens_q", "q", "max_seqlen_q"), query_offsets, row_counts[0], longest[0])
    if key_offsets is not query_offsets or row_counts[0] != row_counts[1] or longest[0] != longest[1]:
        check_offsets(op, ("cu_seqlens_k", "k", "max_seqlen_k"), key_offsets, row_counts[1], longest[1])


def _known_bound(op: str, name: str, given: int | Tensor | None, row_count: int) -> int:
    """Return a bound on the lengths that the host knows. The number of rows is always one."""
    if isinstance(given, Tensor):
        check_tensor(op, name, given, dtypes=INDEX_DTYPES, shape=())
        if not given.is_cpu or torch.compiler.is_compiling():
            return row_count
        given = int(given)
    if not isinstance(given, (int, torch.SymInt)) or given < 0:
        raise ValueError(f"{op}: {name} must be an int from 0, not {given!r}")
    return given


def _check_aligned(
    op: str, option: str, sizes: Sizes, query_offsets: Tensor | None, key_offsets: Tensor | None
) -> None:
    if sizes.batch_size is not None or query_offsets is None or key_offsets is None:
        is_aligned = sizes.query_count == sizes.key_count
        need = "as many queries as keys"
    else:  # reentrant checkpointing hands on each argument as an alias of its own
        is_aligned = query_offsets is key_offsets or (
            not torch.compiler.is_compiling() and query_offsets.is_set_to(key_offsets)
        )
        need = "one offsets tensor for queries and keys"
    if not is_aligned:
        raise ValueError(
            f"{op}: {option} needs {need}; "
            "otherwise name the alignment, with causal='top_left' or causal='bottom_right'"
        )


def _checked_window(op: str, window: Window) -> list[int | None]:
    if not (isinstance(window, tuple | list) and len(window) == 2 and all(map(_is_reach, window))):
        raise ValueError(f"{op}: window must be (left, right), each None or an integer from 0, not {window!r}")
    return [None if reach is None else min(reach, _WIDEST_WINDOW) for reach in window]


def _is_reach(value: object) -> bool:
    return value is None or (isinstance(value, int) and value >= 0)
