"""Reading padding, causality, a window and packed documents out of a dense attention mask.

The kernels skip what these hide, and cannot skip what a dense mask hides. A guess counts only if it rebuilds the mask
exactly, so it does not matter who made the mask, or how. Reading waits for the GPU, once for all the layers.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fusedformer._torch_compat import assert_on_device, edit_count
from fusedformer.ops.support.backends import can_read_values

_SHORTEST_WORTH_A_WAIT = 512  # queries, where each layer would have to wait for the GPU
_readings = WeakIdKeyDictionary()


class Documents(NamedTuple):
    """Sequences that lie end to end in the flattened batch, as flash attention takes them."""

    query_offsets: Tensor
    key_offsets: Tensor
    longest: int


def read_once(tensor: Tensor, context: Any, read: Callable[[], Any]) -> Any:
    """`read()`, which is kept until `tensor` is changed in place or the `context` differs."""
    stamp = edit_count(tensor)
    known = _readings.get(tensor)
    if known is None or known[0] != (stamp, context) or (stamp is None and not torch.equal(tensor, known[1])):
        with torch.inference_mode(False), torch.no_grad():  # what is kept may later be saved for backward
            known = _readings[tensor] = (stamp, context), tensor.clone() if stamp is None else None, read()
    return known[2]


def documents_in(keywords: dict[str, Any], query_total: int, key_total: int) -> Documents | None:
    """What `cu_seq_lens_q` and `cu_seq_lens_k` say. If they agree, both offsets are one tensor."""
    queries, keys = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if queries is None and keys is None:
        return None
    if not (isinstance(queries, Tensor) and isinstance(keys, Tensor) and queries.shape == keys.shape):
        raise ValueError("attention: cu_seq_lens_q and cu_seq_lens_k must be two tensors of one length")
    if not can_read_values(queries):
        if query_total == key_total:
            assert_on_device((queries == keys).all(), "cu_seq_lens_q and cu_seq_lens_k differ")
        offsets, longest = queries.int(), keywords.get("max_length_q")
        return Documents(offsets, offsets if query_total == key_total else keys.int(), longest or query_total)
    query_list, key_list = read_once(queries, None, queries.tolist), read_once(keys, None, keys.tolist)
    for name, values, total in (("cu_seq_lens_q", query_list, query_total), ("cu_seq_lens_k", key_list, key_total)):
        if values[:1] != [0] or values[-1] > total or sorted(values) != values:
            raise ValueError(f"attention: {name} must rise from 0 to at most the {total} tokens, but is {values}")
    offsets = queries.int()
    longest = max((end - start for start, end in itertools.pairwise(query_list)), default=0)
    return Documents(offsets, offsets if query_list == key_list else keys.int(), longest)


def within_documents(mask: Tensor | None, documents: Documents, shape: tuple[int, int, int]) -> Tensor:
    """`mask`, hiding the other documents' keys too."""
    batch, query_count, key_count = shape
    queries = _owners(documents.query_offsets, batch, query_count)
    keys = _owners(documents.key_offsets, batch, key_count)
    same = (queries[:, :, None] == keys[:, None, :]).unsqueeze(1)
    if mask is None or mask.dtype == torch.bool:
        return same if mask is None else mask & same
    return torch.where(same, mask, torch.finfo(mask.dtype).min)


def _owners(offsets: Tensor, batch: int, length: int) -> Tensor:
    """Each token's document, [batch, length]."""
    tokens = torch.arange(batch * length, device=offsets.device, dtype=offsets.dtype)
    return torch.bucketize(tokens, offsets, right=True).view(batch, length)


def structure_of(
    mask: Tensor, documents: Documents | None, shape: tuple[int, int, int], finite: bool
) -> dict[str, Any] | None:
    """Options of `attention` that mean the same as `mask` within `documents`, or None if there are none.

    Packed documents come as `cu_seqlens` and `max_seqlen`. `finite` says that the stock code hides keys with a finite
    score, so that a query which sees none takes the mean of all values, where we would give zeros.
    """
    batch, query_count, key_count = shape
    if mask.dim() != 4 or mask.shape[0] not in (1, batch) or (mask.shape[1], mask.shape[3]) != (1, key_count):
        return None
    if mask.shape[2] == 1 and mask.dtype == torch.bool and documents is None and not finite:
        return {"key_mask": mask[:, 0, 0].expand(batch, key_count)}
    if mask.shape[2] not in (1, query_count) or mask.requires_grad or 0 in shape or not can_read_values(mask):
        return None
    if mask.is_cuda and (query_count == 1 or (mask.is_inference() and query_count < _SHORTEST_WORTH_A_WAIT)):
        return None

    def read() -> dict[str, Any] | None:
        whole = mask if documents is None else within_documents(mask, documents, shape)
        visible = whole if whole.dtype == torch.bool else whole == 0
        if whole.dtype != torch.bool and not (visible | (whole <= torch.finfo(whole.dtype).min)).all():
            return None
        if finite and not visible.any(-1).all():
            return None
        visible = visible[:, 0].expand(shape)
        return next(
            (options for options, guess in _guesses(visible) if torch.equal(guess.expand(shape), visible)), None
        )

    offsets = () if documents is None else [read_once(x, None, x.tolist) for x in documents[:2]]
    return read_once(mask, (shape, finite, offsets), read)


def _guesses(visible: Tensor) -> Iterator[tuple[dict[str, Any], Tensor]]:
    """(options, the mask that they mean), the commonest first."""
    _, query_count, key_count = visible.shape
    keys, shift = visible.any(1), key_count - query_count
    padded = keys[:, None, :].expand_as(visible)
    yield {"key_mask": keys}, padded
    padding = {} if keys.all() else {"key_mask": keys}
    causal = True if shift == 0 else "bottom_right"
    yield padding | {"causal": causal}, padded.tril(shift)
    if shift:
        yield padding | {"causal": "top_left"}, padded.tril()
    backward = _reach(visible, shift)
    forward = _reach(visible.flip(1, 2), 0)
    if shift == 0 or forward == 0:
        window = {"causal": causal if forward == 0 else False, "window": (backward, forward)}
        yield padding | window, padded.tril(shift + forward).triu(shift - backward)
    if shift == 0 and not padding:
        starts = F.pad(~visible.diagonal(-1, 1, 2), (1, 0), value=True)  # a token that cannot see the one before
        owners = starts.cumsum(1)
        same = owners[:, :, None] == owners[:, None, :]
        offsets = F.pad(starts.flatten(), (0, 1), value=True).nonzero().flatten().int()
        longest = int(offsets.diff().max())
        packed = {"cu_seqlens": offsets, "max_seqlen": longest, "causal": forward == 0}
        if backward < longest - 1 or 0 < forward < longest - 1:
            packed["window"] = backward, forward
        yield packed, same.tril(forward).triu(-backward)


def _reach(visible: Tensor, shift: int) -> int:
    """How far before its own position, which is its row plus `shift`, any query sees."""
    sees, first = visible.max(-1)
    positions = torch.arange(shift, shift + visible.shape[1], device=visible.device)
    return max(0, int(((positions - first) * sees).amax()))
