"""What only the torch path has: second derivatives, blocks of queries on the CPU, and buckets of packed sequences."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import fusedformer as ff
from fusedformer.ops.torch_path.attention import blockwise, padded
from tests.helpers import OpCalls, assert_matches_reference, bytes_in, randn, saved_for_backward
from tests.ops.inputs import attention_inputs, random_mask, varlen_inputs

cpu_randn = functools.partial(randn, device="cpu")
OPTIONS = {
    "plain": lambda length: {},
    "causal": lambda length: {"causal": True},
    "window": lambda length: {"window": (9, 2)},
    "causal with a key mask": lambda length: {"causal": True, "key_mask": random_mask(1, length, device="cpu")},
    "bias": lambda length: {"bias": cpu_randn(length)},
    "position bias and sinks": lambda length: {"position_bias": cpu_randn(2, 7), "sinks": cpu_randn(2)},
    "soft cap": lambda length: {"softcap": 2.0, "return_lse": True},
}


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes every call a long one."""
    monkeypatch.setattr(padded, "_MOST_SCORES_AT_ONCE", 0)
    monkeypatch.setattr(blockwise, "_BLOCK_ROWS", 16)


def inputs_for(option, length):
    return attention_inputs(length, length, heads=(2, 1), device="cpu") | OPTIONS[option](length)


def gradient_of_a_gradient_penalty(op, inputs):
    leaves = [x for x in inputs.values() if isinstance(x, torch.Tensor) and x.requires_grad]
    loss = tree_leaves(op(**inputs))[0].sum()
    penalty = sum(gradient.square().sum() for gradient in torch.autograd.grad(loss, leaves, create_graph=True))
    return torch.autograd.grad(loss + penalty, leaves)


@pytest.mark.parametrize("length", [10, 40], ids=["formula", "fused op"])
@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("option", OPTIONS)
def test_second_derivatives(option, in_blocks, length, request):
    if in_blocks:
        request.getfixturevalue("small_blocks")
    inputs = inputs_for(option, length)
    ours, expected = (gradient_of_a_gradient_penalty(op, inputs) for op in (ff.attention, ff.reference.attention))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("lengths", [[5, 0, 40], [40]], ids=str)
def test_second_derivatives_of_packed_sequences(lengths):
    inputs = varlen_inputs(lengths, device="cpu") | {"causal": True}
    ops = ff.varlen_attention, ff.reference.varlen_attention
    torch.testing.assert_close(*(gradient_of_a_gradient_penalty(op, inputs) for op in ops), atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("option", OPTIONS)
def test_blocks_give_the_reference_s_result(option):
    assert_matches_reference("attention", inputs_for(option, 50))


@pytest.mark.usefixtures("small_blocks")
def test_blocks_of_packed_sequences_aligned_bottom_right():
    inputs = varlen_inputs([50, 45, 3], [48, 55, 9], device="cpu")
    assert_matches_reference("varlen_attention", inputs, causal="bottom_right", window=(20, 0))


@pytest.mark.usefixtures("small_blocks")
def test_blocks_draw_the_same_dropout_mask_in_backward():
    q, k, _ = attention_inputs(50, 50, device="cpu").values()
    v = torch.eye(50)[None, None].requires_grad_()
    weights = ff.attention(q, k, v, dropout_p=0.25)
    weights.sum().backward()
    assert 0.2 < (weights == 0).float().mean() < 0.3
    assert not torch.equal(weights[0, 0, :16] == 0, weights[0, 0, 16:32] == 0)
    torch.testing.assert_close(v.grad[0, 0, :, 0], weights[0, 0].sum(0))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("option", ["window", "causal with a key mask", "bias", "soft cap", "dropout", "packed"])
def test_long_calls_never_hold_all_the_scores(option):
    length = 2100
    if option == "packed":
        op, inputs = ff.varlen_attention, varlen_inputs([length, 3], device="cpu") | {"causal": True}
    else:
        op, inputs = ff.attention, attention_inputs(length, length, device="cpu")
        inputs |= {"dropout_p": 0.1} if option == "dropout" else OPTIONS[option](length)
    with LargestTensor() as largest:
        with saved_for_backward() as saved:
            out = tree_leaves(op(**inputs))[0]
        out.sum().backward()
    assert largest.elements < length**2 / 10
    assert bytes_in(saved) < 8 * inputs["q"].nbytes


def test_a_window_s_work_grows_linearly():
    def flops(length):
        with FlopCounterMode(display=False) as counter:
            ff.attention(**attention_inputs(length, length, device="cpu"), window=(64, 0), softcap=5.0)
        return counter.get_total_flops()

    assert 0 < flops(4608) < 2.1 * flops(2304)


def test_packed_sequences_need_memory_for_the_sum_of_their_squared_lengths():
    lengths = [8] * 500 + [512]
    inputs = varlen_inputs(lengths, sizes=(4, 4), device="cpu")
    with saved_for_backward() as saved:
        ff.varlen_attention(**inputs, dropout_p=0.1)
    assert bytes_in(saved) < 8 * 4 * sum(length**2 for length in lengths)


def test_packed_sequences_take_no_loop_over_the_batch():
    def op_count(repeats):
        inputs = varlen_inputs([3, 17, 40, 100] * repeats, sizes=(4, 4), device="cpu")
        with OpCalls() as calls:
            ff.varlen_attention(**inputs, causal=True).sum().backward()
        return len(calls.calls)

    assert op_count(200) < 2 * op_count(40)


def test_several_buckets_give_the_reference_s_result():
    inputs = varlen_inputs([3, 0, 100, 30] * 6, [90, 4, 7, 0] * 6, heads=(8, 2), unused=2, device="cpu")
    assert_matches_reference("varlen_attention", inputs, causal="bottom_right", return_lse=True)


def test_buckets_follow_offsets_that_change_in_place_and_outlive_inference_mode():
    inputs = varlen_inputs([3, 9, 2], device="cpu")
    with torch.inference_mode():
        ff.varlen_attention(**inputs)
    assert_matches_reference("varlen_attention", inputs)
    inputs["cu_seqlens_q"][1] = 8
    assert_matches_reference("varlen_attention", inputs)
