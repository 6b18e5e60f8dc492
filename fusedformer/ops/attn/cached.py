"""Attention of a few new queries to a preallocated cache, for generation."""

from torch import Tensor

from fusedformer.kernels.attn.interface import Options
from fusedformer.ops.attn.arguments import Window, checked_options, checked_sizes, with_positive_scale
from fusedformer.ops.attn.function import empty_like_heads, runs_kernels
from fusedformer.ops.support.checks import INDEX_DTYPES, check_tensor
from fusedformer.ops.support.library import kernel_op, needs_gradient
from fusedformer.ops.support.precision import autocast_dtype, autocast_inputs, cast
from fusedformer.ops.torch_path.attention.decode import check_indices, reader_for

_OP = "decode_attention"


@kernel_op("attention_decode", launcher="attn.decode:forward")
def decode_op(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, ancestors: Tensor | None, options: Options) -> Tensor:
    return empty_like_heads(q, v.shape[-1])


@kernel_op("attention_decode_append", launcher="attn.decode:forward", mutates=("k", "v"))
def decode_append_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    ancestors: Tensor | None,
    options: Options,
    new_k: Tensor,
    new_v: Tensor,
) -> Tensor:
    return empty_like_heads(q, v.shape[-1])


def _attend_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    ancestors: Tensor | None,
    options: Options,
    new_k: Tensor | None = None,
    new_v: Tensor | None = None,
) -> Tensor:
    """`decode_attention` for checked input."""
    if not runs_kernels(_OP, q, v):
        reader = reader_for(q.shape[1], q.shape[2], k, v, lengths, ancestors, options, appends=new_k is not None)
        if new_k is not None and new_v is not None:
            reader.slots.append(k, new_k)
            reader.slots.append(v, new_v)
        return reader.attend(q, k, v)
    if q.is_cpu:  # interpreted; on a GPU the kernel gives NaN
        check_indices(k, lengths, ancestors, 0 if new_k is None else q.shape[2])
    if new_k is None or new_v is None:
        return decode_op(q, k, v, lengths.contiguous(), ancestors, options)
    return decode_append_op(q, k, v, lengths.contiguous(), ancestors, options, new_k, new_v)


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    *,
    new_k: Tensor | None = None,
    new_v: Tensor | None = None,
    ancestors: Tensor | None = None,
    causal: bool | str = True,
    window: Window | None = None,
    softcap: float | None = None,
    scale: float | None = None,
) -> Tensor:
    """Attention to the used part of a cache, with no host read and no gradient.

    Args:
        q: [B, H, Lq, D], a few queries per sequence.
        k, v: the cache, [rows, Hkv, capacity, D] and [rows, Hkv, capacity, Dv]. Unused slots may hold anything.
        lengths: [B] integers, the used slots of each sequence, the new tokens' included.
        new_k, new_v: [B, Hkv, Lq, D] and [B, Hkv, Lq, Dv], the queries' own keys and values. They are written to
            the last Lq used slots of cache row b, and read from there whatever `ancestors` says. A sequence of
            length 0 writes nothing.
        ancestors: [B, capacity] integers. Sequence b finds position j in cache row `ancestors[b, j]`, so beam
            search reorders this table and never the cache. By default sequence b owns row b.
        causal: the queries are the last Lq positions, and each sees none after itself. False, for
            cross-attention, shows every used slot. "top_left" and "bottom_right" are as in `attention`.
    """
    appends = new_k is not None or new_v is not None
    if not appends:
        q, k, v = autocast_inputs(q, k, v)
    elif isinstance(k, Tensor) and autocast_dtype(k) is not None:
        # A cast cache would be a copy, so here the cache decides the dtype.
        q = cast(q, k.dtype) if isinstance(q, Tensor) else q
        new_k = cast(new_k, k.dtype) if isinstance(new_k, Tensor) else new_k
        new_v = cast(new_v, k.dtype) if isinstance(new_v, Tensor) else new_v
    check_tensor(_OP, "q", q, shape=("B", "H", "Lq", "D"))
    batch_size, _, query_count, head_size = q.shape
    sizes = checked_sizes(_OP, q, k, v, (batch_size if ancestors is None else "rows", "Hkv", "capacity", head_size))
    check_tensor(_OP, "lengths", lengths, dtypes=INDEX_DTYPES, shape=(batch_size,), device=sizes.device)
    if ancestors is not None:
        shape = batch_size, sizes.key_count
        check_tensor(_OP, "ancestors", ancestors, dtypes=INDEX_DTYPES, shape=shape, device=sizes.device)
    if appends:
        for name, new, cache in ("k", new_k, k), ("v", new_v, v):
            new_shape = batch_size, sizes.kv_heads, query_count, cache.shape[3]
            check_tensor(_OP, f"new_{name}", new, dtypes=(sizes.dtype,), shape=new_shape, device=sizes.device)
            if cache.shape[0] < batch_size or _repeats_elements(cache):
                raise ValueError(f"{_OP}: new_{name} needs {name} to have a row of its own for each sequence")
    if needs_gradient(q, k, v, new_k, new_v):
        raise RuntimeError(f"{_OP}: q, k or v requires a gradient, which it has none of; call it under torch.no_grad()")
    if window is not None and not causal:
        raise ValueError(f"{_OP}: window needs causal=True, which gives the queries their positions")
    q, scale = with_positive_scale(q, scale)
    _, options = checked_options(
        _OP, sizes, causal="bottom_right" if causal is True else causal, window=window, softcap=softcap, scale=scale
    )
    return _attend_cache(q, k, v, lengths, ancestors, options, new_k, new_v)


def _repeats_elements(cache: Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(cache.shape, cache.stride(), strict=True))
