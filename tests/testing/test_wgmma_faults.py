"""The guard can fail: on a kernel that ptxas really miscompiles, and on a listing with each kind of fault."""

import pytest
import torch
import triton
import triton.language as tl

import fusedformer as ff
from fusedformer.testing import offline, sass
from fusedformer.testing.wgmma_faults import find_faults

SOUND = """
S2UR UR4, SR_CgaCtaId
UMOV UR5, 0x40000040
UIADD3 UR10, UR4, 0x0, URZ
UMOV UR11, UR5
HGMMA.64x16x16.F32 R24, R4, gdesc[UR8], R24
UIADD3 UR10, UP0, UR4, 0x2, URZ
UIADD3.X UR11, UR5, URZ, URZ, UP0, !UPT
HGMMA.64x16x16.F32 R24, R8, gdesc[UR8], R24, gsb0
FADD R12, R13, R14
WARPGROUP.DEPBAR.LE gsb0, 0x0
FADD R4, R24, R25
@P0 BRA 0x20
EXIT
"""


def faults_in(program):
    lines = program.strip().splitlines()
    return find_faults(sass.parse("".join(f"/*{16 * index:04x}*/ {line} ;\n" for index, line in enumerate(lines))))


def test_a_sound_loop_passes():
    assert faults_in(SOUND) == []


@pytest.mark.parametrize(
    ("sound", "faulty", "fault"),
    [
        ("FADD R12,", "FADD R11,", "overwrites operand A"),
        ("R13, R14", "R13, R31", "touches the accumulator"),
        ("gsb0, 0x0", "gsb0, 0x1", "touches the accumulator"),
        ("UR11, UR5, URZ", "UR11, UR45, URZ", "reads UR45, which nothing has written"),
        ("UR11, UR5, URZ", "UR11, UR4, URZ", "wrong high word"),
        ("FADD R12, R13, R14", "UMOV UR5, 0x0", "wrong high word"),  # only the second time round
        ("UR4, 0x2,", "UR4, 0x0,", "repeats a descriptor"),
    ],
)
def test_each_fault_is_found(sound, faulty, fault):
    assert any(fault in found for found in faults_in(SOUND.replace(sound, faulty)))


@triton.jit
def tile(base, ROWS: tl.constexpr, COLS: tl.constexpr):
    return base + tl.program_id(0) * ROWS * COLS + tl.arange(0, ROWS)[:, None] * COLS + tl.arange(0, COLS)[None, :]


@triton.jit
def four_matmuls(a, b, c, d, e, first_out, second_out):
    left = tl.load(tile(a, 64, 128))
    right = tl.load(tile(b, 64, 128))
    first_weights = tl.load(tile(c, 32, 128))
    second_weights = tl.load(tile(d, 32, 128))
    scores = tl.dot(left, tl.trans(right))
    first = tl.dot(left, tl.trans(first_weights))
    second = tl.dot(right, tl.trans(second_weights))
    values = tl.load(tile(e, 64, 32))
    tl.store(tile(first_out, 64, 32), first + tl.dot(scores.to(tl.bfloat16), values))
    tl.store(tile(second_out, 64, 32), second)


@pytest.mark.slow
def test_a_kernel_that_only_ptxas_12_8_miscompiles_is_told_apart():
    arguments = (torch.empty(8, dtype=torch.bfloat16),) * 7
    compiled = offline.compile_kernel(four_matmuls, ff.testing.GPUS["sm_90"], arguments, {"num_warps": 4})
    faults = ff.testing.CompiledLaunch("four_matmuls", 1, compiled).miscompiles
    assert bool(faults) == triton.knobs.nvidia.ptxas.version.startswith("12.8"), faults
