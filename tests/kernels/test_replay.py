"""A replayed launch against the ordinary one: the same bytes reach the driver, for calls that Triton tells apart."""

import contextlib
import gc
import random
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
import triton

import fusedformer as ff
from fusedformer.kernels.launching import bound, launch, replay, tiles
from fusedformer.testing.launches import record_replays
from tests import mock_gpu
from tests.helpers import OpCalls, randn
from tests.mock_gpu import driver
from tests.ops import blocks
from tests.ops.inputs import norm_inputs
from tests.ops.test_contract import EXAMPLES, results
from tests.transformer import models

on_the_mock = pytest.mark.mock_gpu(arithmetic=False)


def ordinary_launches():
    return mock.patch.object(replay, "launches_are_unwatched", return_value=False)


def step(op, inputs):
    outputs = op(**inputs)
    leaves = [value for value in inputs.values() if getattr(value, "requires_grad", False)]
    upstream = [torch.empty_like(output) for output in outputs]
    return [*outputs, *upstream, *(torch.autograd.grad(outputs, leaves, upstream, retain_graph=True) if leaves else ())]


def as_the_driver_sees(function):
    """A call's launches, matmuls and results. An address is (its allocation's order of appearance, offset)."""
    with driver.recording() as launches, keeping_memory() as (matmuls, _kept):
        outputs = function()
        blocks_in_use = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    order = {}

    def named(word):
        for block in blocks_in_use:
            if 0 <= word - block["address"] < block["size"]:
                return order.setdefault(block["address"], len(order)), word - block["address"]
        return word

    def described(values):
        return [(named(x.data_ptr()), x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in values]

    def with_addresses_named(launch):
        return launch._replace(parameters=[named(int.from_bytes(word, "little")) for word in launch.parameters])

    return list(map(with_addresses_named, launches)), list(map(described, matmuls)), described(outputs)


@contextlib.contextmanager
def keeping_memory():
    """Yields torch's calls with their arguments, and all buffers: while those live, no address serves two."""
    matmuls = []
    kept = []
    allocate = replay._torch_compat.gpu_allocator()
    run = replay._TorchCall.run
    fresh = replay.runtime.fresh
    call = replay.runtime.call

    def keep(tensor):
        kept.append(tensor)
        return tensor

    def ordinary_call(function, *arguments):
        matmuls.append((function, *arguments))
        return keep(call(function, *arguments))

    def replayed_call(step, memory, *others):
        matmuls.append((step.function, *step.arguments.filled(memory)))
        run(step, memory, *others)
        kept.extend(memory)

    with (
        mock.patch.object(replay._torch_compat, "gpu_allocator", return_value=lambda *layout: keep(allocate(*layout))),
        mock.patch.multiple(replay.runtime, fresh=lambda buffer: keep(fresh(buffer)), call=ordinary_call),
        mock.patch.object(replay._TorchCall, "run", replayed_call),
    ):
        yield matmuls, kept


def assert_replays_as_launched(op, recorded_inputs, inputs):
    step(op, recorded_inputs)
    with record_replays() as replays:
        replayed = as_the_driver_sees(lambda: step(op, inputs))
    with ordinary_launches():
        assert replayed == as_the_driver_sees(lambda: step(op, inputs))
    return len(replays), sum(launch.kind == "Triton" for launch in replayed[0])


QUICK = "layer norm", "attention block"


@on_the_mock
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in EXAMPLES]
)
def test_a_replay_on_other_tensors_sends_the_bytes_that_triton_would(name):
    op = EXAMPLES[name] if name == "decode" else EXAMPLES[name].with_dropout()
    replays, launches = assert_replays_as_launched(op, op.make_inputs(torch.float16), op.make_inputs(torch.float16))
    assert replays == launches > 0


@on_the_mock
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in EXAMPLES]
)
def test_a_capture_launches_the_kernels_that_its_eager_warm_up_has_loaded(name):
    """A driver may refuse to load a kernel during a capture."""
    op = EXAMPLES[name] if name == "decode" else EXAMPLES[name].with_dropout()
    inputs = op.make_inputs(torch.float16)

    def kernels_of(scope):
        with scope, driver.recording() as launches:
            step(op, inputs)
        return [(x.name, x.grid, x.threads, x.shared_memory) for x in launches if x.kind == "Triton"]

    stream = torch.cuda.Stream()
    warm_up = kernels_of(torch.cuda.stream(stream))
    assert kernels_of(torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream)) == warm_up


@on_the_mock
@pytest.mark.slow
def test_a_replay_under_autocast_repeats_the_casts_and_matmuls():
    op = torch.autocast("cuda", torch.bfloat16)(EXAMPLES["feed-forward block"].__call__)
    replays, launches = assert_replays_as_launched(op, *(blocks.feed_forward_inputs(torch.float32) for _ in range(2)))
    assert replays == launches > 0


@on_the_mock
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cross", "rope"])
def test_a_replay_finds_the_views_of_inputs_that_lie_inside_one_buffer(kind):
    def make_inputs(gap):
        inputs = blocks.attention_inputs(torch.float16)
        if kind == "cross":
            inputs["memory"] = randn(2, 5, blocks.WIDTH, dtype=torch.float16)
        else:
            inputs |= {name: randn(5, 8, trainable=False) for name in ("cos", "sin")}
            inputs |= blocks.norm_inputs("q_norm", torch.float16, 16, bias=False)
        flat = torch.empty(2**16, dtype=torch.float16, device="cuda")  # as FSDP holds parameters
        for place, (name, x) in enumerate(inputs.items()):
            if x.requires_grad:
                inputs[name] = flat[place * gap :][: x.numel()].view(x.shape).requires_grad_()
        return inputs

    op = EXAMPLES["attention block"].with_dropout()
    replays, launches = assert_replays_as_launched(op, make_inputs(1024), make_inputs(2048))
    assert replays == launches > 0


@on_the_mock
def test_a_recording_of_one_tensor_in_two_places_does_not_serve_two_tensors():
    op = EXAMPLES["layer norm"]
    inputs = norm_inputs(dtype=torch.float16)
    assert_replays_as_launched(op, inputs | {"residual": inputs["x"]}, inputs)


@on_the_mock
def test_an_operand_that_the_launcher_copies_is_copied_each_time():
    op = EXAMPLES["layer norm"]
    inputs = norm_inputs(dtype=torch.float16)
    inputs["weight"] = randn(96, dtype=torch.float16)[::2]
    with torch.no_grad(), record_replays() as replays:
        op(**inputs), op(**inputs)
    assert not replays


@on_the_mock
def test_tensors_that_only_the_dispatcher_can_resolve_go_through_it():
    x = randn(5, 48, dtype=torch.float16, trainable=False)
    escaped = []
    torch.func.grad(lambda x: escaped.append(x.detach()) or x.sum())(x)
    ff.add_layer_norm(x, None, None, None)
    with driver.recording() as launches:
        ff.add_layer_norm(escaped[0], None, None, None)
        ff.add_layer_norm(x._neg_view(), None, None, None)
    assert [launch.kind for launch in launches] == ["Triton", "torch", "Triton"]


@contextlib.contextmanager
def triton_run_replaced():
    with mock.patch.object(triton.JITFunction, "run", autospec=True, side_effect=triton.JITFunction.run) as run:
        yield
    assert run.called


@contextlib.contextmanager
def launch_hook_set():
    triton.knobs.runtime.launch_enter_hook.add(hook := mock.Mock())
    yield
    triton.knobs.runtime.launch_enter_hook.remove(hook)
    assert hook.called


@on_the_mock
@pytest.mark.parametrize(
    "scope",
    [
        triton_run_replaced,
        launch_hook_set,
        ff.testing.record_launches,
        tiles.override,
    ],
    ids=["run replaced", "launch hook", "record_launches", "other tiles"],
)
def test_the_ordinary_launch_is_kept_for(scope):
    inputs = norm_inputs(dtype=torch.float16)
    ff.add_layer_norm(**inputs)
    with record_replays() as replays:
        ff.add_layer_norm(**inputs)
        with scope():
            ff.add_layer_norm(**inputs)
    assert len(replays) == 1


@on_the_mock
def test_a_launcher_that_takes_other_arguments_costs_only_the_replay(caplog):
    def refusing(*arguments, stock=bound.BoundLaunch):
        compiled = mock.Mock(run=mock.Mock(side_effect=TypeError("function takes exactly 14 arguments")))
        return stock(compiled, *arguments[1:])

    inputs = norm_inputs(rows=11, dtype=torch.float16)
    with tiles.override(), mock.patch.object(replay, "BoundLaunch", refusing), driver.recording() as launches:
        for _ in range(3):
            ff.add_layer_norm(**inputs)
    assert [launch.kind for launch in launches] == ["Triton"] * 3
    assert caplog.text.count("launches are not replayed") == 1


@on_the_mock
def test_a_dispatch_mode_sees_a_recorded_block_s_ops():
    op = EXAMPLES["attention block"]
    inputs = op.make_inputs(torch.float16)
    step(op, inputs)
    with OpCalls() as calls:
        step(op, inputs)
    assert {"attention_forward", "addmm", "norm_backward", "column_sums"} <= set(calls.names())


@on_the_mock
def test_a_replay_goes_to_the_current_stream_and_each_thread_records_its_own():
    inputs = norm_inputs(dtype=torch.float16)
    stream = torch.cuda.Stream()
    ff.add_layer_norm(**inputs)
    with record_replays() as replays, driver.recording() as launches:
        with torch.cuda.stream(stream):
            ff.add_layer_norm(**inputs)
        thread = threading.Thread(target=ff.add_layer_norm, kwargs=inputs)
        thread.start()
        thread.join()
    assert len(replays) == 1
    assert [launch.stream for launch in launches] == [stream.cuda_stream, driver.current_stream()]


@pytest.mark.slow
@pytest.mark.skipif(bool(mock_gpu.why_unavailable()), reason="needs the mock GPU")
def test_a_gpu_that_is_not_the_current_one_replays_too():
    script = """
import torch, fusedformer as ff
from fusedformer.testing.launches import record_replays
x = torch.randn(4, 64).to("cuda:1")
with record_replays() as replays:
    outputs = [ff.add_rms_norm(x, None, None) for _ in range(3)]
assert len(replays) == 2 and torch.cuda.current_device() == 0
assert outputs[2].device == x.device and torch.equal(outputs[0], outputs[2])
"""
    subprocess.run([sys.executable, "-c", script], env=mock_gpu.environment() | {"MOCK_GPU_COUNT": "2"}, check=True)


@on_the_mock
@pytest.mark.slow
def test_batches_of_like_sizes_share_the_blocks_recordings():
    model = models.build(d_model=64, num_heads=2)

    def train_on(lengths):
        source, target = (ff.Packed.from_lengths(torch.full((sum(lengths),), 3), lengths).to("cuda") for _ in range(2))
        with torch.autocast("cuda", torch.bfloat16), mock.patch.object(launch, "run_kernel", spy):
            model(source, target, target).backward()

    stock = launch.run_kernel
    launched = []

    def spy(kernel, *arguments):
        launched.append(kernel.__name__)
        stock(kernel, *arguments)

    with mock.patch.object(replay, "launches_are_unwatched", return_value=True):
        train_on([20, *[3] * 17])
        assert "attention_short_backward" in launched
        launched.clear()
        train_on([29, *[4] * 16])
    assert not launched


@on_the_mock
def test_recordings_are_bounded_and_hold_no_gpu_memory(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_RECORDINGS", 4)
    recordings = replay.Recordings(lambda arguments: ff.add_layer_norm(*arguments))
    gc.collect()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        for rows in range(2, 12):
            recordings.run(list(norm_inputs(rows, dtype=torch.float16).values()))
    assert len(recordings._recordings) == 4
    assert torch.cuda.memory_allocated() == before


def draw_matrix(generator, rows, width):
    dtype = generator.choice([torch.float16, torch.float16, torch.float32])
    start = generator.choice([0, 0, 1, 8])
    step = generator.choice([1, 1, 2])
    gap = generator.choice([0, 0, 1, 16])
    return torch.empty(4096, dtype=dtype).as_strided((rows, width), (width * step + gap, step), start)


def test_calls_with_one_key_are_one_kernel_to_triton_s_own_binder():
    """The calls differ in what Triton specialises on: dtypes, alignment, sizes and strides of 1 or 16, options."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    generator = random.Random(0)
    backend = make_backend(GPUTarget("cuda", 90, 32))
    kernels_by_key = {}
    keys = []

    def specialise(kernel, programs, arguments, options):
        _, specialisation, _ = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments)
        kernels_by_key.setdefault(keys[-1], set()).add(repr((programs, specialisation, options)))

    def record(self, arguments, stock=replay.Recordings.record):
        keys.append(replay.key_of(arguments, [], []))
        return stock(self, arguments)

    with (
        ff.testing.interpret(),
        mock.patch.object(launch, "run_kernel", specialise),
        mock.patch.object(replay.Recordings, "record", record),
    ):
        for _ in range(600):
            x = draw_matrix(generator, generator.choice([1, 16]), generator.choice([1, 16]))
            ff.add_rms_norm(x, generator.choice([None, x]), None, dropout_p=generator.choice([0, 0.5]))
    assert len(kernels_by_key) < len(keys) / 2, "few keys were drawn twice"
    assert len(set().union(*kernels_by_key.values())) > 50
    assert all(len(kernels) == 1 for kernels in kernels_by_key.values())


@pytest.mark.gpu
@pytest.mark.parametrize("op", EXAMPLES.values(), ids=EXAMPLES)
def test_a_replay_gives_the_ordinary_result_bit_for_bit(op):
    recorded_inputs = op.make_inputs(torch.float16)
    inputs = op.make_inputs(torch.float16)
    kept = results(op, recorded_inputs)  # so that the replay gets other addresses
    with record_replays() as replays:
        replayed = results(op, inputs)
    with ordinary_launches():
        torch.testing.assert_close(replayed, results(op, inputs), rtol=0, atol=0)
    assert replays
    assert not torch.equal(kept[0], replayed[0])
