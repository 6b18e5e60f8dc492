import math

import numpy as np
import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.launching import tiles
from fusedformer.kernels.launching.runtime import Tile
from fusedformer.ops.norm import dropout_add
from tests.helpers import DEVICE
from tests.ops.dropout_masks import attention_mask, ffn_mask, norm_mask, varlen_mask
from tests.ops.inputs import attention_inputs, ffn_inputs, norm_inputs, varlen_inputs


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.float16, device=DEVICE)


MASKS = {
    "norm": lambda rate: norm_mask(zeros(2, 2, 128, 128), rate),
    "ffn": lambda rate: ffn_mask(zeros(2, 2, 128, 8), 128, rate),
    "attention": lambda rate: attention_mask(zeros(2, 2, 128, 8), zeros(2, 1, 128, 8), rate),
}
CALLS = {
    "norm": lambda: (ff.add_rms_norm, norm_inputs(centred=False) | {"residual": None}),
    "ffn": lambda: (ff.feed_forward, ffn_inputs() | {"b_out": None}),
    "attention": lambda: (ff.attention, attention_inputs(9, 9)),
    "varlen": lambda: (ff.varlen_attention, varlen_inputs([4, 9])),
}


def assert_share(events, expected):
    assert abs(events.double().mean() - expected) < 4.5 * math.sqrt(expected * (1 - expected) / events.numel())


@pytest.mark.parametrize("op", MASKS)
@pytest.mark.parametrize("rate", [0.01, 0.1, 0.9])
def test_the_keep_rate(backend, op, rate):
    assert_share(MASKS[op](rate), 1 - rate)


@pytest.mark.parametrize("op", MASKS)
def test_no_shift_along_any_axis_repeats_the_mask(backend, op):
    keep = MASKS[op](0.5)
    for axis, size in enumerate(keep.shape):
        for shift in range(1, size // 2 + 1):
            assert_share(keep.narrow(axis, shift, size - shift) == keep.narrow(axis, 0, size - shift), 0.5)
    assert_share(keep[0, 1] == keep[1, 0], 0.5)


def philox(seed, counter, rounds=7):
    """Philox 4x32 (Salmon et al., 2011), on arrays of counters."""
    low = np.uint64(0xFFFFFFFF)
    (a, b, c, d), key = (np.asarray(word, np.uint64) for word in counter), (seed & 0xFFFFFFFF, seed >> 32)
    for _ in range(rounds):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (second >> 32) ^ b ^ key[0], second & low, (first >> 32) ^ d ^ key[1], first & low
        key = (key[0] + 0x9E3779B9) & 0xFFFFFFFF, (key[1] + 0xBB67AE85) & 0xFFFFFFFF
    return a, b, c, d


def test_the_rate_is_exact_to_one_part_in_65536(launches):
    """An element is dropped if and only if its uniform 16-bit draw is below rate x 65536."""
    seed, (rows, groups) = 0x1234_5678_9ABC_DEF0, np.indices((8, 16))
    a, b, c, d = philox(seed, (groups, rows, 0 * rows + 2**31 - 1, 0 * rows))
    halves = [half for word in (a, c, b, d) for half in (word & 0xFFFF, word >> 16)]
    draws = torch.from_numpy(np.stack(halves, -1).reshape(8, 128).astype(np.int64)).to(DEVICE)
    for draw in draws[0, :2].tolist():
        for threshold in draw, draw + 1:
            x, drawn = torch.ones(8, 128, device=DEVICE), torch.tensor([seed], device=DEVICE)
            assert torch.equal(dropout_add("test", x, 0 * x, threshold / 65536, drawn) != 0, draws >= threshold)


@pytest.mark.parametrize(
    ("op", "other_tiles"),
    [
        ("norm", {"norm_forward": Tile(32, 32, 4)}),
        ("ffn", {"ffn_forward": tiles.ELEMENTWISE}),
        ("attention", {"attention_forward": Tile(32, 128, 4)}),
    ],
)
def test_the_mask_does_not_depend_on_the_tiles(launches, op, other_tiles):
    keep = MASKS[op](0.5)
    with tiles.override(**other_tiles):
        assert torch.equal(MASKS[op](0.5), keep)


def test_packing_does_not_change_a_sequence_s_mask(launches):
    inputs = varlen_inputs([20, 70], heads=(2, 2))
    del inputs["v"]
    packed, padded = varlen_mask(**inputs, rate=0.5), attention_mask(zeros(2, 2, 70, 8), zeros(2, 2, 70, 8), 0.5)
    assert torch.equal(packed[0, :, :20, :20], padded[0, :, :20, :20])
    assert torch.equal(packed[1], padded[1])


@pytest.mark.parametrize("op", CALLS)
def test_each_call_draws_anew_and_a_seed_repeats_it(backend, op):
    function, inputs = CALLS[op]()
    runs = []
    for _ in range(2):
        torch.manual_seed(5)
        runs.append([function(**inputs, dropout_p=0.5) for _ in range(2)])
    assert not torch.equal(*runs[0])
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize("op", CALLS)
def test_a_rate_of_one_drops_everything(backend, op):
    function, inputs = CALLS[op]()
    out = function(**inputs, dropout_p=1.0)
    out.sum().backward()
    assert not out.any()
    assert not next(iter(inputs.values())).grad.any()


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("op", CALLS)
def test_each_replay_of_a_cuda_graph_draws_anew(launches, op):
    function, inputs = CALLS[op]()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        function(**inputs, dropout_p=0.5)
        with torch.cuda.graph(graph):
            out = function(**inputs, dropout_p=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)
