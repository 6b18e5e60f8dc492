import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from bench import __main__ as command
from bench import page
from bench.case import OURS, Case, Setting
from bench.cases import all_cases
from bench.measure import Measurement
from tests.helpers import DEVICE

NAMES = ["norm/small", "norm/large", "loss/small"]


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command on three made-up cases, and returns its output and the cases that it measured."""
    measured = []

    def measure(case, setting):
        measured.append(case.name)
        if case.name in run.interrupt_at:
            raise KeyboardInterrupt
        peers = {"torch": Measurement(median_ms=3), "Liger": Measurement(unable="absent")}
        return {OURS: Measurement(median_ms=2, unable=run.fault), **peers}

    def run(*arguments, code=0):
        measured.clear()
        result = CliRunner().invoke(command.app, ["run", "--out", str(run.out), *arguments])
        assert result.exit_code == code, result.output
        return " ".join(result.output.replace("│", "").split()), list(measured)

    run.out, run.interrupt_at, run.fault = tmp_path / "cpu.json", (), None
    run.saved = lambda: [result["name"] for result in json.loads(run.out.read_text())["cases"]]
    ceilings = {"bytes": 1e9, "flops": {"torch.float32": 1e12, "torch.bfloat16": 2e12}}
    monkeypatch.setattr(command, "all_cases", lambda _: [Case(name, {}, target=2, bytes=10**6) for name in NAMES])
    monkeypatch.setattr(command, "measure", measure)
    monkeypatch.setattr(command, "measure_ceilings", lambda _: ceilings)
    monkeypatch.setattr(command, "plot_ratios", lambda *_: None)
    return run


def test_cases_are_picked_by_name_and_added_to_the_file(bench):
    assert bench("--list", "small") == ("norm/small loss/small", [])
    assert bench("loss")[1] == ["loss/small"]
    output, measured = bench("large")
    assert (measured, bench.saved()) == (["norm/large"], NAMES[1:])
    assert "norm/large 1.50x 2x missed 50%" in output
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


def test_a_fault_of_ours_fails_the_command_after_the_other_cases(bench):
    bench.fault = "wrong result"
    output, measured = bench(code=1)
    assert measured == NAMES
    assert "fusedformer failed in: norm/small" in output


def test_the_page_keeps_its_prose_and_gets_new_tables(bench):
    bench()
    text = "Before\n<!-- bench: timings -->\ntyped\n<!-- end -->\nBetween\n<!-- bench: steps -->\n<!-- end -->\n"
    filled = page.filled(text, bench.out.parent)
    assert "typed" not in filled
    assert "| loss/small | 1.50x | 2x missed | 50% | 2.00 (0%) | 3.00 (0%) torch |" in filled
    assert "Not timed in 2 cases: Liger (absent)." in filled
    assert filled.startswith("Before\n")
    assert filled.endswith("Between\n<!-- bench: steps -->\n\nNot measured yet.\n\n<!-- end -->\n")
    assert page.filled(filled, bench.out.parent) == filled


def test_the_published_tables_are_those_of_the_results():
    text = page.PAGE.read_text()
    assert "<!-- bench: timings -->" in text
    assert page.filled(text, page.RESULTS) == text, "run `python -m bench docs`"


@pytest.mark.slow
def test_every_case_has_a_name_of_its_own_and_a_peer():
    cases = list(all_cases(Setting(torch.device(DEVICE), quick=False)))
    assert len({case.name for case in cases}) == len(cases) > 10
    for case in cases:
        assert {name.startswith(OURS) for name in case.contenders} == {False, True}, case.name


@pytest.mark.slow
def test_a_quick_run_of_every_case(tmp_path):
    out = tmp_path / "quick.json"
    subprocess.run([sys.executable, "-m", "bench", "--quick", "--out", out], cwd=page.PAGE.parents[1], check=True)
    cases = json.loads(out.read_text())["cases"]
    assert [case["name"] for case in cases if not case["ratio"]] == []
    plot = out.with_suffix(".svg").read_text()
    assert all(case["name"] in plot for case in cases)
