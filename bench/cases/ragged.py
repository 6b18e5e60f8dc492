"""Self-attention on many short sequences of uneven lengths, forward and backward.

Each contender gets its input in its own layout, so nobody pays for padding or unpacking.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils.rnn import pad_sequence

import fusedformer as ff
from bench.attention_peers import require_no_dropout, sdpa_backends
from bench.case import OURS, Case, Setting, Step, forward_backward

HEADS, SIZE = 8, 64
MEAN_LENGTH, SIGMA = 28, 0.6


class _Batch:
    """Log-normal lengths in random order, but for the longest, which comes first and is the one that is compared."""

    def __init__(self, setting: Setting, count: int, rate: float) -> None:
        logs = torch.randn(count, generator=torch.Generator().manual_seed(0)) * SIGMA - SIGMA**2 / 2
        lengths = (MEAN_LENGTH * logs.exp()).round().clamp(min=1).int()
        self.lengths = lengths.roll(-int(lengths.argmax())).tolist()
        self.longest, self.setting, self.rate = self.lengths[0], setting, rate
        self.offsets = torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32, device=setting.device)
        self.sizes = self.offsets, self.offsets, self.longest, self.longest

    def packed_inputs(self) -> list[Tensor]:
        return [self.setting.randn(sum(self.lengths), HEADS, SIZE) for _ in "qkv"]

    def bucketed_inputs(self, buckets: int) -> list[Tensor]:
        """q, k, v and a key mask for each of a few equally large groups of like lengths."""
        sequences = [tensor.detach().split(self.lengths) for tensor in self.packed_inputs()]
        lengths, order = torch.tensor(self.lengths).sort(descending=True, stable=True)
        inputs = []
        for sizes, members in zip(lengths.chunk(buckets), order.chunk(buckets), strict=True):
            padded = (pad_sequence([rows[index] for index in members], batch_first=True) for rows in sequences)
            inputs += [tensor.transpose(1, 2).requires_grad_() for tensor in padded]
            inputs.append((torch.arange(int(sizes[0])) < sizes.view(-1, 1, 1, 1)).to(self.setting.device))
        return inputs

    def by_padding(self, sdpa: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        outs = [sdpa(*inputs[first : first + 4], self.rate) for first in range(0, len(inputs), 4)]
        rows = [out.transpose(1, 2).flatten(0, 1) for out in outs]
        return torch.cat(rows) if len(rows) > 1 else rows[0]

    def by_jagged_sdpa(self, *packed: Tensor) -> Tensor:
        bounds = {"min_seqlen": min(self.lengths), "max_seqlen": self.longest}
        q, k, v = (torch.nested.nested_tensor_from_jagged(x, self.offsets, **bounds).transpose(1, 2) for x in packed)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=self.rate).transpose(1, 2).values()

    def by_varlen_attn(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        from torch.nn.attention.varlen import varlen_attn

        require_no_dropout(self.rate)
        return varlen_attn(q, k, v, *self.sizes)

    def by_flash(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.ops.aten._flash_attention_forward(q, k, v, *self.sizes, self.rate, False, False)[0]

    def by_flex(self, *packed: Tensor) -> Tensor:
        require_no_dropout(self.rate)
        return self._flex(*(x[None].transpose(1, 2) for x in packed)).transpose(1, 2).squeeze(0)

    @functools.cached_property
    def _flex(self) -> Callable[..., Any]:
        owner, rows = torch.repeat_interleave(self.offsets.diff()), sum(self.lengths)
        blocks = create_block_mask(lambda b, h, i, j: owner[i] == owner[j], None, None, rows, rows, self.setting.device)
        return partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)

    def first_sequence(self, prepare: Callable[[], Step]) -> Step:
        step = prepare()
        return lambda: step()[: self.longest]


def _case(setting: Setting, count: int, rate: float) -> Case:
    batch = _Batch(setting, count, rate)
    packed: dict[str, Any] = {
        OURS: lambda q, k, v: ff.varlen_attention(q, k, v, *batch.sizes, dropout_p=rate),
        "SDPA jagged": batch.by_jagged_sdpa,
    }
    if setting.on_gpu:
        packed |= {"varlen_attn": batch.by_varlen_attn, "aten flash varlen": batch.by_flash}
        packed |= {} if setting.quick else {"FlexAttention": batch.by_flex}
    contenders = forward_backward(packed, batch.packed_inputs)
    for layout, buckets in ("padded", 1), ("in 8 buckets", 8):
        peers = {f"{name}, {layout}": partial(batch.by_padding, sdpa) for name, sdpa in sdpa_backends(setting).items()}
        contenders |= forward_backward(peers, partial(batch.bucketed_inputs, buckets))
    return Case(
        f"attention/ragged/{count} sequences/dropout {rate}",
        {name: partial(batch.first_sequence, prepare) for name, prepare in contenders.items()},
        target=2.0 if setting.on_gpu else None,
        flops=14 * HEADS * SIZE * sum(length**2 for length in batch.lengths),
        bytes=11 * math.prod([sum(batch.lengths), HEADS, SIZE, setting.dtype.itemsize]),
        random=rate > 0,
        graphable=True,
    )


def cases(setting: Setting) -> Iterator[Case]:
    for count, rate in itertools.product(setting.pick(gpu=(900, 128), cpu=(64,), quick=(8,)), (0.0, 0.1)):
        yield _case(setting, count, rate)
