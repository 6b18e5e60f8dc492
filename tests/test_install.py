"""`pip install .` from a source distribution, with and without a compiler."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.emulator import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the extension is for Linux")]

USE = """
import torch, fusedformer as ff
from fusedformer.kernels import extension
print(ff.__file__, extension.is_built(), extension.status(), ff.cross_entropy(torch.zeros(4), torch.tensor(1)).exp())
"""


def run(*arguments, cwd, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "FUSEDFORMER_REQUIRE_EXTENSION"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env=inherited | environment, **output)


@pytest.fixture
def source(tmp_path):
    """An unpacked source distribution, so that a file missing from it shows."""
    tree = tmp_path / "tree"
    for folder in "csrc", "fusedformer":
        shutil.copytree(ROOT / folder, tree / folder)
    for file in "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE":
        shutil.copy(ROOT / file, tree)
    packed = run("-c", "from setuptools.build_meta import build_sdist; build_sdist('dist')", cwd=tree)
    assert packed.returncode == 0, packed.stdout
    shutil.unpack_archive(next(tree.glob("dist/*.tar.gz")), tmp_path, filter="data")
    return next(tmp_path.glob("fusedformer-*"))


def install(source, **environment):
    return run("-m", "pip", "install", "--no-deps", "--target", source.parent / "site", ".", cwd=source, **environment)


def assert_installs(source, expected, **environment):
    installed = install(source, **environment)
    assert installed.returncode == 0, installed.stdout
    site = source.parent / "site"
    used = run("-c", USE, cwd=site).stdout
    assert f"{site}/fusedformer/__init__.py {expected}" in used
    assert "tensor(4." in used


def test_gxx_is_enough(source, tmp_path):
    folder = tmp_path / "bin"
    folder.mkdir()
    for program in "gcc", "g++", "as", "ld":
        (folder / program).symlink_to(shutil.which(program))
    assert_installs(source, "True built with CUDA 13.0 for sm_80", PATH=str(folder), CUDA_HOME=str(folder))


def test_no_compiler_is_enough_unless_the_extension_is_required(source, tmp_path):
    refused = install(source, PATH=str(tmp_path), FUSEDFORMER_REQUIRE_EXTENSION="1")
    assert refused.returncode != 0
    assert "the CUDA extension is required" in refused.stdout
    assert_installs(source, "False the CUDA extension was not built", PATH=str(tmp_path))


def test_an_error_in_our_code_fails_the_build(source):
    (source / "csrc/common.cuh").write_text("#error planted\n")
    failed = install(source)
    assert failed.returncode != 0
    assert "#error planted" in failed.stdout
