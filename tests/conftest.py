"""One suite for every machine: kernels run on the GPU where there is one, and in the interpreter otherwise."""

import gc
import os

import pytest
import torch

import fusedformer as ff
from tests.helpers import kernels_running
from tests.mock_gpu import plugin

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
_THREADS = torch.get_num_threads()
_MAY_BE_ABSENT = "ctranslate2", "datasets", "expecttest", "sentencex"

os.environ["FUSEDFORMER_TUNING_DIR"] = os.path.join(os.path.dirname(__file__), "no tuning")  # test the shipped tiles


def pytest_configure(config):
    plugin.register(config)


def pytest_collection_finish():
    """Spares each later full garbage collection a walk through all that torch and transformers have imported."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A test that needs one of the packages that a GPU machine may lack is skipped without it."""
    report = yield
    error = call.excinfo and call.excinfo.value
    while error and not (isinstance(error, ModuleNotFoundError) and error.name in _MAY_BE_ABSENT):
        error = error.__cause__ or error.__context__
    if error:
        report.outcome = "skipped"
        report.longrepr = str(item.path), item.location[1], f"needs {error.name}"
    return report


@pytest.fixture(autouse=True)
def _repeatable():
    torch.manual_seed(0)
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    if torch.get_num_threads() != _THREADS:  # opening a CTranslate2 model changes it, and with it the order of sums
        torch.set_num_threads(_THREADS)


@pytest.fixture(autouse=True)
def _replace_a_worker_whose_gpu_has_faulted():
    """After a stray access or a device-side assertion, every later CUDA call in that process would fail."""
    yield
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except torch.AcceleratorError:
            os._exit(1)


@pytest.fixture
def launches():
    """Forces the kernels, and fails the test unless a Triton kernel ran."""
    with kernels_running() as launched:
        yield launched
    assert launched, "no kernel ran"


@pytest.fixture(params=["kernels", "torch"])
def backend(request):
    """Runs the test once on each backend."""
    if request.param == "kernels":
        request.getfixturevalue("launches")
    with ff.backend(request.param):
        yield request.param


@pytest.fixture(params=["kernels", "torch"])
def idle_backend(request):
    """`backend`, for input so empty that no kernel need run."""
    with kernels_running(), ff.backend(request.param):
        yield request.param


@pytest.fixture
def two_buckets(monkeypatch):
    """Sends a small packed batch the way of a large one, through both length buckets of the short attention kernels."""
    monkeypatch.setattr("fusedformer.kernels.attn.tiling._ROWS_PER_SM_FOR_TWO_BUCKETS", 0)
