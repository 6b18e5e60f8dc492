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


@pytest.fixture
def any_work_repays(monkeypatch):
    """So that small examples leave the fused block."""
    monkeypatch.setattr("fusedformer.ops.attn.routes._MOST_WORK_IN_A_BLOCK", 0)
    monkeypatch.setattr("fusedformer.ops.attn.routes._MOST_FP32_WORK_IN_A_BLOCK", 0)


def who_runs_attention(monkeypatch, inputs):
    monkeypatch.setattr("fusedformer.kernels.launching.launch.run_kernel", lambda *_: None)  # spares compiling them
    with torch.no_grad(), OpCalls() as calls:
        blocks.attention_block(**inputs, num_heads=2)
    (namespace,) = {op.namespace for op, _ in calls.calls if "attention" in op.__name__}
    return namespace


@pytest.mark.gpu(arithmetic=False)
@pytest.mark.parametrize(
    ("dtype", "length", "namespace"),
    [
        (torch.bfloat16, 8192, "fusedformer"),
        (torch.bfloat16, 16384, "aten"),
        (torch.float32, 1024, "fusedformer"),
        (torch.float32, 2048, "aten"),
    ],
)
def test_a_block_stays_fused_unless_its_attention_is_much_work(monkeypatch, dtype, length, namespace):
    assert who_runs_attention(monkeypatch, blocks.attention_inputs(dtype, (1, length))) == namespace


@pytest.mark.gpu(arithmetic=False)
@pytest.mark.usefixtures("any_work_repays")
@pytest.mark.parametrize(
    ("tokens", "dtype", "options", "scope", "runs_ours"),
    [
        ((1, 600), torch.bfloat16, {"causal": True}, contextlib.nullcontext, False),
        ((600,), torch.bfloat16, {"causal": True}, contextlib.nullcontext, False),
        ((16,), torch.float32, {}, contextlib.nullcontext, False),
        ((1, 512), torch.bfloat16, {}, contextlib.nullcontext, True),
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
    inputs = blocks.attention_inputs(dtype, tokens) | (packed(*tokens) if len(tokens) == 1 else {})
    with scope():
        assert who_runs_attention(monkeypatch, inputs | options) == ("fusedformer" if runs_ours else "aten")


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
@pytest.mark.usefixtures("any_work_repays")
def test_an_fp32_block_on_torch_s_kernel_honours_the_key_mask():
    inputs = blocks.attention_inputs(torch.float32)
    key_mask = random_mask(2, 5)
    key_mask[1] = False
    ours, reference = (
        functools.partial(blocks.call, block, num_heads=2, key_mask=key_mask)
        for block in (ff.attention_block, ff.reference.attention_block)
    )
    ff.testing.assert_accurate(ours, reference, inputs)
