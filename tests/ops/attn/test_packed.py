import math

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.attn.interface import Inputs, Options
from fusedformer.ops.attn.function import attend
from fusedformer.testing.memory_checks import KernelFault
from tests.helpers import OpCalls, all_pairs, assert_matches_reference, describe, names, randn, subsets, train_only
from tests.ops.dropout_masks import assert_matches_with_mask, varlen_mask
from tests.ops.inputs import filled, offsets_of, per_head_inputs, varlen_inputs

BATCHES = {
    "short": ([5, 0, 32, 1, 17], [9, 4, 31, 0, 2]),
    "medium": ([33, 7, 64], [12, 63, 40]),
    "a few long": ([130, 3, 7, 0, 20, 9, 1], [66, 140, 2, 8, 0, 5, 3]),
    "long": ([130, 3, 70], [66, 140, 20]),
}
SETTINGS = all_pairs(
    batch=list(BATCHES),
    kind=["self", "causal self", "cross", "top_left", "bottom_right"],
    dtype=[torch.float16, torch.bfloat16, torch.float32],
    heads=[(2, 2), (2, 1)],
    sizes=[(32, 32), (24, 40)],
    unused=[0, 45],
    window=[None, (9, 4)],
    radius=[None, 3, 50],
    sinks=[False, True],
    softcap=[None, 1.5],
    dropout_p=[0.0, 0.25],
    return_lse=[False, True],
)


@pytest.mark.parametrize("setting", SETTINGS, ids=describe)
def test_every_pair_of_options(backend, setting):
    options = dict(setting)
    (queries, keys), kind = BATCHES[options.pop("batch")], options.pop("kind")
    shapes = {name: options.pop(name) for name in ("dtype", "heads", "sizes", "unused")}
    inputs = varlen_inputs(queries, None if kind.endswith("self") else keys, **shapes)
    options["causal"] = {"self": False, "causal self": True, "cross": False}.get(kind, kind)
    if kind == "cross":
        options["window"] = None
    keep = None
    if options["dropout_p"]:
        keep = varlen_mask(**{name: inputs[name] for name in inputs.keys() - {"v"}}, rate=options["dropout_p"])
    inputs |= per_head_inputs(inputs["q"], options.pop("radius"), options.pop("sinks"))
    assert_matches_with_mask("varlen_attention", inputs, keep, **options)


@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        ([0, 1, 31, 32, 33, 63, 64, 65], None),
        ([127, 0, 128, 129, 0], None),
        ([65, 65, 65, 65, 65], None),
        ([1, 200, 0, 1, 100], [200, 1, 100, 65, 0]),
        ([2, 256, 3, 257, *[1] * 6], None),
        ([0, 0], [3, 4]),
        ([3, 4], [0, 0]),
    ],
    ids=str,
)
def test_lengths_around_a_tile(backend, queries, keys):
    inputs = varlen_inputs(queries, keys, torch.float16, unused=1)
    assert_matches_reference("varlen_attention", inputs, causal="bottom_right", return_lse=True)


@pytest.mark.parametrize(
    "longest", [64, 130, 520], ids=["alone", "with long-sequence programs", "with the long kernels"]
)
@pytest.mark.usefixtures("two_buckets")
def test_each_length_bucket_does_its_own_sequences(launches, longest):
    queries, keys = [0, 32, 33, 1, 64, longest, *[2] * 6], [5, 32, 1, 33, 9, 40, *[3] * 6]
    inputs = varlen_inputs(queries, keys, torch.float16, heads=(2, 1), unused=20)
    assert_matches_reference("varlen_attention", inputs, causal="bottom_right", return_lse=True)
    assert names(launches).count("attention_short_backward") == 2
    assert ("attention_backward_keys" in names(launches)) == (longest > 512)


@pytest.mark.slow
def test_long_sequence_programs_take_several_jobs_across_scans_of_the_offsets(launches, monkeypatch):
    monkeypatch.setattr("fusedformer.kernels.attn.tiling.long_program_count", lambda *sizes: 3)
    lengths = [70, *[0] * 254, 130, 65, 3]
    assert_matches_reference("varlen_attention", varlen_inputs(lengths, dtype=torch.float16))
    assert launches[0].programs == len(lengths) + 3


@pytest.mark.parametrize(("queries", "keys", "unused"), [([], [], 0), ([], [], 3), ([0], [0], 0), ([2], [0], 0)])
def test_nothing_to_attend_to(idle_backend, queries, keys, unused):
    inputs = varlen_inputs(queries, keys, unused=unused)
    out, lse = ff.varlen_attention(**inputs, return_lse=True)
    out.sum().backward()
    assert torch.equal(out, torch.zeros_like(inputs["q"]))
    assert torch.equal(inputs["q"].grad, torch.zeros_like(out))
    assert (lse == -math.inf).all()


@pytest.mark.parametrize("trainable", subsets("qkv"), ids="+".join)
def test_every_subset_of_trainable_inputs(backend, trainable):
    inputs = varlen_inputs([9, 40, 150], dtype=torch.float16, unused=2)
    inputs |= train_only({name: inputs[name] for name in "qkv"}, trainable)
    assert_matches_reference("varlen_attention", inputs, causal=True)


@pytest.mark.parametrize("batch", BATCHES)
def test_rows_past_the_last_offset_may_hold_nan(backend, batch):
    inputs = varlen_inputs(*BATCHES[batch], torch.float16, heads=(2, 1), unused=200)
    inputs |= {name: filled(inputs[name], slice(-200, None), math.nan) for name in "qkv"}
    assert_matches_reference("varlen_attention", inputs, return_lse=True)


def test_nan_stays_in_its_sequence(backend):
    inputs = varlen_inputs([3, 4, 5])
    inputs["v"] = filled(inputs["v"], 3, math.nan)
    assert ff.varlen_attention(**inputs).isnan().any(2)[:, 0].tolist() == [False] * 3 + [True] * 4 + [False] * 5


def test_an_overstated_max_seqlen_changes_nothing(backend):
    inputs = varlen_inputs([3, 40, 5]) | {"max_seqlen_q": 500, "max_seqlen_k": 10**6}
    assert_matches_reference("varlen_attention", inputs)


def test_max_seqlen_may_be_a_tensor(backend):
    inputs = varlen_inputs([3, 40, 5])
    longest = dict.fromkeys(["max_seqlen_q", "max_seqlen_k"], inputs["cu_seqlens_q"].diff().max())
    torch.testing.assert_close(ff.varlen_attention(**inputs | longest), ff.varlen_attention(**inputs))


@pytest.mark.parametrize("stacked", ["qkv", "kv"])
def test_stacked_projections_get_one_gradient(backend, stacked):
    offsets = offsets_of([5, 150, 40])

    def ours(qkv):
        tensors = (qkv, None, None) if stacked == "qkv" else (qkv[:, :2], qkv[:, 2:], None)
        inputs = Inputs(*tensors, query_offsets=offsets, key_offsets=offsets)
        return attend("varlen_attention", inputs, Options(0.25, kv_heads=1, max_seqlen_q=150, max_seqlen_k=150))[0]

    def reference(qkv):
        return ff.reference.varlen_attention(*qkv.split([2, 1, 1], 1), offsets, offsets, 150, 150)

    ff.testing.assert_accurate(ours, reference, {"qkv": randn(200, 4, 16, dtype=torch.float16)})


@pytest.mark.parametrize("lengths", [[32, 3], [64, 64, 3], [200, 3, 40, 9, 1]], ids=str)
def test_a_small_batch_of_mostly_short_sequences_is_one_launch_each_way(launches, lengths):
    inputs = varlen_inputs(lengths, dtype=torch.float16, heads=(2, 1), unused=9)
    ff.varlen_attention(**inputs, dropout_p=0.1).sum().backward()
    assert names(launches) == ["attention_short_forward", "attention_short_backward"]


def attend_unchecked(inputs, longest):
    """What a GPU runs: there the host cannot look at the offsets."""
    offsets = {"query_offsets": inputs["cu_seqlens_q"], "key_offsets": inputs["cu_seqlens_k"]}
    tensors = Inputs(*(inputs[name] for name in "qkv"), **offsets)
    return attend("varlen_attention", tensors, Options(0.25, 1, max_seqlen_q=longest, max_seqlen_k=longest))[0]


@pytest.mark.parametrize("longest", [8, 64])
def test_the_kernels_assert_on_an_understated_max_seqlen(longest):
    inputs = varlen_inputs([4, 65], dtype=torch.float16, device="cpu")
    with ff.testing.interpret(), pytest.raises(KernelFault, match="max_seqlen is less than the longest sequence"):
        attend_unchecked(inputs, longest)


@pytest.mark.parametrize("side", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("offsets", [[1, 4, 9], [0, 5, 3], [0, 4, 10], [0, 100, 9], [0, -2, 9]])
def test_the_kernels_assert_on_bad_offsets_before_any_stray_access(side, offsets):
    inputs = varlen_inputs([4, 5], device="cpu") | {side: torch.tensor(offsets, dtype=torch.int32)}
    with ff.testing.interpret(), pytest.raises(KernelFault, match="device-side assertion: varlen_attention"):
        attend_unchecked(inputs, longest=5)


def test_the_kernels_route_reads_no_offset_on_the_host(launches):
    inputs = varlen_inputs([4, 150])
    with OpCalls() as calls:
        attend_unchecked(inputs, longest=150).sum().backward()
    assert not {"_local_scalar_dense", "item", "nonzero", "_to_copy"} & set(calls.names())


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(1, 9, 1, 16)}, ValueError, r"q has shape \[1, 9, 1, 16\], expected \[Tq, H, D\]"),
        ({"cu_seqlens_q": torch.tensor([0, 4, 9])}, TypeError, "cu_seqlens_q has dtype torch.int64"),
        ({"cu_seqlens_k": int32(0, 9)}, ValueError, r"cu_seqlens_k has shape \[2\], expected \[3\]"),
        ({"cu_seqlens_q": int32(), "cu_seqlens_k": int32()}, ValueError, "cu_seqlens_q is empty"),
        ({"cu_seqlens_q": int32(1, 4, 9)}, ValueError, "cu_seqlens_q must start at 0 and never fall"),
        ({"cu_seqlens_k": int32(0, 5, 4)}, ValueError, "cu_seqlens_k must start at 0 and never fall"),
        ({"cu_seqlens_k": int32(0, 5, 10)}, ValueError, "cu_seqlens_k ends beyond the rows of k"),
        ({"max_seqlen_q": 4}, ValueError, "max_seqlen_q is less than the longest sequence"),
        ({"max_seqlen_k": 5.0}, ValueError, "max_seqlen_k must be an int"),
        ({"cu_seqlens_k": int32(0, 4, 9), "causal": True}, ValueError, "causal=True needs one offsets tensor"),
    ],
)
def test_errors_name_the_argument(change, error, message):
    with pytest.raises(error, match=f"varlen_attention: {message}"):
        ff.varlen_attention(**varlen_inputs([4, 5], device="cpu") | change)


def test_wide_fp32_heads_take_the_long_kernels_on_a_consumer_card():
    inputs = varlen_inputs([3, 0, 40], None, torch.float32, (1, 1), (256, 256), device="cpu")
    with ff.testing.interpret("sm_89") as launches:
        ff.testing.assert_accurate(ff.varlen_attention, ff.reference.varlen_attention, inputs)
    assert {launch.name for launch in launches} == {
        "attention_forward",
        "attention_backward_queries",
        "attention_backward_keys",
    }
