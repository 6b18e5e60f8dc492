import math

import pytest
import torch
import torch.nn.functional as F

import fusedformer as ff
from fusedformer.ops import rotary
from tests.helpers import all_pairs, assert_matches_reference, describe, names, randn, saved_for_backward, train_only
from tests.ops.inputs import rope_inputs, with_rms_norms

SETTINGS = all_pairs(
    dtype=[torch.float16, torch.bfloat16, torch.float32],
    tables=["shared", "one", "each", "packed"],
    size_and_pairs=[(64, 32), (80, 16), (20, 3), (2, 1)],
    interleaved=[False, True],
    norms=["", "qk", "k"],
    weight_offset=[0.0, 1.0],
)


@pytest.mark.parametrize("setting", SETTINGS, ids=describe)
def test_options_in_pairs(backend, setting):
    inputs = rope_inputs(7, setting["dtype"], *setting["size_and_pairs"], setting["tables"], setting["norms"])
    options = {name: setting[name] for name in ("interleaved", "weight_offset")}
    ours, reference = (with_rms_norms(rope, **options) for rope in (ff.rope, ff.reference.rope))
    ff.testing.assert_accurate(ours, reference, inputs)


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "cohere", "glm4"])
def test_it_is_hugging_faces_rope(backend, family):
    """This also vouches for the reference."""
    modeling = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    inputs = rope_inputs(5, size=32, pairs=16 if family in ("llama", "cohere") else 4, tables="each")
    q, k, *tables = inputs.values()
    doubled = [table.repeat_interleave(2, -1) if family == "cohere" else table.repeat(1, 1, 2) for table in tables]
    for rope in ff.rope, ff.reference.rope:
        actual = rope(**inputs, interleaved=family in ("cohere", "glm4"))
        torch.testing.assert_close(actual, modeling.apply_rotary_pos_emb(q, k, *doubled))


def test_a_program_sums_many_tiles_for_the_weights_gradients(launches, monkeypatch):
    monkeypatch.setattr("fusedformer.kernels.rotary._PROGRAMS_PER_SM", 1)
    inputs = rope_inputs(361, size=128, pairs=64, norms="qk")
    ff.testing.assert_accurate(with_rms_norms(ff.rope), with_rms_norms(ff.reference.rope), inputs)
    assert launches[1].programs < launches[0].programs


@pytest.mark.parametrize("trainable", [("q",), ("q_weight",), ("q", "k_weight")], ids=str)
def test_frozen_inputs(backend, trainable):
    inputs = train_only(rope_inputs(norms="qk"), trainable)
    ff.testing.assert_accurate(with_rms_norms(ff.rope), with_rms_norms(ff.reference.rope), inputs)


def test_other_norms_are_applied_first(backend):
    layer_norm = ff.Norm(randn(16, trainable=False), randn(16, trainable=False))
    assert_matches_reference("rope", rope_inputs(), q_norm=layer_norm, k_norm=lambda k: F.normalize(k, dim=-1))
    assert_matches_reference("rope", rope_inputs(), q_norm=ff.Norm(None, rms=True))


def test_tables_that_train_get_their_gradients():
    assert_matches_reference("rope", train_only(rope_inputs(), ("q", "cos", "sin")))


def test_one_launch_each_way_that_saves_only_the_tables(launches):
    inputs = rope_inputs()
    with saved_for_backward() as saved:
        q, k = ff.rope(**inputs)
    (q.sum() + k.sum()).backward()
    assert names(launches) == ["rope_forward", "rope_backward"]
    assert sorted(saved) == sorted(inputs[name].data_ptr() for name in ("cos", "sin"))


def test_features_that_do_not_turn_pass_through_whatever_they_hold(backend):
    inputs = rope_inputs(size=16, pairs=2)
    inputs["q"].detach()[..., 5] = math.inf
    assert torch.equal(ff.rope(**inputs)[0][..., 4:], inputs["q"][..., 4:])


@pytest.mark.parametrize("shape", [(9, 7, 16), (2, 7, 9, 16)], ids=str)
def test_forward_on_stacked_heads_copies_the_values(launches, shape):
    stacked, (cos, sin) = randn(*shape, trainable=False), randn(2, 9, 4, trainable=False)
    (q, k, v), norm = stacked.split([3, 2, 2], 1), ff.Norm(randn(16, trainable=False), rms=True)
    *weights, options = rotary.kernel_arguments(None, norm, True)
    actual = rotary.rope_forward_stacked(stacked, 2, rotary.RopeTables(cos, sin, *weights), options)
    torch.testing.assert_close(
        actual, torch.cat([*ff.reference.rope(q, k, cos, sin, interleaved=True, k_norm=norm), v], 1)
    )


def test_backward_in_place_on_a_stacked_gradient(launches):
    inputs = rope_inputs(9, tables="packed", norms="qk")
    q, k, cos, sin, q_weight, k_weight = (value.detach() for value in inputs.values())
    stacked = randn(9, 5, 16, trainable=False)
    grad_q, grad_k, grad_v = stacked.clone().split([3, 1, 1], 1)
    outputs = with_rms_norms(ff.rope)(**inputs)
    expected = torch.autograd.grad(outputs, [x for x in inputs.values() if x.requires_grad], (grad_q, grad_k))
    *weights, options = rotary.kernel_arguments(ff.Norm(q_weight, rms=True), ff.Norm(k_weight, rms=True), False)
    tables = rotary.RopeTables(cos, sin, *weights)
    weight_gradients = rotary.rope_backward_in_place(
        grad_q, grad_k, q, k, tables, options, rotary.RopeWanted(True, True)
    )
    torch.testing.assert_close((grad_q, grad_k, *weight_gradients), expected)
    assert torch.equal(grad_v, stacked[:, 4:])


@pytest.mark.parametrize("tables", ["each", "packed"])
def test_no_tokens(idle_backend, tables):
    inputs = rope_inputs(0, tables=tables, norms="qk")
    ff.testing.assert_accurate(with_rms_norms(ff.rope), with_rms_norms(ff.reference.rope), inputs)


BAD_INPUT = [
    ({"q": torch.ones(5, 16)}, r"q has shape \[5, 16\]"),
    ({"k": torch.ones(2, 1, 6, 16)}, r"k has shape \[2, 1, 6, 16\], expected \[2, Hkv, 5, 16\]"),
    ({"k": torch.ones(2, 1, 5, 16).half()}, "k has dtype"),
    ({"cos": torch.ones(6, 8)}, r"cos has shape \[6, 8\], expected \[5, pairs\]"),
    ({"cos": torch.ones(3, 5, 8)}, r"expected \[2, 5, pairs\]"),
    ({"sin": torch.ones(5, 4)}, "sin has shape"),
    ({"cos": torch.ones(5, 16), "sin": torch.ones(5, 16)}, "pass only that half"),
    ({"q_norm": torch.ones(16)}, "q_norm must be an ff.Norm or a callable"),
    ({"k_norm": ff.Norm(torch.ones(48), rms=True)}, r"k_norm.weight has shape \[48\]"),
]


@pytest.mark.parametrize(("change", "message"), BAD_INPUT, ids=[case[1] for case in BAD_INPUT])
def test_bad_input(change, message):
    with pytest.raises((TypeError, ValueError), match=f"^rope: .*{message}"):
        ff.rope(**rope_inputs(device="cpu") | change)
