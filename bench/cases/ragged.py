"""Self-attention on many short sequences of uneven lengths, forward and backward.

Each contender gets its inputs, and leaves its outputs, in its own layout: nobody pays for padding or unpacking.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils.rnn import pad_sequence

import fusedformer as ff
from bench import agreement, sentences
from bench.case import OURS, Case, Contender, Function, Setting, Trial, forward_backward
from bench.peers import require_no_dropout, sdpa_backends

HEADS = 8
HEAD_SIZE = 64


class _Batch:
    """Lengths in random order, but for the longest, which comes first and is the one that is compared."""

    def __init__(self, setting: Setting, count: int, rate: float) -> None:
        lengths = sentences.log_normal_lengths(count, sentences.NEWS_LENGTHS, torch.Generator().manual_seed(0))
        self.lengths = lengths.roll(-int(lengths.argmax())).tolist()
        self.longest = self.lengths[0]
        self.setting = setting
        self.rate = rate
        self.offsets = torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32, device=setting.device)
        self.sizes = self.offsets, self.offsets, self.longest, self.longest

    def packed(self, functions: Mapping[str, Function]) -> dict[str, Contender]:
        def longest_only(results: list[Tensor]) -> list[Tensor]:
            return [result[: self.longest] for result in results]

        contenders = forward_backward(functions, lambda: [self._rows() for _ in "qkv"], lambda: [self._upstream()])
        return {name: partial(_compared_by, longest_only, contender) for name, contender in contenders.items()}

    def bucketed(self, sdpas: Mapping[str, Callable[..., Tensor]], count: int) -> dict[str, Contender]:
        """A call of SDPA for each of `count` equally large groups of like lengths."""
        lengths, order = torch.tensor(self.lengths).sort(descending=True, stable=True)
        masks = [(torch.arange(int(x[0])) < x.view(-1, 1, 1, 1)).to(self.setting.device) for x in lengths.chunk(count)]

        def in_buckets(rows: Tensor) -> list[Tensor]:
            sequences = rows.detach().split(self.lengths)
            groups = ([sequences[index] for index in members] for members in order.chunk(count))
            return [pad_sequence(group, batch_first=True).transpose(1, 2) for group in groups]

        def inputs() -> list[Tensor]:
            buckets = zip(*(in_buckets(self._rows()) for _ in "qkv"), strict=True)
            return [tensor.requires_grad_() for bucket in buckets for tensor in bucket]

        def attend(sdpa: Callable[..., Tensor], *qkv: Tensor) -> list[Tensor]:
            return [sdpa(*qkv[3 * index : 3 * index + 3], mask, self.rate) for index, mask in enumerate(masks)]

        def longest_only(results: list[Tensor]) -> list[Tensor]:
            return [result[0].transpose(0, 1) for result in (results[0], *results[len(masks) :][:3])]

        functions = {name: partial(attend, sdpa) for name, sdpa in sdpas.items()}
        contenders = forward_backward(functions, inputs, lambda: in_buckets(self._upstream()))
        layout = f"in {count} buckets" if count > 1 else "padded"
        return {f"{name}, {layout}": partial(_compared_by, longest_only, each) for name, each in contenders.items()}

    def _rows(self) -> Tensor:
        return self.setting.randn(sum(self.lengths), HEADS, HEAD_SIZE)

    def _upstream(self) -> Tensor:
        torch.manual_seed(1)
        return self._rows().detach()

    def by_jagged_sdpa(self, *packed: Tensor) -> Tensor:
        bounds = {"min_seqlen": min(self.lengths), "max_seqlen": self.longest}
        q, k, v = (torch.nested.nested_tensor_from_jagged(x, self.offsets, **bounds).transpose(1, 2) for x in packed)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=self.rate).transpose(1, 2).values()

    def by_varlen_attn(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor | Sequence[Tensor]:
        from torch.nn.attention.varlen import varlen_attn

        require_no_dropout(self.rate)
        return varlen_attn(q, k, v, *self.sizes)

    def by_torchs_flash(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.ops.aten._flash_attention_forward(q, k, v, *self.sizes, self.rate, False, False)[0]

    def by_flash_attn(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        from flash_attn import flash_attn_varlen_func

        return flash_attn_varlen_func(q, k, v, *self.sizes, dropout_p=self.rate)

    def by_flex(self, *packed: Tensor) -> Tensor:
        require_no_dropout(self.rate)
        return self._flex(*(x[None].transpose(1, 2) for x in packed)).transpose(1, 2).squeeze(0)

    @functools.cached_property
    def _flex(self) -> Callable[..., Any]:
        owner = torch.repeat_interleave(self.offsets.diff())
        rows = sum(self.lengths)
        blocks = create_block_mask(lambda b, h, i, j: owner[i] == owner[j], None, None, rows, rows, self.setting.device)
        return partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)


def _compared_by(part: Callable[[list[Tensor]], list[Tensor]], contender: Contender) -> Trial:
    trial = contender()
    return trial._replace(results=lambda: part(list(trial.results())))


def _case(setting: Setting, count: int, rate: float) -> Case:
    batch = _Batch(setting, count, rate)
    sdpas = sdpa_backends(setting, masked=True)
    packed: dict[str, Function] = {"SDPA jagged": batch.by_jagged_sdpa}
    if setting.on_gpu:
        packed |= {"varlen_attn": batch.by_varlen_attn, "torch's flash varlen": batch.by_torchs_flash}
        packed |= {"flash-attn": batch.by_flash_attn, "FlexAttention": batch.by_flex}
    return Case(
        f"ragged attention/{count} sequences/dropout {rate}",
        batch.packed({OURS: lambda q, k, v: ff.varlen_attention(q, k, v, *batch.sizes, dropout_p=rate)}),
        batch.bucketed(sdpas, 8)
        | batch.bucketed({"SDPA": F.scaled_dot_product_attention}, 1)
        | batch.packed({} if setting.quick else packed),
        flops=14 * HEADS * HEAD_SIZE * sum(length**2 for length in batch.lengths),
        bytes=11 * sum(batch.lengths) * HEADS * HEAD_SIZE * setting.dtype.itemsize,
        error=agreement.with_dropout(rate),
        tolerance=0.1 if rate else 0.05,  # one sequence's magnitude varies by a few percent with the mask
        graphable=True,
    )


def cases(setting: Setting) -> Iterator[Case]:
    for count, rate in setting.pick(
        gpu=[(900, 0.0), (900, 0.1), (128, 0.1)], cpu=[(64, 0.0), (64, 0.1)], quick=[(2, 0.0)]
    ):
        yield _case(setting, count, rate)
