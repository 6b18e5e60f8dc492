"""The embedding and rotary positions as their formulas state them, with the signatures of the fused ones."""

from collections.abc import Callable

import torch
from torch import Tensor

from fusedformer.reference.arguments import Norm
from fusedformer.reference.ops import dropout

HeadNorm = Norm | Callable[[Tensor], Tensor] | None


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


def _head_norm(heads: Tensor, norm: HeadNorm) -> Tensor:
    if norm is None:
        return heads
    if not isinstance(norm, Norm):
        return norm(heads)
    centred = heads if norm.rms else heads - heads.mean(-1, keepdim=True)
    normed = centred / (centred.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    if norm.weight is not None:
        normed = normed * (norm.weight.to(heads.dtype) + norm.weight_offset)
    return normed if norm.bias is None else normed + norm.bias


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    q_norm: HeadNorm = None,
    k_norm: HeadNorm = None,
) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    pairs = cos.shape[-1]
    cos, sin = (table.to(wide).unsqueeze(-3 if q.dim() == 4 else -2) for table in (cos, sin))
    if interleaved:
        first = slice(0, 2 * pairs, 2)
        second = slice(1, 2 * pairs, 2)
    else:
        first = slice(0, pairs)
        second = slice(pairs, 2 * pairs)

    def rotated(heads: Tensor, norm: HeadNorm) -> Tensor:
        normed = _head_norm(heads.to(wide), norm)
        x = normed[..., first]
        y = normed[..., second]
        out = normed.clone()
        out[..., first] = x * cos - y * sin
        out[..., second] = x * sin + y * cos
        return out.to(heads.dtype)

    return rotated(q, q_norm), rotated(k, k_norm)
