"""Nothing is recognised by its source, so the releases of transformers give one report. These tests download."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import transformers

import fusedformer as ff
from tests.adapters.padded import examples, two_layers

print(transformers.__version__)
for family in ("bert", "modernbert", "llama", "t5"):
    model = two_layers(family).train()
    print(ff.swap(model, fuse_loss=True, unpad=True, verify=examples(model)))
"""


@functools.cache
def version_and_reports(*folders):
    root = Path(__file__).parents[2]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*folders, root]))}
    run = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "swap:" not in run.stderr
    version, *reports = run.stdout.splitlines()
    return version, reports


@pytest.mark.parametrize("release", ["5.17", "5.20", "5.22", "5.24"])
def test_the_same_report_as_on_the_installed_release(release, tmp_path):
    # With its dependencies, which differ from one release to the next.
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", tmp_path]
    subprocess.run([*install, f"transformers=={release}.*"], check=True)
    version, reports = version_and_reports(tmp_path)
    assert version.startswith(f"{release}.")
    assert reports == version_and_reports()[1]
    assert sum("Unpadding ran" in line for line in reports) == 4
