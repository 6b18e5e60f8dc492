import contextlib

import pytest

from tests.emulator import extension_running, torch_path_running
from tests.helpers import kernels_running


@pytest.fixture(params=["kernels", "torch"])
def running(request):
    """`with running(op) as launches:` runs `op` on each backend in turn, be its kernels Triton or CUDA C++."""

    @contextlib.contextmanager
    def scope(op):
        if request.param == "torch":
            with torch_path_running():
                yield []
        else:
            with extension_running() if "cross_entropy" in op or op == "beam_step" else kernels_running() as launches:
                yield launches

    scope.kernels = request.param == "kernels"
    return scope
