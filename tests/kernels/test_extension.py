"""What lies between the ops and the CUDA C++: the guards, the fallback and the machine code."""

import contextlib
import logging
import os
import re
import subprocess
import types
from unittest import mock

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.cuda import extension
from fusedformer.kernels.cuda.loss import LossOptions, cross_entropy_rows
from fusedformer.kernels.launching import runtime
from fusedformer.ops.support import backends
from fusedformer.ops.support.backends import use_extension
from fusedformer.testing import sass
from tests.emulator import extension_running
from tests.helpers import DEVICE, randn

pytest_plugins = ["tests.emulator.fixtures"]
CPU = torch.device("cpu")
REQUIRED = os.environ.get("FUSEDFORMER_REQUIRE_EXTENSION") == "1"


def misaligned(count):
    return torch.frombuffer(bytearray(4 * count + 1), dtype=torch.float32, offset=1)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(4).half(), "given torch.float16 on cpu"),
        (torch.ones(4, device="meta"), "given torch.float32 on meta"),
        (torch.ones(5), "4 contiguous elements"),
        (torch.ones(8)[::2], r"strides \[2\]"),
        (misaligned(4), "aligned to 4 bytes"),
    ],
)
def test_a_pointer_is_checked(tensor, message):
    with pytest.raises((TypeError, ValueError), match=message):
        extension.pointer(tensor, torch.float32, CPU, 4)


def test_cpu_tensors_never_reach_the_real_extension():
    with pytest.raises(RuntimeError, match="was given cpu tensors"):
        extension.launch("cross_entropy", CPU)


@pytest.mark.skipif(DEVICE == "cuda", reason="needs the emulator")
def test_the_optimiser_refuses_a_misaligned_tensor():
    param = misaligned(4).requires_grad_()
    param.grad = torch.ones(4)
    with extension_running(), pytest.raises(ValueError, match="not aligned"):
        ff.optim.AdamW([param]).step()


@pytest.mark.usefixtures("extension_calls")
def test_a_label_out_of_range_gives_nan_in_the_kernel():
    target = torch.tensor([-1, 50, 2**32, -(2**62), 49], device=DEVICE)
    logits = randn(5, 50, trainable=False)
    losses = torch.zeros(5, device=DEVICE)
    cross_entropy_rows(losses, logits, logits, target, torch.ones_like(logits[0]), None, LossOptions(-100, 0.1))
    assert losses.isnan().tolist() == logits.isnan().all(1).tolist() == [True] * 4 + [False]


def test_a_failed_launch_raises_and_the_next_works():
    inputs = randn(2, 9), torch.zeros(2, dtype=torch.int64, device=DEVICE)
    with extension_running():
        too_much_memory = mock.patch.object(runtime, "gpu_of", return_value=runtime.Gpu("sm_90", 1, 2**20))
        with too_much_memory, pytest.raises(RuntimeError, match="cross_entropy: invalid argument"):
            ff.cross_entropy(*inputs)
        assert ff.cross_entropy(*inputs).isfinite()


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.usefixtures("extension_calls")
def test_the_current_stream_is_used():
    logits = randn(2, 9, trainable=False)
    target = torch.zeros(2, dtype=torch.int64, device=DEVICE)
    ff.cross_entropy(logits, target).item()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        assert ff.cross_entropy(logits.zero_(), target).exp().item() == pytest.approx(9)


def test_a_launch_enters_the_tensors_device_and_takes_its_stream():
    current = [0]

    @contextlib.contextmanager
    def entering(device):
        current.append(device.index)
        yield
        current.pop()

    def current_stream():
        return types.SimpleNamespace(cuda_stream=1000 + current[-1])

    seen = []
    bindings = types.SimpleNamespace(beam_step=lambda **arguments: seen.append((current[-1], arguments)))
    with (
        mock.patch.multiple(torch.cuda, device=entering, current_stream=current_stream),
        mock.patch.object(extension, "_load", return_value=bindings),
    ):
        extension.launch("beam_step", torch.device("cuda", 3), k=2)
    assert seen == [(3, {"k": 2, "stream": 1003})]


@pytest.mark.usefixtures("extension_calls")
def test_rows_beyond_32_bit_offsets():
    """The gaps are never touched, so on a CPU they take no memory."""
    near = randn(3, 40, dtype=torch.bfloat16, trainable=False)
    target = torch.arange(3, device=DEVICE)
    far = torch.empty_strided(near.shape, (2**30 + 8, 1), dtype=near.dtype, device=DEVICE).copy_(near)
    for run in (
        lambda logits: ff.cross_entropy(logits, target, reduction="none"),
        lambda logits: ff.beam_step(logits[None], torch.zeros(1, 3, device=DEVICE), 20),
        lambda logits: ff.beam_step(logits[:, None], torch.zeros(3, 1, device=DEVICE), 2),
    ):
        torch.testing.assert_close(run(far), run(near), rtol=0, atol=0)


def stub(problem):
    return {"return_value": types.SimpleNamespace(build="for a test", device_problem=lambda: problem)}


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        ({"side_effect": ModuleNotFoundError}, "was not built"),
        ({"side_effect": ImportError("file too short")}, "does not load (file too short)"),
        (stub("the driver is too old"), "cannot run here (the driver is too old)"),
        (stub(""), None),
    ],
)
def test_a_gpu_without_the_extension_steps_down_and_says_why_once(load, reason, caplog):
    on_gpu = types.SimpleNamespace(is_cpu=False, is_cuda=True, dtype=torch.float32, device=torch.device("cuda", 0))
    backends.log_once.cache_clear()
    with (
        mock.patch.object(extension, "_load", **load),
        mock.patch.object(extension, "why_unusable", extension.why_unusable.__wrapped__),
        mock.patch.object(backends, "_why_gpu_is_unusable", return_value=None),
        mock.patch.multiple(torch.cuda, is_available=lambda: True, current_device=lambda: 0, device=mock.MagicMock()),
        caplog.at_level(logging.WARNING, "fusedformer"),
    ):
        assert [use_extension("op", on_gpu) for _ in range(2)] == [reason is None] * 2
        assert [reason in message for message in caplog.messages] == ([True] if reason else [])
        assert (reason or "built for a test; usable") in extension.status()
        if reason:
            with ff.backend("kernels"), pytest.raises(RuntimeError, match=re.escape(reason)):
                use_extension("op", on_gpu)


@pytest.mark.skipif(not (REQUIRED or extension.is_built()), reason="the CUDA extension is not built")
def test_the_built_extension_has_every_architecture_and_no_spills():
    import triton

    assert extension.is_built(), extension.status()
    assert "sm_80 sm_86 sm_89 sm_90 sm_100 sm_120 and PTX" in extension.module().build
    if DEVICE == "cpu":
        assert extension.module().device_problem()

    def dump(option):
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, option, extension.module().__file__]
        ).decode()

    assert "PTX file" in dump("--list-ptx")
    stacks = {}
    for section in dump("--dump-resource-usage").split("Fatbin elf code")[1:]:
        stacks.setdefault(re.search(r"arch = (\w+)", section)[1], []).extend(re.findall(r"STACK:(\d+)", section))
    kernels = len(stacks["sm_90"])
    assert kernels > 10
    assert stacks == {f"sm_{number}": ["0"] * kernels for number in (80, 86, 89, 90, 100, 120)}


@pytest.mark.slow
@pytest.mark.skipif(not (REQUIRED or extension.is_built()), reason="the CUDA extension is not built")
def test_the_loss_takes_at_most_20_instructions_a_logit():
    """In the plain bf16 kernel for sm_90, over the two loops that take exponentials."""
    import triton

    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-arch=sm_90", extension.module().__file__]
    functions = subprocess.check_output(command, text=True).split("Function : ")
    (listing,) = (function for function in functions if "cross_entropy_kernelI13__nv_bfloat16Lb0ELb0E" in function)
    first, second = (loop for loop in sass.inner_loops(sass.parse(listing)) if "MUFU.EX2" in loop)
    assert (len(first) + len(second)) / second.count("MUFU.EX2") <= 20
