import math

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.attn.interface import Options
from fusedformer.ops.attn.cached import decode_op
from tests.helpers import DEVICE, all_pairs, describe, names
from tests.ops.inputs import decode_inputs


def reference(q, k, v, lengths, ancestors=None, causal=True, **options):
    outs, causal = [], "bottom_right" if causal is True else causal
    for index, length in enumerate(lengths.tolist()):
        slots = torch.arange(length, device=q.device)
        rows = torch.full_like(slots, index) if ancestors is None else ancestors[index, :length]
        keys, values = (cache[rows, :, slots].transpose(0, 1)[None] for cache in (k, v))
        outs.append(ff.reference.attention(q[index, None], keys, values, causal=causal, **options))
    return torch.cat(outs)


def assert_matches(inputs, **options):
    ff.testing.assert_accurate(ff.decode_attention, reference, inputs | options)


def spoil_unused_slots(inputs):
    unused = torch.arange(inputs["k"].shape[2], device=DEVICE) >= inputs["lengths"][:, None]
    if "ancestors" in inputs:
        inputs["ancestors"][unused] = 10**6
        unused = unused.all(0, keepdim=True)
    for name in "kv":
        inputs[name].masked_fill_(unused[:, None, :, None], math.nan)
    return inputs


SETTINGS = all_pairs(
    cache=[([5, 40, 17], 48), ([700, 30], 800)],
    queries=[1, 3, 9],
    dtype=[torch.float16, torch.bfloat16, torch.float32],
    heads=[(2, 2), (4, 2)],
    sizes=[(32, 32), (24, 136)],
    beams=[False, True],
    sees=[{}, {"causal": False}, {"causal": "top_left"}, {"window": (20, 0)}],
    softcap=[None, 1.5],
    scale=[None, 0.4],
)


@pytest.mark.parametrize("setting", SETTINGS, ids=describe)
def test_every_pair_of_options(backend, setting):
    shapes = {name: setting[name] for name in ("queries", "dtype", "heads", "sizes", "beams")}
    inputs = spoil_unused_slots(decode_inputs(*setting["cache"], **shapes))
    assert_matches(inputs, softcap=setting["softcap"], scale=setting["scale"], **setting["sees"])


@pytest.mark.parametrize("beams", [False, True])
@pytest.mark.parametrize(("capacity", "queries"), [(70, 1), (70, 18), (600, 2)])
def test_new_keys_and_values_are_written_and_seen(backend, capacity, queries, beams):
    lengths = [capacity, 0, 1, capacity] if not beams else [capacity - 5] * 4
    inputs = decode_inputs(lengths, capacity, queries, torch.float16, heads=(4, 2), sizes=(16, 24), beams=beams)
    new = {f"new_{name}": torch.randn_like(inputs[name][:, :, :queries]) for name in "kv"}
    after = {name: value.clone() for name, value in inputs.items()}
    for row, length in enumerate(lengths):
        slots = slice(max(length - queries, 0), length)
        for name in "kv":
            inputs[name][row, :, slots] = math.nan
            after[name][row, :, slots] = new[f"new_{name}"][row, :, max(queries - length, 0) :]
        if beams:
            inputs["ancestors"][row, slots], after["ancestors"][row, slots] = -1, row
    out = ff.decode_attention(**inputs, **new)
    ff.testing.assert_accurate(lambda **_: out, reference, after)
    assert torch.equal(inputs["k"], after["k"])
    assert torch.equal(inputs["v"], after["v"])


def test_under_autocast_new_tokens_reach_the_caller_s_cache(backend):
    inputs = decode_inputs([3], 4)
    new = torch.ones_like(inputs["k"][:, :, :1], dtype=torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        ff.decode_attention(**inputs, new_k=new, new_v=new)
    assert (inputs["k"][:, :, 2] == 1).all()


@pytest.mark.parametrize("capacity", [65, 513])
@pytest.mark.parametrize("queries", [1, 2])
def test_lengths_around_a_tile(backend, capacity, queries):
    assert_matches(spoil_unused_slots(decode_inputs([0, 1, 63, 64, 65, capacity], capacity, queries, torch.float16)))


@pytest.mark.parametrize(("lengths", "capacity", "queries"), [([], 8, 1), ([0], 0, 1), ([3], 8, 0)])
def test_nothing_to_attend_to(idle_backend, lengths, capacity, queries):
    inputs = decode_inputs(lengths, capacity, queries)
    assert torch.equal(ff.decode_attention(**inputs), torch.zeros_like(inputs["q"]))


def test_beams_may_outnumber_the_rows_of_the_cache(backend):
    inputs = decode_inputs([7, 7, 4, 4], 9)
    inputs |= {name: inputs[name][:2] for name in "kv"}
    inputs["ancestors"] = torch.tensor([0, 0, 1, 1], device=DEVICE)[:, None].expand(4, 9)
    assert_matches(inputs | {"lengths": inputs["lengths"].long()}, causal=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("beams", [False, True])
@pytest.mark.parametrize("capacity", [9, 20])
def test_the_cpu_reads_a_cache_that_is_part_of_a_larger_one(capacity, beams, dtype):
    lengths = torch.randint(1, capacity + 1, (40,)).tolist()
    inputs = spoil_unused_slots(decode_inputs(lengths, capacity, 1, dtype, heads=(4, 2), beams=beams))
    inputs = {name: tensor.cpu() for name, tensor in inputs.items()}
    slots_first = torch.full((2, capacity, 50, 2, inputs["k"].shape[3]), math.nan, dtype=dtype)
    for name, larger in zip("kv", slots_first.permute(0, 2, 3, 1, 4), strict=True):
        inputs[name] = larger[5:45].copy_(inputs[name])
    assert_matches(inputs)


def test_a_long_cache_is_split_across_programs(launches):
    assert_matches(decode_inputs([1000], 1024, dtype=torch.float16))
    assert names(launches) == ["attention_decode", "attention_decode_merge"]
    assert launches[0].programs == 4


@pytest.mark.parametrize("capacity", [16, 600])
@pytest.mark.parametrize("fault", ["too long", "negative length", "ancestor too high", "negative ancestor"])
def test_on_the_device_an_index_out_of_range_gives_nan(launches, fault, capacity):
    inputs = decode_inputs([5, 5], capacity, beams=True)
    if "ancestor" in fault:
        inputs["ancestors"][1, 2] = 2 if "high" in fault else -1
    else:
        inputs["lengths"][1] = capacity + 1 if "long" in fault else -1
    out = decode_op(*inputs.values(), Options(0.25, kv_heads=1))
    assert out[0].isfinite().all()
    assert out[1].isnan().all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lengths": torch.tensor([3, 9])}, ValueError, "lengths must lie between 0 and the capacity"),
        ({"lengths": torch.tensor([3.0, 4.0])}, TypeError, "lengths has dtype torch.float32"),
        ({"lengths": torch.tensor([3])}, ValueError, r"lengths has shape \[1\], expected \[2\]"),
        ({"ancestors": torch.full((2, 8), 2)}, ValueError, "ancestors names a row not in the cache"),
        ({"ancestors": torch.full((2, 4), 0)}, ValueError, r"ancestors has shape \[2, 4\], expected \[2, 8\]"),
        ({"q": torch.ones(2, 2, 1, 16, requires_grad=True)}, RuntimeError, "q, k or v requires a gradient"),
        ({"new_k": torch.ones(2, 1, 1, 16)}, TypeError, "new_v must be a tensor"),
        ({"new_k": torch.ones(2, 1, 2, 16)}, ValueError, r"new_k has shape \[2, 1, 2, 16\], expected \[2, 1, 1, 16\]"),
        ({"causal": "left"}, ValueError, "causal must be one of"),
        ({"causal": False, "window": (2, 0)}, ValueError, "window needs causal=True"),
    ],
)
def test_errors_name_the_argument(change, error, message):
    with pytest.raises(error, match=f"decode_attention: {message}"):
        ff.decode_attention(**decode_inputs([3, 4], 8, device="cpu") | change)
