"""The extension's tests again, in a process of their own, under each sanitizer."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.emulator import ROOT, build
from tests.helpers import DEVICE

pytestmark = pytest.mark.slow

RUNTIMES = {"address,undefined": "libasan.so", "thread": "libtsan.so"}
FILES = ["tests/ops/test_loss.py", "tests/ops/test_beams.py", "tests/test_optim.py", "tests/kernels/test_extension.py"]
# The tests that launch a kernel, less those that spend their time in torch's compiler and profiler.
KERNEL_TESTS = "(extension- or extension] or two_launches or in_the_kernel) and not (compiles or fakes or count_of)"


def run_tests(files, selection, launcher=(), **environment):
    command = [*launcher, sys.executable, "-m", "pytest", "-qsx", "-p", "no:cacheprovider", *files, "-k", selection]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    return subprocess.run(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def run_sanitized(sanitizer, files, selection, csrc=ROOT / "csrc"):
    # Python is not linked with libstdc++, and a sanitizer must find it at start-up to let exceptions through.
    libraries = RUNTIMES[sanitizer], "libstdc++.so"
    paths = [subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip() for name in libraries]
    return run_tests(
        files,
        f"({selection}) and not gpu",  # those tests run in another process, on the mock
        FUSEDFORMER_EMULATOR=str(build(sanitizer, csrc)),
        LD_PRELOAD=" ".join(paths),
        ASAN_OPTIONS="detect_leaks=0",
        TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1",
        CUDA_VISIBLE_DEVICES="",
    )


@pytest.mark.parametrize("sanitizer", RUNTIMES)
def test_the_kernels_are_clean(sanitizer):
    run = run_sanitized(sanitizer, FILES, KERNEL_TESTS)
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize(
    ("sanitizer", "file", "right", "wrong", "report"),
    [
        ("address,undefined", "cross_entropy.cu", "thread < edges", "thread <= edges", "heap-buffer-overflow"),
        ("thread", "common.cuh", "__syncthreads();  // the next call", "//", "data race"),
    ],
    ids=["overflow", "missing barrier"],
)
def test_a_planted_fault_is_reported(sanitizer, file, right, wrong, report, tmp_path):
    csrc = shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    (csrc / file).write_text((csrc / file).read_text().replace(right, wrong))
    run = run_sanitized(sanitizer, FILES[:1], "extension-9001-float32", csrc)
    assert run.returncode != 0
    assert report in run.stdout


@pytest.mark.skipif(DEVICE != "cuda" or not shutil.which("compute-sanitizer"), reason="needs a GPU and its toolkit")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_kernels_are_clean_on_the_gpu(tool):
    launcher = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--kernel-name", "kns=fusedformer"]
    selection = f"{KERNEL_TESTS} and not (cuda_graph or two_launches)"
    run = run_tests(FILES, selection, launcher, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert run.returncode == 0, run.stdout
