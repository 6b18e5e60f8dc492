import dataclasses
import json
from functools import partial

import pytest
import torch

import fusedformer as ff
from bench import page
from bench.counts import host, kernels, steps
from bench.counts.pretence import LaunchCounter, pretending

ARCH = "sm_90"


def test_the_counter_sees_inside_our_ops_and_passes_over_views():
    x, weight, target = torch.ones(4, 8), torch.ones(8, 8), torch.arange(4)
    counter = LaunchCounter()
    with pretending(ARCH, counter.add_ours), counter:
        ff.add_rms_norm(x.view(2, 2, 8).transpose(0, 1)[0], None, None)
        assert counter.summary() == {
            "launches": {"fusedformer": {"norm_forward": 1}, "cuBLAS": {}, "torch": {}},
            "syncs": 0,
        }
        counter.clear()
        ff.linear_cross_entropy(x, weight, target, reduction="sum").item()
    assert counter.launches["fusedformer"] == {"cross_entropy": 1}
    assert counter.launches["cuBLAS"] == {"mm": 1}
    assert (counter.launches["torch"]["sum"], counter.syncs) == (1, 1)
    assert x.is_cpu
    assert not x.is_cuda


def test_a_base_step_has_no_sync_and_at_most_550_launches():
    """The base model's layers, narrower: the count depends on depth and not on width."""
    config = dataclasses.replace(steps.BASE.config, vocab_size=64, d_model=64, num_heads=1, d_ff=64)
    step = steps.count(steps.train, steps.Size(config, sentences=2, length=32), ARCH)
    ours = step["launches"]["fusedformer"]
    assert (ours["norm_backward"], ours["cross_entropy"], ours["adamw_update"]) == (30, 1, 1)
    assert step["syncs"] == 0
    assert sum(sum(group.values()) for group in step["launches"].values()) <= 550


@pytest.mark.parametrize("beams", [1, 4])
def test_a_decode_step_has_no_sync(beams):
    step = steps.count(partial(steps.decode, beams=beams), steps.TOY, ARCH)
    ours = step["launches"]["fusedformer"]
    assert (step["syncs"], ours["attention_decode"], ours.get("beam_merge", 0)) == (0, 12, beams > 1)


def test_host_time_covers_every_public_op():
    ops = {name for name in ff.__all__ if getattr(getattr(ff, name), "__module__", "").startswith("fusedformer.ops.")}
    assert {row["op"] for row in host.time_ops(ARCH, calls=1, rounds=1)} == ops - {"backend"}


@pytest.mark.slow
def test_counts_reach_the_page_and_none_beats_the_least(tmp_path):
    small = kernels.ragged_attention(sequences=4), kernels.causal_attention(256), kernels.norm(rows=64)
    rows = [row for work in small for row in kernels.count_work(work, ARCH)]
    for work in {row["work"] for row in rows}:
        for what in "bytes", "flops":
            in_pass = [row for row in rows if row["work"] == work]
            assert sum(row[what] for row in in_pass) >= in_pass[0][f"least_{what}"], work
    record = {
        "kind": "counts",
        "machine": {},
        "arch": ARCH,
        "kernels": [*rows, *kernels.count_extension(ARCH)],
        "ops": host.time_ops(ARCH, calls=1, rounds=1),
        "import_ms": host.time_import(rounds=1),
        "steps": [{"name": "toy", **steps.count(steps.train, steps.TOY, ARCH)}],
    }
    (tmp_path / "counts.json").write_text(json.dumps(record))
    filled = page.filled(page.PAGE.read_text(), tmp_path)
    for expected in "They are not speeds", "| norm_forward |", "`beam_step`", "1 adamw_update":
        assert expected in filled
