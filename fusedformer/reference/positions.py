"""The embedding and rotary positions as their formulas state them, with the signatures of the fused ones."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.reference.ops import dropout


def embed(
    ids: Tensor,
    weight: Tensor,
    *,
    padding_idx: int | None = None,
    scale: float = 1.0,
    position_table: Tensor | None = None,
    positions: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dropout_p: float = 0.0,
    out_dtype: torch.dtype | None = None,
    keep: Tensor | None = None,
) -> Tensor:
    wide = torch.promote_types(weight.dtype, torch.float32)
    lengths = [ids.shape[-1]] if cu_seqlens is None else cu_seqlens.diff().tolist()
    used = sum(lengths)
    out = scale * weight.to(wide)[ids[..., :used]]
    if padding_idx is not None:
        out = torch.where(ids[..., :used, None] == padding_idx % len(weight), out.detach(), out)
    if position_table is not None:
        if positions is None:
            counted = [position for length in lengths for position in range(length)]
            positions = torch.tensor(counted, dtype=torch.int64, device=ids.device)
        else:
            positions = positions.expand(ids.shape)[..., :used]
        out = out + position_table.to(wide)[positions]
    out = torch.nn.functional.pad(out, (0, 0, 0, ids.shape[-1] - used))
    return dropout(out, dropout_p, keep).to(out_dtype or weight.dtype)


def _head_norm(heads: Tensor, norm: Any) -> Tensor:
    """`norm` is None, an `ff.Norm` or a callable."""
    if not hasattr(norm, "weight_offset"):
        return heads if norm is None else norm(heads)
    centred = heads if norm.rms else heads - heads.mean(-1, keepdim=True)
    normed = centred / (centred.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    if norm.weight is not None:
        normed = normed * (norm.weight.to(heads.dtype) + norm.weight_offset)
    return normed if norm.bias is None else normed + norm.bias


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, q_norm: Any = None, k_norm: Any = None
) -> tuple[Tensor, Tensor]:
    wide, pairs = torch.promote_types(q.dtype, torch.float32), cos.shape[-1]
    cos, sin = (table.to(wide).unsqueeze(-3 if q.dim() == 4 else -2) for table in (cos, sin))
    first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)

    def turned(heads: Tensor, norm: Any) -> Tensor:
        normed = _head_norm(heads.to(wide), norm)
        x, y, out = normed[..., first], normed[..., second], normed.clone()
        out[..., first], out[..., second] = x * cos - y * sin, x * sin + y * cos
        return out.to(heads.dtype)

    return turned(q, q_norm), turned(k, k_norm)
