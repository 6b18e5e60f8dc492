"""The interpreter's repairs and checks, on kernels that are right or wrong by design."""

import pytest
import torch
import triton
import triton.language as tl

import fusedformer as ff
from fusedformer.kernels.launching import runtime
from fusedformer.kernels.launching.launch import launch
from fusedformer.kernels.launching.runtime import Tile
from fusedformer.testing.memory_checks import KernelFault


def interpreted(kernel, programs, *args, **options):
    with ff.testing.interpret() as launches:
        launch(kernel, programs, Tile(1, 1, warps=1), args[0], *args, **options)
    return launches[0]


@triton.jit
def copy(source, target, source_step, target_step, count):
    lanes = tl.arange(0, 8)
    values = tl.load(source + tl.program_id(0) * source_step + lanes, lanes < count)
    tl.store(target + tl.program_id(0) * target_step + lanes, values)


@triton.jit
def multiply_add(a, b, out):
    lanes = tl.arange(0, 256)
    x = tl.load(a + lanes)
    y = tl.load(b + lanes)
    tl.store(out + lanes, tl.where(x < y, x * y + x, y))


@triton.jit
def product(a, b, out):
    tile = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + tile, tl.dot(tl.load(a + tile), tl.load(b + tile)))


@triton.jit
def last_square(out, start, factor):
    for index in range(start, start + 2):
        tl.store(out, (index * index).to(tl.float32) * factor.to(tl.float32))


@triton.jit
def reverse_in_place(buffer, out, BARRIER: tl.constexpr):
    lanes = tl.arange(0, 8)
    tl.store(buffer + lanes, lanes)
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + lanes, tl.load(buffer + 7 - lanes))


@triton.jit
def require_positive(value):
    tl.device_assert(tl.load(value) > 0, "not positive")


def test_bf16_arithmetic_and_comparison_are_torch_s():
    a, b, out = torch.randn(3, 256).bfloat16()
    interpreted(multiply_add, 1, a, b, out)
    assert torch.equal(out, torch.where(a < b, a * b + a, b))


def test_a_cast_to_bf16_rounds_to_nearest():
    source = torch.randn(64)
    target = torch.empty(64, dtype=torch.bfloat16)
    interpreted(copy, 8, source, target, 8, 8, 8)
    assert torch.equal(target, source.bfloat16())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_product_sums_in_fp32_and_is_counted(dtype):
    (a, b) = torch.randn(2, 16, 16).to(dtype)
    out = torch.empty(16, 16)
    counts = interpreted(product, 1, a, b, out)
    torch.testing.assert_close(out, a.float() @ b.float())
    assert (counts.flops, counts.bytes_read, counts.bytes_written) == (2 * 16**3, 2 * a.nbytes, out.nbytes)


def test_loop_variables_are_32_bit_tensors_and_floats_are_fp32():
    out = torch.empty(1)
    interpreted(last_square, 1, out, 2**16, 0.5)
    assert out.item() == 0.5 * ((2**16 + 1) ** 2 % 2**32)


def test_a_masked_load_with_no_default_reads_nan_and_counts_only_its_lanes():
    target = torch.zeros(8)
    assert interpreted(copy, 1, torch.ones(3), target, 0, 0, 3).bytes_read == 12
    assert target.isnan().tolist() == [False] * 3 + [True] * 5


def test_fresh_buffers_hold_nan():
    with ff.testing.interpret():
        assert runtime.empty((4,), torch.zeros(1)).isnan().all()


@pytest.mark.parametrize(
    ("source", "target", "step", "access"),
    [
        (torch.ones(99)[:15], torch.ones(16), 8, "load"),
        (torch.ones(16), torch.ones(99)[:15], 8, "store"),
        (torch.ones(99)[50:], torch.ones(16), -1, "load"),
        (torch.ones(3, 9)[:, :8], torch.ones(16), 8, "load"),
    ],
    ids=["load past the end", "store past the end", "before the start", "between rows"],
)
def test_a_stray_access_fails(source, target, step, access):
    with pytest.raises(KernelFault, match=f"out of bounds: a {access}") as fault:
        interpreted(copy, 2, source, target, step, 8, 8)
    assert fault.value.__notes__ == ["in program 1 of copy"]


def test_races_between_programs_fail():
    buffer = torch.ones(24)
    with pytest.raises(KernelFault, match="two programs write one element"):
        interpreted(copy, 2, torch.ones(16), buffer, 8, 7, 8)
    with pytest.raises(KernelFault, match="a load of what another program wrote"):
        interpreted(copy, 2, buffer, buffer[8:], 8, 8, 8)
    with pytest.raises(KernelFault, match="a store to what another program read"):
        interpreted(copy, 2, buffer[8:], buffer, 8, 8, 8)


def test_reading_one_s_own_writes_needs_a_barrier():
    buffer, out = torch.zeros(2, 8)
    with pytest.raises(KernelFault, match="with no barrier between"):
        interpreted(reverse_in_place, 1, buffer, out, False)
    interpreted(reverse_in_place, 1, buffer, out, True)
    assert out.tolist() == list(range(7, -1, -1))


def test_device_assertions_fire_only_in_a_debug_launch():
    interpreted(require_positive, 1, torch.zeros(1))
    with pytest.raises(KernelFault, match="device-side assertion: not positive"):
        interpreted(require_positive, 1, torch.zeros(1), debug=True)


def test_triton_still_compiles_after_a_failed_interpreted_launch():
    buffer = torch.ones(8)
    with pytest.raises(KernelFault):
        interpreted(copy, 2, buffer, buffer, 8, 8, 8)
    with ff.testing.compile_for("sm_80") as launches:
        launch(copy, 1, Tile(1, 1, warps=1), buffer, buffer, buffer, 8, 8, 8)
    assert launches[0].count("LDG") == launches[0].count("STG") == 1


@pytest.mark.parametrize("scope", ["interpret", "compile_for"])
def test_an_unknown_architecture_is_refused(scope):
    with pytest.raises(ValueError, match=f"{scope}: arch must be one of 'sm_80'"), getattr(ff.testing, scope)("sm_70"):
        pass
