"""Inside the blocks, the calls at which torch's attention kernels are the faster go to them."""

import contextlib
import functools

import pytest
import torch

import fusedformer as ff
from fusedformer.ops.blocks import AttentionBatch
from tests.helpers import OpCalls, randn
from tests.ops import blocks
from tests.ops.attn.test_drop_in import deterministic_algorithms
from tests.ops.inputs import offsets_of, random_mask


def packed(*lengths):
    return {"cu_seqlens": offsets_of(lengths), "max_seqlen": max(lengths)}


@pytest.mark.gpu(arithmetic=False)
@pytest.mark.parametrize(
    ("tokens", "dtype", "options", "scope", "runs_ours"),
    [
        ((1, 256), torch.bfloat16, {"causal": True}, contextlib.nullcontext, False),
        ((600,), torch.bfloat16, {"causal": True}, contextlib.nullcontext, False),
        ((16,), torch.float32, {}, contextlib.nullcontext, False),
        ((1, 128), torch.bfloat16, {}, contextlib.nullcontext, True),
        ((512,), torch.bfloat16, {}, contextlib.nullcontext, True),
        ((600,), torch.bfloat16, {"window": (8, 8)}, contextlib.nullcontext, True),
        ((600,), torch.bfloat16, {"softcap": 5.0}, contextlib.nullcontext, True),
        ((16,), torch.float32, {"attention_dropout_p": 0.1}, contextlib.nullcontext, True),
        ((600,), torch.bfloat16, {}, lambda: ff.backend("kernels"), True),
        ((600,), torch.bfloat16, {}, deterministic_algorithms, True),
    ],
    ids=["long", "packed", "fp32", "short", "short packed", "window", "softcap", "dropout", "forced", "deterministic"],
)
def test_who_runs_a_block_s_attention(monkeypatch, tokens, dtype, options, scope, runs_ours):
    monkeypatch.setattr("fusedformer.kernels.launching.launch.run_kernel", lambda *_: None)  # spares compiling them
    inputs = blocks.attention_inputs(dtype, tokens) | (packed(*tokens) if len(tokens) == 1 else {})
    with scope(), torch.no_grad(), OpCalls() as calls:
        blocks.attention_block(**inputs, **options, num_heads=2)
    attention_ops = {op.namespace for op, _ in calls.calls if "attention" in op.__name__}
    assert attention_ops == {"fusedformer" if runs_ours else "aten"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "dtype", "kv_heads", "causal"),
    [([3, 0, 5], torch.float32, 2, False), ([4, 2], torch.float32, 2, True), ([2, 513], torch.bfloat16, 1, True)],
)
def test_packed_heads_on_torch_s_kernels_give_zeros_in_unused_rows(lengths, dtype, kv_heads, causal):
    options = packed(*lengths)
    rows = sum(lengths) + 3
    inputs = {name: randn(rows, 2 if name == "q" else kv_heads, 8, dtype=dtype) for name in "qkv"}
    sizes = [options["cu_seqlens"]] * 2 + [options["max_seqlen"]] * 2

    def ours(q, k, v):
        with OpCalls() as calls:
            out = AttentionBatch(**options, causal=causal).attention(q, k, v, scale=0.5)
        assert not calls.ours()
        return out

    def reference(q, k, v):
        return ff.reference.varlen_attention(q, k, v, *sizes, causal=causal, scale=0.5)

    ff.testing.assert_accurate(ours, reference, inputs)


@pytest.mark.gpu
def test_an_fp32_block_on_torch_s_kernel_honours_the_key_mask():
    inputs = blocks.attention_inputs(torch.float32)
    key_mask = random_mask(2, 5)
    key_mask[1] = False
    ours, reference = (
        functools.partial(blocks.call, block, num_heads=2, key_mask=key_mask)
        for block in (ff.attention_block, ff.reference.attention_block)
    )
    ff.testing.assert_accurate(ours, reference, inputs)
