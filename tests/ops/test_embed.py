import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedformer as ff
from fusedformer.ops import embedding
from tests.helpers import (
    DEVICE,
    OpCalls,
    all_pairs,
    assert_matches_reference,
    describe,
    kernels_running,
    names,
    randn,
    train_only,
)
from tests.ops.dropout_masks import assert_matches_with_mask, seeded
from tests.ops.inputs import embed_inputs, offsets_of

SETTINGS = all_pairs(
    dtype=[torch.float16, torch.bfloat16, torch.float32],
    width=[1, 48, 300],
    positions=["none", "counted", "given", "one", "packed", "packed and given"],
    scale=[1.0, 22.6],
    padding_idx=[None, 0, -1],
    index_dtype=[torch.int32, torch.int64],
    dropout_p=[0.0, 0.25],
)


@pytest.mark.parametrize("setting", SETTINGS, ids=describe)
def test_options_in_pairs(backend, setting):
    kind, rate = setting["positions"], setting["dropout_p"]
    inputs = embed_inputs((40,) if "packed" in kind else (2, 19), setting["dtype"], setting["width"])
    if kind == "none":
        del inputs["position_table"]
    if "given" in kind or kind == "one":
        inputs["positions"] = torch.randint(40, () if kind == "one" else inputs["ids"].shape[-1:]).to(DEVICE)
    if "packed" in kind:
        inputs["cu_seqlens"] = offsets_of([0, 20, 1, 0, 0, 14, 0])
        inputs["ids"][35:] = -7
    inputs = {name: x if x.is_floating_point() else x.to(setting["index_dtype"]) for name, x in inputs.items()}
    ones = {name: torch.ones_like(x) if x.is_floating_point() else x for name, x in inputs.items()}
    keep = seeded(ff.embed)(**ones, dropout_p=rate) != 0
    assert_matches_with_mask(
        "embed", inputs, keep, **{name: setting[name] for name in ("scale", "padding_idx", "dropout_p")}
    )


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([0, 1, 2, 31, 32, 33, 70]), min_size=1, max_size=6))
def test_runs_of_one_id_may_begin_and_end_anywhere_in_a_tile(counts):
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))[torch.randperm(sum(counts))]
    with kernels_running() as launches:
        assert_matches_reference("embed", {"ids": ids.to(DEVICE), "weight": randn(6, 8)})
    assert ("embed_backward" in names(launches)) == any(counts)


def test_many_tokens_are_sorted_by_torch(launches, monkeypatch):
    monkeypatch.setattr(embedding, "_MOST_COUNTED", 50)
    inputs = embed_inputs((3, 2, 19))
    keep = seeded(ff.embed)(**inputs, dropout_p=0.25) != 0
    assert_matches_with_mask("embed", train_only(inputs, ["weight"]), keep, dropout_p=0.25)
    assert set(names(launches)) == {"embed_forward", "embed_backward"}


def test_an_fp32_table_gives_16_bit_rows_and_keeps_an_fp32_gradient(backend):
    inputs = embed_inputs()
    assert_matches_reference("embed", inputs, out_dtype=torch.bfloat16)
    assert_matches_reference("embed", train_only(inputs, ["position_table"]), out_dtype=torch.float16)


def test_a_seed_repeats_the_mask(launches):
    masked = functools.partial(ff.embed, **embed_inputs(), dropout_p=0.5)
    first, second = torch.tensor([[1], [2]], device=DEVICE)
    assert torch.equal(masked(seed=first), masked(seed=first))
    assert not torch.equal(masked(seed=first), masked(seed=second))
    assert (masked() == 0).float().mean().item() == pytest.approx(0.5, abs=0.1)


def tied_loss(package, source, target, weight, labels, **hand_on):
    """Three uses of one weight. `ff` hands it from each to the next."""
    hidden = 0
    for ids in source, target:
        rows = package.embed(ids, weight, scale=2.0, **hand_on)
        rows, weight = rows if hand_on else (rows, weight)
        hidden = hidden + rows
    return package.linear_cross_entropy(hidden, weight, labels)


def tied_inputs(dtype=torch.float32):
    source, target, labels = torch.randint(24, (3, 11)).to(DEVICE)
    return {"source": source, "target": target, "weight": randn(24, 16, dtype=dtype, scale=0.2), "labels": labels}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tied_gradients(backend, dtype):
    ours = functools.partial(tied_loss, ff, return_weight=True)
    ff.testing.assert_accurate(ours, functools.partial(tied_loss, ff.reference), tied_inputs(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tied_gradients_share_the_buffer_of_the_loss_and_backward_repeats(launches, dtype):
    inputs = tied_inputs(dtype)
    loss = tied_loss(ff, **inputs, return_weight=True)
    with OpCalls() as calls:
        (first,) = torch.autograd.grad(loss, inputs["weight"], retain_graph=True)
    assert not {"clone", "new_zeros", "add", "add_"} & set(calls.names())
    loss.backward()
    assert torch.equal(first, inputs["weight"].grad)


@pytest.mark.gpu
def test_the_buffer_of_the_loss_becomes_the_weights_grad(launches):
    inputs, addresses = tied_inputs(), []
    rows, tied = ff.embed(inputs["source"], inputs["weight"], return_weight=True)
    tied.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    ff.linear_cross_entropy(rows, tied, inputs["labels"]).backward()
    assert addresses == [inputs["weight"].grad.data_ptr()]


def test_a_gradient_that_others_hold_too_is_not_written(launches):
    """Addition sends one tensor to both its terms, as with a LoRA update to the output layer."""
    ids, _, weight, labels = tied_inputs().values()

    def loss(package, weight, update, **hand_on):
        update, rows = update * 1, package.embed(ids, weight, **hand_on)
        rows, weight = rows if hand_on else (rows, weight)
        return package.linear_cross_entropy(rows, weight + update, labels)

    ours, reference = functools.partial(loss, ff, return_weight=True), functools.partial(loss, ff.reference)
    ff.testing.assert_accurate(ours, reference, {"weight": weight, "update": randn(24, 16, scale=0.1)})


def test_the_weight_that_was_handed_on_has_a_gradient_of_its_own(launches):
    ids, _, weight, labels = tied_inputs().values()
    rows, tied = ff.embed(ids, weight, return_weight=True)
    actual, _ = torch.autograd.grad(ff.linear_cross_entropy(rows, tied, labels), [tied, weight])
    expected = torch.autograd.grad(ff.reference.linear_cross_entropy(rows.detach(), weight, labels), weight)
    torch.testing.assert_close(actual, *expected)


def test_either_result_may_go_unused(launches):
    ids, _, weight, _ = tied_inputs().values()
    for used, reference in enumerate([ff.reference.embed(ids, weight), weight]):
        ours = ff.embed(ids, weight, return_weight=True)[used]
        torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), weight) for out in (ours, reference)))


def test_the_kernel_gives_nan_for_a_row_that_a_table_lacks(launches, monkeypatch):
    monkeypatch.setattr(embedding, "_check_contents", lambda *arguments: None)
    ids, positions = torch.tensor([[-1, 5, 2**32, 0, 0, 4], [0, 0, 0, -1, 3, 2]], device=DEVICE)
    weight = randn(5, 8)
    out = ff.embed(ids, weight, position_table=randn(3, 8), positions=positions)
    assert out.isnan().all(1).tolist() == out.isnan().any(1).tolist() == [True] * 5 + [False]
    assert torch.autograd.grad(out.sum(), weight)[0][:, 0].tolist() == [2, 0, 0, 0, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_reaches_only_its_own_row(backend, value, dtype):
    weight, upstream = randn(4, 8, dtype=dtype), torch.ones(6, 8, dtype=dtype, device=DEVICE)
    upstream[2, 5] = value
    out = ff.embed(torch.tensor([0, 1, 2, 1, 2, 3], device=DEVICE), weight)
    (grad,) = torch.autograd.grad(out, weight, upstream)
    assert (~grad.isfinite()).nonzero().tolist() == [[2, 5]]
    assert grad[[0, 1, 3], 5].tolist() == [1, 2, 1]


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_no_tokens(idle_backend, shape):
    assert_matches_reference("embed", embed_inputs(shape))


IDS = torch.zeros(9, dtype=torch.int64)
BAD_INPUT = [
    ({"ids": IDS + 13}, "ids reach 13, but weight has rows 0 to 12"),
    ({"ids": IDS - 1}, "ids reach -1"),
    ({"ids": IDS.float()}, "ids has dtype torch.float32"),
    ({"ids": IDS[0]}, r"ids has shape \[\]"),
    ({"ids": IDS.repeat(5)}, "ids has length 45, but position_table has 40 rows"),
    ({"ids": IDS.repeat(5), "cu_seqlens": torch.tensor([0, 45])}, "positions reach 44"),
    ({"ids": IDS, "cu_seqlens": torch.tensor([0, 5, 4])}, "cu_seqlens must start at 0, never fall"),
    ({"cu_seqlens": torch.tensor([0, 9])}, r"ids has shape \[2, 9\], expected \[T\]"),
    ({"weight": torch.ones(13)}, r"weight has shape \[13\]"),
    ({"position_table": torch.ones(40, 8)}, r"expected \[positions, 48\]"),
    ({"positions": IDS[:4]}, "does not broadcast"),
    ({"positions": IDS, "position_table": None}, "position_table, which was not given"),
    ({"padding_idx": 13}, "padding_idx must be an int from -13 to 12"),
    ({"scale": torch.ones(())}, "scale must be a number"),
    ({"dropout_p": 2}, "dropout_p must be between"),
    ({"out_dtype": torch.int32}, "out_dtype must be one of"),
]


@pytest.mark.parametrize(("change", "message"), BAD_INPUT, ids=[case[1] for case in BAD_INPUT])
def test_bad_input(change, message):
    with pytest.raises((TypeError, ValueError), match=f"^embed: .*{message}"):
        ff.embed(**embed_inputs(device="cpu") | change)
