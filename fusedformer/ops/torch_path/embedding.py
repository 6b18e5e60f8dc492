"""The torch path of the embedding."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.calls import EmbedOptions
from fusedformer.ops.dropout import torch_dropout
from fusedformer.ops.support.precision import cast


class Located(NamedTuple):
    """What the kernel works out for itself. Tokens past the last offset read row 0, and are not `live`."""

    ids: Tensor
    positions: Tensor | None
    live: Tensor | None


def locate(ids: Tensor, positions: Tensor | None, cu_seqlens: Tensor | None, has_positions: bool) -> Located:
    if cu_seqlens is None:
        if has_positions and positions is None:
            positions = torch.arange(ids.shape[-1], device=ids.device)
        return Located(ids, positions, None)
    index = torch.arange(ids.shape[0], device=ids.device)
    live = index < cu_seqlens[-1]
    if has_positions and positions is None:
        positions = index - cu_seqlens[torch.bucketize(index, cu_seqlens[1:].contiguous(), right=True)]
    return Located(ids * live, None if positions is None else positions * live, live)


def torch_embed(tokens: Located, weight: Tensor, position_table: Tensor | None, options: EmbedOptions) -> Tensor:
    out = F.embedding(tokens.ids, weight, options.padding_idx)
    if position_table is not None and tokens.positions is not None:
        out = torch.add(F.embedding(tokens.positions, position_table), out, alpha=options.scale)
    elif options.scale != 1:
        out = out * options.scale
    if tokens.live is not None:
        out = torch.where(tokens.live[:, None], out, 0)
    return cast(torch_dropout(out, options.dropout_p), options.out_dtype)
