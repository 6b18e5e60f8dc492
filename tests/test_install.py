"""Installs from a wheel, a source distribution and a git URL, each into a new environment, as a user would."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.emulator import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the extension is for Linux")]

_NOT_INHERITED = {"FUSEDFORMER_REQUIRE_EXTENSION", "PYTHONPATH", "CUDA_HOME"}


def run(*command, cwd, succeeds=True, **environment):
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    environment = inherited | {"COLUMNS": "200", "OMP_NUM_THREADS": "1"} | environment
    done = subprocess.run(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert (done.returncode == 0) == succeeds, done.stdout
    return done.stdout


class Environment:
    """A new virtual environment that borrows this one's packages, less ours and those named in `without`."""

    def __init__(self, folder, programs=(), without=()):
        self.folder = folder / "environment"
        venv.create(self.folder, symlinks=True)
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            if not any(name in path.name for name in ("fusedformer", *without)):
                (borrowed / path.name).symlink_to(path)
        (next(self.folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(str(borrowed))
        for program in programs:
            (self.folder / "bin" / program).symlink_to(shutil.which(program))

    def run(self, program, *arguments, **options):
        """With only the environment's own programs on the PATH."""
        programs = self.folder / "bin"
        return run(programs / program, *arguments, cwd=self.folder, PATH=str(programs), **options)

    def pip(self, command, *arguments, **options):
        return self.run("python", "-m", "pip", command, "--no-deps", "--no-cache-dir", *arguments, **options)

    def assert_commands_run(self, *expected):
        assert str(self.folder) in self.run("python", "-c", "import fusedformer; print(fusedformer.__file__)")
        checked = " ".join(self.run("fusedformer", "check").split())
        for text in "checks passed", *expected:
            assert text in checked
        assert "of 200 right" in self.run("fusedformer", "demo", "--steps", "2")


@pytest.fixture
def tree(tmp_path):
    tree = tmp_path / "tree"
    for folder in "csrc", "fusedformer":
        shutil.copytree(ROOT / folder, tree / folder, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for file in "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / file, tree)
    return tree


def sdist_of(tree):
    run(sys.executable, "-c", "from setuptools.build_meta import build_sdist; build_sdist('dist')", cwd=tree)
    return next(tree.glob("dist/*.tar.gz"))


COMPILER = "gcc", "g++", "as", "ld"
WITHOUT_EITHER = "Triton not installed", "the CUDA extension was not built"


def test_a_wheel_built_from_the_sdist_with_only_gxx(tree, tmp_path):
    environment = Environment(tmp_path, COMPILER)
    environment.pip("wheel", "--wheel-dir", tmp_path, sdist_of(tree))
    (wheel,) = tmp_path.glob("*.whl")
    shipped = zipfile.ZipFile(wheel).namelist()
    assert "fusedformer/py.typed" in shipped
    assert {str(path.relative_to(tree)) for path in tree.glob("fusedformer/**/*.py")} <= set(shipped)
    environment.pip("install", wheel)
    environment.assert_commands_run("built with CUDA 13.0 for sm_80 sm_86 sm_89 sm_90 sm_100 sm_120 and PTX")


def test_the_sdist_with_no_compiler_and_no_triton(tree, tmp_path):
    environment, sdist = Environment(tmp_path, without=["triton"]), sdist_of(tree)
    refusal = environment.pip("install", sdist, succeeds=False, FUSEDFORMER_REQUIRE_EXTENSION="1")
    assert "the CUDA extension is required" in refusal
    environment.pip("install", sdist)
    environment.assert_commands_run(*WITHOUT_EITHER)


def test_a_git_url(tree, tmp_path):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in ["init"], ["add", "."], [*identity, "commit", "-m", "Everything"]:
        run("git", *arguments, cwd=tree)
    environment = Environment(tmp_path, ["git"], without=["triton"])
    environment.pip("install", f"git+{tree.as_uri()}")
    environment.assert_commands_run(*WITHOUT_EITHER)


def test_an_error_in_our_code_fails_the_build(tree, tmp_path):
    for source in (tree / "csrc").glob("*.c*"):
        source.write_text("#error planted\n")
    assert "#error planted" in Environment(tmp_path, COMPILER).pip("install", tree, succeeds=False)
