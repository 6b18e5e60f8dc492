"""The report says what runs, here and from what size, and the size is the one that the swap goes by."""

import copy
import re

import pytest
import torch
import transformers
from torch import nn

import fusedformer as ff
from fusedformer.adapters import gating
from tests.adapters.models import batch, build, kernels_in, swapped_copy
from tests.helpers import DEVICE, OpCalls, kernels_running


def outcomes(report):
    return {(entry.module, entry.part): entry.reason or entry.runs for entry in report.entries}


def test_on_a_cpu_only_the_loss_is_called_fused():
    model = build("gemma2").cpu()
    inputs = {name: x.cpu() for name, x in batch(model, labels=True).items()}
    assert str(ff.swap(model, fuse_loss=True, verify=inputs)).splitlines() == [
        "On cpu, this model takes its training loss without holding the logits. "
        "If your batches are padded, unpad=True would gain the most.",
        "",
        "Module             Count  Part          Outcome",
        "Gemma2ForCausalLM  1      loss          fused in training, when its forward is given labels",
        "Gemma2Attention    1      attention     stock on cpu, fused on a GPU",
        "Gemma2Attention    1      RoPE          stock on cpu, fused on a GPU",
        "Gemma2MLP          1      feed-forward  stock on cpu, fused on a GPU",
        "Gemma2RMSNorm      5      norm          stock on cpu, fused on a GPU",
        "verify: the outputs and the training loss agree, but no kernel ran, so none was checked. Verify on a GPU.",
    ]


def test_verify_names_the_kernels_that_it_checked(launches):
    model = build("gemma2")
    (note,) = ff.swap(model, verify=batch(model)).notes
    assert note == "verify: the outputs agree, with these kernels running: attention, ffn, norm, rope."


def test_timing_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LayerNorm(4)).to(DEVICE)
    model[0].bias.grad, before = torch.ones(4, device=DEVICE), copy.deepcopy(model.state_dict())
    report = ff.swap(model, verify=torch.randn(3, 4).to(DEVICE), timed=True)
    assert report.notes[1].startswith("timed, forward and backward: stock ")
    assert report.notes[1].endswith(f" {report.speedup:.2f}x.")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].weight.grad is None
    assert model[0].bias.grad.tolist() == [1] * 4
    with pytest.raises(ValueError, match="timed=True needs example inputs"):
        ff.swap(model, timed=True)


def test_what_is_left_has_a_row_that_says_why(launches):
    class Clamped(nn.LayerNorm):
        def forward(self, input):
            return super().forward(input).clamp(-1, 1)

    stock = build("gemma2", hidden_activation="mish")
    stock.model.norm = Clamped(32, device=DEVICE)
    model = copy.deepcopy(stock)
    found = outcomes(ff.swap(model))
    assert found["Clamped", "norm"].startswith("its code uses clamp; ff.add_layer_norm")
    assert found["Gemma2MLP", "feed-forward"].startswith("its code uses mish; ff.feed_forward")
    assert found["Gemma2ForCausalLM", "loss"].startswith("pass fuse_loss=True")
    torch.testing.assert_close(model(**batch(stock)).logits, stock(**batch(stock)).logits)
    assert kernels_in(launches) == {"attention", "norm"}


def test_a_part_that_stops_being_fused_is_logged_once(launches, caplog):
    model = swapped_copy(build("gemma2"))
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None)
    for _ in range(2):
        model(**batch(model))
    assert caplog.messages == ["swap: Gemma2MLP falls back to its stock code, because its act_fn has hooks"]


@pytest.mark.parametrize("family", ["llama", "t5", "bert"])
def test_recording_hidden_states_once_unfuses_nothing(family):
    model, traces = swapped_copy(build(family)), []
    for records in (False, True, False):
        with kernels_running() as launches, torch.no_grad():
            model(**batch(model), output_hidden_states=records)
        traces.append([(launch.name, launch.bytes_read) for launch in launches])
    assert traces[0] == traces[2]


def test_a_large_model_on_the_meta_device():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig())
    report = ff.swap(model, fuse_loss=True)
    assert not report.left
    assert sum(entry.part == "norm" for entry in report.fused) >= 65


@pytest.mark.gpu(arithmetic=False)
def test_the_kernels_run_from_the_reported_size():
    def kernels_run(tokens):
        with OpCalls() as calls, torch.no_grad():
            model(x[:tokens])
        return bool(calls.ours())

    model = nn.LayerNorm(1024, device="cuda", dtype=torch.bfloat16)
    (entry,) = ff.swap(model, check=False).fused
    smallest = int(re.fullmatch(r"fused from ([\d,]+) tokens a batch", entry.runs)[1].replace(",", ""))
    x = torch.zeros(smallest, 1024, device="cuda", dtype=torch.bfloat16)
    assert kernels_run(smallest)
    assert not kernels_run(smallest - 1)
    with ff.backend("kernels"):
        assert kernels_run(2)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):  # as in its eager warm-up, which loaded no kernel
        assert not kernels_run(2)


@pytest.mark.gpu(arithmetic=False)
@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_below_the_reported_sizes_a_model_runs_its_stock_ops(family):
    stock = build(family, hidden_size=512, intermediate_size=2048, head_dim=256).bfloat16()
    model, traces = copy.deepcopy(stock), []
    report = ff.swap(model, check=False)
    (smallest,) = {int(re.search(r"\d[\d,]*", entry.runs)[0].replace(",", "")) for entry in report.fused}
    for each in (model, stock):
        with OpCalls() as calls, torch.no_grad():
            each(torch.zeros((smallest - 1) // 16, 16, dtype=torch.long, device="cuda"))
        traces.append(calls.names())
    assert traces[0] == traces[1]


@pytest.mark.gpu
def test_a_layers_own_code_is_unpadded_from_the_reported_size(packed_layers, monkeypatch):
    monkeypatch.setattr(gating, "_work_per_host_time", lambda device: (14 * 32**2,) * 2)
    model = build("gemma2")
    (row,) = [entry for entry in ff.swap(model, unpad=True, check=False).fused if entry.part == "unpadding"]
    assert row.runs == "unpadded from 14 tokens a batch (14 in fp32), on its own code"
    inputs = batch(model, "right")
    with torch.no_grad():
        model(**{name: value[:, :6] for name, value in inputs.items()})
        assert not packed_layers
        model(**inputs)
        assert packed_layers


@pytest.mark.gpu
def test_a_small_example_verifies_the_kernels():
    assert ff.swap(nn.LayerNorm(8).cuda(), verify=torch.randn(2, 8).cuda()).notes[0].endswith("running: norm.")
