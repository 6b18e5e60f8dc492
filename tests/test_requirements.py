"""What the package asks of an environment."""

import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.emulator import ROOT


def test_installing_downgrades_nothing():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [listed for name, listed in project["optional-dependencies"].items() if name != "lint"]
    for listed in project["dependencies"], *extras:
        for requirement in map(Requirement, listed):
            assert all(bound.operator == ">=" for bound in requirement.specifier), requirement


def without_optional_packages(code):
    absent = "import sys; sys.modules.update(dict.fromkeys(['sentencex', 'ctranslate2', 'expecttest', 'datasets']))"
    done = subprocess.run([sys.executable, "-c", f"{absent}\n{code}"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


@pytest.mark.slow
def test_the_suite_collects_without_the_packages_that_a_gpu_machine_may_lack():
    without_optional_packages("import pytest; sys.exit(pytest.main(['--collect-only', '-q', '-pno:cacheprovider']))")


@pytest.mark.slow
def test_generation_has_a_peer_without_them(tmp_path):
    arguments = ["run", "--quick", "generation/", "--out", str(tmp_path / "bench.json")]
    without_optional_packages(f"from bench.__main__ import app; app({arguments})")
