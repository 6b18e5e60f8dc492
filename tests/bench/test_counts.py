import json

import pytest
import torch

from bench import page
from bench.counts import ARCH, kernels, time_import


@pytest.mark.mock_gpu(arithmetic=False)
def test_each_side_gets_its_own_launches_syncs_and_memory():
    from bench.counts import host

    x = torch.empty(1024, device="cuda")
    row = host.count(host.Work("work", "torch", lambda: x.neg_, lambda: lambda: (x + 1).sum().item()), rounds=1)
    assert row["ours"] | {"host_us": 0} == {"launches": 1, "syncs": 0, "peak_bytes": 0, "host_us": 0}
    assert (row["stock"]["launches"], row["stock"]["syncs"]) == (3, 1)
    assert row["stock"]["peak_bytes"] >= x.nbytes


@pytest.mark.slow
@pytest.mark.mock_gpu(arithmetic=False)
def test_a_base_step_has_no_sync_and_at_most_400_launches():
    from bench.counts import host

    row = host.count(next(work for work in host.works() if "AdamW" in work.name), rounds=1)
    assert row["ours"]["syncs"] == 0
    assert 100 < row["ours"]["launches"] <= 400 < row["stock"]["launches"]


@pytest.mark.slow
def test_counts_reach_the_page_and_none_beats_the_lower_bound(tmp_path):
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
        "host": [{"work": "a step", "peer": "torch", "ours": {"launches": 3}, "stock": {"launches": 1500}}],
        "import_ms": time_import(rounds=1),
    }
    (tmp_path / "counts.json").write_text(json.dumps(record))
    filled = page.filled(page.PAGES[1].read_text(), tmp_path)
    for expected in "They are not speeds", "| norm_forward |", "| a step | torch | 3 / 1,500 |":
        assert expected in filled
