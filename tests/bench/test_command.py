import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from bench import __main__ as command
from bench import page, plots, results
from bench.case import OURS, Case, Setting, Trial
from bench.cases import all_cases
from bench.measure import Measurement
from bench.runner import Runner
from tests.helpers import DEVICE
from tests.training import toy

ROOT = Path(__file__).parents[2]
NAMES = ["norm/small", "norm/large", "loss/small"]


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command on three made-up cases, and returns its output and the cases that it measured."""
    measured = []

    def measure(runner, group):
        (case,) = group
        measured.append(case.name)
        if case.name in run.interrupt_at:
            raise KeyboardInterrupt
        times = {"spread": 0.0, "peak_bytes": 0}
        ours = Measurement("ours", run.fault, median_ms=4 if "slow" in case.name else 2, **times)
        peers = {"torch": Measurement("peer", run.peer_fault, median_ms=3, **times)}
        peers["Liger"] = Measurement("peer", "absent")
        yield case, {OURS: ours, **peers}

    def run(*arguments, code=0):
        measured.clear()
        result = CliRunner().invoke(command.app, ["run", "--out", str(run.out), *arguments])
        assert result.exit_code == code, result.output
        return " ".join(result.output.replace("│", "").split()), list(measured)

    run.out, run.interrupt_at, run.fault = tmp_path / "cpu.json", (), None
    run.peer_fault = None
    run.cases = [Case(name, {}, {}, bytes=10**6) for name in NAMES]
    run.saved = lambda: [result["name"] for result in json.loads(run.out.read_text())["cases"]]
    ceilings = {"bytes": 1e9, "flops": {"torch.float32": 1e12, "torch.bfloat16": 2e12}}
    monkeypatch.setattr(command, "all_cases", lambda _: run.cases)
    monkeypatch.setattr(Runner, "run_here", measure)
    monkeypatch.setattr(command, "measure_ceilings", lambda _: ceilings)
    monkeypatch.setattr(command, "plot_ratios", lambda *_: None)
    return run


def test_cases_are_picked_by_name_and_added_to_the_file(bench):
    assert bench("--list", "small") == ("norm/small loss/small", [])
    assert bench("loss")[1] == ["loss/small"]
    output, measured = bench("large")
    assert (measured, bench.saved()) == (["norm/large"], NAMES[1:])
    assert "norm/large 1.50x 50%" in output
    assert "Liger (absent)" in output
    assert "no case's name holds 'typo'" in bench("loss", "typo", code=2)[0]


def test_a_run_splits_into_parts(bench):
    output, measured = bench("--minutes", "0")
    assert measured == bench.saved() == NAMES[:1]
    assert "2 cases left" in output
    bench.interrupt_at = NAMES[2:]
    bench("--resume", code=130)
    assert bench.saved() == NAMES[:2]
    bench.interrupt_at = ()
    assert bench("--resume")[1] == NAMES[2:]
    assert bench.saved() == NAMES


def test_a_full_run_is_never_mixed_or_overwritten(bench):
    bench("--quick", "norm")
    with pytest.raises(ValueError, match="--quick run"):
        page.filled("", bench.out.parent)
    bench("loss")
    assert bench.saved() == NAMES[2:]
    assert "other hardware, versions or sizes" in bench("--quick", code=2)[0]
    bench.out.write_text("notes")
    assert "holds no timings" in bench(code=2)[0]


def test_a_quick_run_shows_no_ratio_and_no_time(bench):
    output, _ = bench("--quick")
    assert "smoke test" in output
    assert "norm/large fusedformer; torch" in output
    assert not re.search(r"\d\.\d", output.partition("Saved")[0])


def test_the_plot_names_each_case(bench, monkeypatch):
    monkeypatch.setattr(command, "plot_ratios", plots.plot_ratios)
    bench("loss")
    assert "loss/small" in bench.out.with_suffix(".svg").read_text()


def test_a_fault_of_ours_fails_the_command_after_the_other_cases(bench):
    bench.fault = "wrong result"
    output, measured = bench(code=1)
    assert measured == NAMES
    assert "fusedformer failed in: norm/small" in output


def test_a_case_with_no_peer_fails_the_command(bench):
    bench.peer_fault = "not installed"
    assert "No peer ran in: norm/small" in bench(code=1)[0]


def test_the_page_keeps_its_prose_and_gets_new_tables(bench):
    bench()
    text = "Before\n<!-- bench: timings -->\ntyped\n<!-- end -->\nBetween\n<!-- bench: host -->\n<!-- end -->\n"
    filled = page.filled(text, bench.out.parent)
    assert "typed" not in filled
    assert "| loss/small | 1.50x | 50% | 2.00 ±0% | 3.00 ±0% | torch |" in filled
    assert "Left out of at least one case: Liger (absent)." in filled
    assert filled.startswith("Before\n")
    assert filled.endswith("Between\n<!-- bench: host -->\n\nNot measured yet.\n\n<!-- end -->\n")
    assert page.filled(filled, bench.out.parent) == filled


def test_the_readme_spans_all_of_a_topics_rows_but_those_that_time_a_peer_against_itself(bench):
    bench.cases = [Case(name, {}, {}) for name in ("training step/fast", "training step/slow", "attention/fast")]
    bench.cases.append(Case("attention/slow", {}, {}, overhead=[OURS]))
    bench()
    readme = page.filled("<!-- bench: headline -->\n<!-- end -->", bench.out.parent)
    assert "Transformer` | 0.75x to 1.50x |" in readme
    assert "SDPA | 1.50x |" in readme
    assert "attention/slow" in page.filled(page.PAGES[1].read_text(), bench.out.parent).partition("#### Overhead")[2]


@pytest.mark.parametrize("path", page.PAGES, ids=lambda path: path.name)
def test_the_published_figures_are_those_of_the_results(path):
    text = path.read_text(encoding="utf-8")
    assert "<!-- bench: " in text
    assert page.filled(text, page.RESULTS) == text, "run `python -m bench docs`"


def crashing_and_sound(setting):
    def sound():
        return Trial(list, lambda: [torch.ones(1)])

    yield Case("crashes", {OURS: lambda: os._exit(1)}, {"peer": sound})
    yield Case("sound", {OURS: sound}, {"peer": sound})


@pytest.mark.slow
def test_a_case_that_crashes_its_process_loses_no_other():
    runner = Runner(crashing_and_sound, Setting(torch.device("cpu"), quick=True), patience=60)
    (_, crashed), (_, sound) = runner.run_apart(list(crashing_and_sound(None)))
    assert crashed[OURS].unable == "the case crashed"
    assert sound[OURS].median_ms > 0


@pytest.mark.slow
def test_every_case_has_a_name_of_its_own_and_a_peer():
    cases = list(all_cases(Setting(torch.device(DEVICE))))
    assert len({case.name for case in cases}) == len(cases) > 10
    for case in cases:
        assert case.peers, case.name
        assert all(name.startswith(OURS) for name in case.ours), case.name


@pytest.mark.slow
def test_a_quick_run_of_every_case(tmp_path):
    out, lines = tmp_path / "quick.json", tmp_path / "lines.txt"
    lines.write_text("\n".join(toy.sentences(10)))
    translator = ["--translator", ROOT / "tests/training/fixtures/format_1", "--lines", lines]
    subprocess.run([sys.executable, "-m", "bench", "--quick", *translator, "--out", out], cwd=ROOT, check=True)
    rows = results.comparisons(json.loads(out.read_text())["cases"])
    assert [row.name for row in rows if not row.ratio] == []
    assert not any("base" in row.name for row in rows)


@pytest.mark.slow
@pytest.mark.mock_gpu
def test_the_script_for_a_gpu_runs_its_headline_and_leaves_an_archive(tmp_path):
    environment = {"GPU_RESULTS": str(tmp_path / "gpu"), "GPU_JOBS": "1"}
    environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    subprocess.run([ROOT / ".ci/gpu", "--quick", "--no-build"], env=os.environ | environment, check=True)
    with tarfile.open(tmp_path / "gpu.tar.gz") as archive:
        rows = results.comparisons(json.load(archive.extractfile("gpu/bench.json"))["cases"])
        assert b" passed" in archive.extractfile("gpu/replays-and-graphs.log").read()
        assert b"checks passed" in archive.extractfile("gpu/check-bfloat16.log").read()
    assert {row.topic for row in rows if row.ratio} == {
        "training step",
        "ragged attention",
        "fine-tuning",
        "generation",
    }
    assert {row.topic for row in rows if row.graphed_ratio} == {"training step", "ragged attention"}
