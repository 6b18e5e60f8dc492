"""The checks that every attention entry point shares."""

import math
from typing import TypedDict

import torch
from torch import Tensor

from fusedformer.kernels.attn.call import Options
from fusedformer.ops.backends import KERNEL_DTYPES
from fusedformer.ops.checks import check_broadcasts, check_choice, check_probability, check_tensor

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


def check_operands(op: str, q: Tensor, k: Tensor, v: Tensor, key_shape: tuple[int | str, ...]) -> None:
    """Check `k` and `v` against a checked `q`. Heads are axis 1 in every layout."""
    dtypes, device = (q.dtype,), q.device
    check_tensor(op, "k", k, dtypes=dtypes, shape=key_shape, device=device)
    *key_rows, size = k.shape
    check_tensor(op, "v", v, dtypes=dtypes, shape=(*key_rows, "Dv"), device=device)
    heads, kv_heads = q.shape[1], key_rows[1]
    if kv_heads == 0 or heads == 0 or heads % kv_heads:
        raise ValueError(f"{op}: key has {kv_heads} heads, which does not divide the query's {heads}")
    if size == 0 or v.shape[-1] == 0:
        raise ValueError(f"{op}: {'v' if size else 'q'} has a head size of 0")


def checked_pairwise(op: str, name: str, tensor: Tensor | None, q: Tensor, key_count: int) -> Tensor | None:
    """Check that the mask or the bias broadcasts to [B, H, Lq, Lk], and give it four axes."""
    if tensor is None:
        return None
    if overrides_torch_functions(tensor):
        raise TypeError(
            f"{op}: {name} is a {type(tensor).__name__}, whose meaning need not be its elements; "
            "pass a plain tensor, or for torch's causal mask objects causal='top_left' or causal='bottom_right'"
        )
    dtypes = (torch.bool,) if name == "mask" else (q.dtype, *KERNEL_DTYPES)
    check_tensor(op, name, tensor, dtypes=dtypes, device=q.device)
    check_broadcasts(op, name, tensor, (*q.shape[:3], key_count))
    return with_rank(tensor, 4)


def overrides_torch_functions(value: object) -> bool:
    """Whether this is a tensor subclass that gives torch's functions a meaning of its own."""
    if type(value) is Tensor or not isinstance(value, Tensor):
        return False
    handler = getattr(type(value).__torch_function__, "__func__", None)  # None if switched off, as in a Parameter
    return handler is not None and handler is not Tensor.__torch_function__.__func__  # type: ignore[attr-defined]


def check_per_head(op: str, q: Tensor, position_bias: Tensor | None, sinks: Tensor | None) -> None:
    """Check the two trainable options that each query head has its own of."""
    if position_bias is not None:
        dtypes, shape = (q.dtype, *KERNEL_DTYPES), (q.shape[1], "2R + 1")
        check_tensor(op, "position_bias", position_bias, dtypes=dtypes, shape=shape, device=q.device)
        if position_bias.shape[1] % 2 == 0:
            raise ValueError(f"{op}: position_bias has {position_bias.shape[1]} columns, expected an odd 2R + 1")
    if sinks is not None:
        check_tensor(op, "sinks", sinks, dtypes=(q.dtype, *KERNEL_DTYPES), shape=(q.shape[1],), device=q.device)


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def resolve_options(
    op: str,
    q: Tensor,
    k: Tensor,
    *,
    aligned: bool,
    causal: bool | str,
    window: Window | None,
    softcap: float | None,
    scale: float | None,
    dropout_p: float = 0.0,
    longest: tuple[int, int] = (0, 0),
) -> tuple[Tensor, Options]:
    """Check the options, and give them in the kernels' terms. `aligned` says that Lq equals Lk.

    The kernels find the largest score before scaling, so a scale that is not positive moves into `q`.
    """
    check_choice(op, "causal", causal, (False, True, "top_left", "bottom_right"))
    if not aligned and not isinstance(causal, str) and (causal or window is not None):
        same = "one offsets tensor for queries and keys" if q.dim() == 3 else "as many queries as keys"
        raise ValueError(
            f"{op}: {'causal=True' if causal else 'window'} needs {same}; "
            "otherwise name the alignment, with causal='top_left' or causal='bottom_right'"
        )
    left = right = None
    if window is not None:
        if not (isinstance(window, tuple | list) and len(window) == 2 and all(map(_is_reach, window))):
            raise ValueError(f"{op}: window must be (left, right), each None or an integer from 0, not {window!r}")
        left, right = (None if reach is None else min(reach, _WIDEST_WINDOW) for reach in window)
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"{op}: softcap must be positive and finite, not {softcap}")
    check_probability(op, "dropout_p", dropout_p)
    if scale is None:
        scale = q.shape[-1] ** -0.5
    elif not -math.inf < scale < math.inf:
        raise ValueError(f"{op}: scale must be finite, not {scale}")
    elif scale <= 0:
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    softcap = None if softcap is None else float(softcap)
    bottom_right = causal == "bottom_right"
    return q, Options(
        float(scale), k.shape[1], left, 0 if causal else right, bottom_right, softcap, float(dropout_p), *longest
    )


def _is_reach(value: object) -> bool:
    return value is None or (isinstance(value, int) and value >= 0)
