"""Today's architectures: all that should be fused is, and the results are the stock ones."""

import pytest
import torch

import fusedformer as ff
from tests.adapters import zoo
from tests.adapters.models import kernels_in
from tests.helpers import kernels_running

QUICK = {"gemma2", "phi3", "gpt_oss", "granite", "own"}
NAMES = [pytest.param(x, marks=[] if x in QUICK else pytest.mark.slow) for x in (*zoo.ARCHITECTURES, "own", "timm")]

# The classes that keep their stock code, by the cause
EXPERTS = {"Qwen3MoeExperts", "MixtralExperts", "GptOssExperts", "DeepseekV3Experts"}
OTHER_MATHS = {"Qwen3_5GatedDeltaNet", "Qwen3_5RMSNormGated", "GroupNorm"}
OWN_ATTENTION = {"DisentangledSelfAttention", "MPNetSelfAttention", "OwnBlock", "Attention"}
OWN_ROPE = {"Gemma4TextAttention"}


@pytest.mark.parametrize("name", NAMES)
def test_what_is_reported_as_fused_runs_and_is_right(name, caplog):
    model, inputs = zoo.build(name)
    _, stock_loss, stock_gradients = zoo.loss_and_gradients(model, inputs)
    has_labels = "labels" in inputs or "targets" in inputs
    report = ff.swap(model, fuse_loss=has_labels)
    assert {entry.module for entry in report.left} <= EXPERTS | OTHER_MATHS | OWN_ATTENTION | OWN_ROPE

    with kernels_running() as launches:
        output, loss, gradients = zoo.loss_and_gradients(model, inputs)
    assert "falls back" not in caplog.text
    parts = {entry.part for entry in report.fused}
    kernels = {"attention": "attention", "norm": "norm", "feed-forward": "ffn"}
    assert kernels_in(launches) == {kernel for part, kernel in kernels.items() if part in parts}
    assert ("RoPE" in parts) <= any("rope" in launch.name for launch in launches)
    if has_labels:
        assert (output.logits if isinstance(output, dict) else output[0]) is None
    torch.testing.assert_close(loss, stock_loss, rtol=1e-5, atol=1e-5)
    assert (gradients - stock_gradients).norm() < 2e-5 * stock_gradients.norm()
