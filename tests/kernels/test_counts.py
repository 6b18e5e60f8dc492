"""Launches, bytes and FLOPs as the interpreter counts them, against the least that the work needs."""

import math
import statistics

import pytest
import torch

import fusedformer as ff
from tests.helpers import bytes_in, names, randn, saved_for_backward
from tests.ops.inputs import attention_inputs, decode_inputs, ffn_inputs, norm_inputs, varlen_inputs

BF16 = torch.bfloat16


def counted(op, inputs, backward=True, **options):
    with ff.testing.interpret() as launches:
        out = op(**inputs, **options)
        if backward:
            out.backward(torch.ones_like(out))
    assert launches
    return launches


def total(launches, count):
    return sum(getattr(launch, count) for launch in launches)


def padded(length, heads=(1, 1)):
    return attention_inputs(length, length, BF16, 1, heads, (64, 64), "cpu")


def packed(lengths, heads=(1, 1)):
    return varlen_inputs(lengths, None, BF16, heads, (64, 64), device="cpu")


@pytest.mark.slow
def test_a_norm_of_16k_rows_moves_at_most_a_tenth_more_than_it_must():
    inputs = norm_inputs(16_384, 512, BF16, device="cpu")
    launches = counted(ff.add_layer_norm, inputs)
    # Forward reads two tensors and writes two; backward reads two and writes one.
    parameters = 16_384 * (2 * inputs["weight"].nbytes + inputs["bias"].nbytes)  # each row reads them, from the cache
    assert total(launches, "bytes_moved") - parameters <= 1.1 * 7 * inputs["x"].nbytes


def test_a_norm_is_one_launch_forward_and_two_backward():
    inputs = norm_inputs(64, 512, BF16, device="cpu")
    launches = counted(ff.add_layer_norm, inputs, dropout_p=0.1)
    assert names(launches) == ["norm_forward", "norm_backward", "column_sums"]
    parameters = 64 * (inputs["weight"].nbytes + inputs["bias"].nbytes)  # each row reads them, from the cache
    assert launches[0].bytes_moved - parameters <= 1.01 * 4 * inputs["x"].nbytes


def test_the_feed_forward_kernels_hold_two_of_the_six_matmuls():
    launches = counted(ff.feed_forward, ffn_inputs(128, 64, 256, BF16, device="cpu"), activation="gelu", dropout_p=0.1)
    assert names(launches) == ["ffn_forward", "ffn_backward", "column_sums", "column_sums"]
    assert total(launches, "flops") == 2 * (2 * 128 * 64 * 256)


def dense_flops(length):
    """Two matmuls forward, and seven backward, of which two are recomputed for `grad_q`."""
    return 9 * 2 * length * length * 64


def test_dense_attention_issues_nine_matmuls():
    assert total(counted(ff.attention, padded(256)), "flops") == dense_flops(256)


@pytest.mark.slow
def test_causal_attention_at_2048_issues_at_most_six_tenths_of_dense():
    assert total(counted(ff.attention, padded(2048), causal=True), "flops") <= 0.6 * dense_flops(2048)


@pytest.mark.parametrize("hidden", [slice(256, None), slice(0, 256), slice(128, 384)], ids=["right", "left", "middle"])
def test_a_half_padded_batch_skips_the_hidden_tiles(hidden):
    key_mask = torch.ones(1, 512, dtype=torch.bool)
    key_mask[:, hidden] = False
    assert total(counted(ff.attention, padded(512), key_mask=key_mask), "flops") == 0.5 * dense_flops(512)


def test_a_window_skips_the_hidden_tiles():
    assert total(counted(ff.attention, padded(1024), window=(64, 64)), "flops") <= 0.25 * dense_flops(1024)


def test_attention_saves_memory_linear_in_length():
    def saved_bytes(length):
        with ff.testing.interpret(), saved_for_backward() as saved:
            ff.attention(**padded(length), causal=True, dropout_p=0.1)
        return bytes_in(saved)

    assert saved_bytes(256) <= 2 * saved_bytes(128) <= 1.02 * 4 * 256 * 64 * 2


def test_a_shared_bias_gets_its_gradient_without_a_buffer_of_all_scores():
    inputs = attention_inputs(32, 32, BF16, 16, (1, 1), (16, 16), "cpu") | {"bias": randn(32, 32, device="cpu")}
    (launch,) = [launch for launch in counted(ff.attention, inputs) if launch.name == "attention_backward_bias"]
    assert launch.bytes_written <= math.isqrt(16) * inputs["bias"].nbytes


def log_normal_lengths(mean, sigma, count):
    """Evenly spaced quantiles, so that few lengths stand for the whole distribution."""
    logs = statistics.NormalDist(math.log(mean) - sigma**2 / 2, sigma)
    return [round(math.exp(logs.inv_cdf((index + 0.5) / count))) for index in range(count)]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("lengths", "most_bytes"),
    [(log_normal_lengths(16, 0.33, 50), 1.05), (log_normal_lengths(28, 0.6, 200), 1.2)],
    ids=["captions", "mean 28"],
)
@pytest.mark.usefixtures("two_buckets")
def test_ragged_attention_wastes_few_bytes_and_flops(lengths, most_bytes, causal, monkeypatch):
    """Each head has programs of its own, so one gives the ratios of eight. A long program reads all offsets."""
    monkeypatch.setattr("fusedformer.kernels.attn.tiling.long_program_count", lambda *sizes: 8)
    inputs = packed(lengths)
    launches = counted(ff.varlen_attention, inputs, causal=causal)
    assert names(launches) == ["attention_short_forward"] * 2 + ["attention_short_backward"] * 2
    # Forward reads q, k and v and writes out; backward reads those three and grad_out, and writes three.
    assert total(launches, "bytes_moved") <= most_bytes * 11 * inputs["q"].nbytes
    assert total(launches, "flops") <= 5 * 14 * 64 * sum(length**2 for length in lengths)


@pytest.mark.usefixtures("two_buckets")
def test_many_short_sequences_and_a_long_one_cost_the_sum_of_the_two():
    short = [20] * 30
    long = [640]
    apart = counted(ff.varlen_attention, packed(short)) + counted(ff.varlen_attention, packed(long))
    together = counted(ff.varlen_attention, packed(short[:9] + long + short[9:]))
    assert total(together, "flops") == total(apart, "flops")
    assert total(together, "bytes_moved") <= 1.01 * total(apart, "bytes_moved")


def test_decoding_reads_the_used_cache_once_for_a_group_of_query_heads():
    inputs = decode_inputs([1000, 24], 2048, 1, BF16, (8, 2), (64, 64), beams=True, device="cpu")
    used = 1024 * 2 * (2 * 64 * 2)
    assert used < counted(ff.decode_attention, inputs, backward=False)[0].bytes_read <= 1.1 * used
