import contextlib
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from fusedformer.ops.support import backends
from tests import mock_gpu
from tests.helpers import names


def norm(x):
    return ff.add_rms_norm(x, None, None, dropout_p=0.5)


def leaf(dtype=torch.float32):
    return torch.randn(3, 8, dtype=dtype, requires_grad=True)


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="name must be 'kernels' or 'torch', not 'triton'"):
        ff.backend("triton")


def test_scopes_nest_and_end_even_on_an_error():
    with ff.testing.interpret() as launches:
        with pytest.raises(KeyError), ff.backend("torch"):
            raise KeyError(norm(leaf()))
        assert not launches
        norm(leaf())
    norm(leaf())
    assert names(launches) == ["norm_forward"]


def test_blocks_may_end_in_any_order_as_those_of_two_threads_do():
    first, second = ff.backend("torch"), ff.backend("kernels")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert backends.forced_backend() == "kernels"
    second.__exit__(None, None, None)
    assert backends.forced_backend() is None


def test_forced_kernels_raise_where_none_applies():
    with ff.backend("kernels"):
        with pytest.raises(
            RuntimeError, match="add_rms_norm: the kernels backend is forced, but the tensors are on cpu"
        ):
            norm(leaf())
        with ff.testing.interpret(), pytest.raises(RuntimeError, match=r"no kernel for torch\.float64"):
            norm(leaf(torch.float64))


def test_a_step_down_is_logged_once_and_the_cpu_is_not_one(caplog):
    backends.log_once.cache_clear()
    with caplog.at_level(logging.WARNING, "fusedformer"):
        norm(leaf())
        with ff.testing.interpret():
            norm(leaf(torch.float64))
            norm(leaf(torch.float64))
    assert caplog.messages == ["add_rms_norm: using the torch path, because there is no kernel for torch.float64"]


def test_backward_uses_the_backend_of_its_forward():
    with ff.testing.interpret() as launches:
        with ff.backend("torch"):
            by_torch = norm(leaf())
        by_torch.sum().backward()
        by_kernels = norm(leaf())
        with ff.backend("torch"):
            by_kernels.sum().backward()
    assert names(launches) == ["norm_forward", "norm_backward"]


def test_a_kernel_backward_on_the_cpu_outside_the_interpreter_raises():
    with ff.testing.interpret():
        out = norm(leaf())
    with pytest.raises(RuntimeError, match=r"outside ff\.testing\.interpret"):
        out.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("first", "second"), [("kernels", "torch"), ("torch", "kernels")])
def test_recomputing_a_checkpoint_under_the_other_backend_raises(first, second, reentrant):
    with ff.testing.interpret():
        with ff.backend(first):
            out = checkpoint(norm, leaf(), use_reentrant=reentrant)
        with ff.backend(second), pytest.raises(RuntimeError, match="recomputed under the other backend"):
            out.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_may_choose_its_own_backend(reentrant):
    def by_torch(x):
        with ff.backend("torch"):
            return norm(x)

    x = leaf()
    with ff.testing.interpret() as launches:
        checkpoint(by_torch, x, use_reentrant=reentrant).sum().backward()
    assert x.grad is not None
    assert not launches


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_block_that_ended_in_one_thread_does_not_trip_a_checkpoint_in_another(device, reentrant):
    def step():
        checkpoint(norm, leaf().to(device), use_reentrant=reentrant).sum().backward()

    def step_in_a_block():
        with ff.backend("torch"):
            step()

    with ff.testing.interpret() if device == "cpu" else contextlib.nullcontext():
        for work in step_in_a_block, step:
            with ThreadPoolExecutor(1) as new_thread:
                new_thread.submit(work).result()


@pytest.mark.gpu
def test_the_guard_reaches_the_thread_in_which_a_gpus_backward_runs():
    with ff.backend("torch"):
        out = checkpoint(norm, leaf().cuda(), use_reentrant=True)
    with pytest.raises(RuntimeError, match="recomputed under the other backend"):
        out.sum().backward()


def test_the_torch_path_needs_no_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch, fusedformer as ff
x = torch.randn(1, 2, 8, 8, requires_grad=True)
hidden = ff.feed_forward(ff.attention(x, x, x, causal=True), x[0, 0], None, x[0, 1], None)
ff.add_layer_norm(hidden, x, None, None, dropout_p=0.1).sum().backward()
assert x.grad is not None and not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.skipif(bool(mock_gpu.why_unavailable()), reason="needs the mock GPU")
@pytest.mark.parametrize("compiler", [None, "/bin/false"], ids=["no compiler", "one that fails"])
def test_a_gpu_machine_that_cannot_compile_c_takes_the_torch_path(compiler, tmp_path):
    script = "import torch, fusedformer as ff; ff.add_rms_norm(torch.empty(8, 64, device='cuda'), None, None)"
    environment = mock_gpu.environment(arithmetic=False) | {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    environment.pop("CC", None)
    if compiler:
        environment["CC"] = compiler
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "add_rms_norm: using the torch path, because Triton cannot build its launcher" in done.stderr
