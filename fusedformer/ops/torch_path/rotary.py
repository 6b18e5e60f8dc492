"""The torch path of RoPE."""

import torch
from torch import Tensor

from fusedformer.ops.support.precision import at_least_fp32, cast


def torch_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Return each feature times its cosine, plus its partner times a signed sine."""
    pairs = cos.shape[-1]
    head_size = q.shape[-1]
    head_axis = -3 if q.dim() == 4 else -2
    side_axis = -1 if interleaved else -2
    cos = cast(cos, at_least_fp32(q.dtype)).unsqueeze(head_axis)
    sin = cast(sin, at_least_fp32(q.dtype)).unsqueeze(head_axis)
    cos = torch.stack((cos, cos), side_axis).flatten(-2)
    sin = torch.stack((-sin, sin), side_axis).flatten(-2)

    def rotate(heads: Tensor) -> Tensor:
        partners = heads.unflatten(-1, (pairs, 2)).flip(-1).flatten(-2) if interleaved else heads.roll(pairs, -1)
        return cast(torch.addcmul(heads * cos, partners, sin), heads.dtype)

    def rotate_leading_features(heads: Tensor) -> Tensor:
        leading, rest = heads.split([2 * pairs, head_size - 2 * pairs], -1)
        return torch.cat([rotate(leading), rest], -1)

    if 2 * pairs == head_size:
        return rotate(q), rotate(k)
    return rotate_leading_features(q), rotate_leading_features(k)
