"""Host time: of each public op's forward call up to the launch, and of the import."""

import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import fusedformer as ff
from bench.counts.pretence import pretending

_IMPORT = "import time, torch; start = time.process_time(); import fusedformer; print(time.process_time() - start)"


def _calls(trainable: bool) -> list[partial[Any]]:
    """On tensors so small that the CPU's work on them takes no time."""
    randn = partial(torch.randn, requires_grad=trainable)
    x, vector, matrix, heads, packed = randn(4, 16), randn(16), randn(16, 16), randn(1, 2, 4, 16), randn(4, 2, 16)
    offsets, labels = torch.tensor([0, 4], dtype=torch.int32), torch.arange(4)
    calls = [
        partial(ff.attention, heads, heads, heads, causal=True),
        partial(ff.varlen_attention, packed, packed, packed, offsets, offsets, 4, 4, causal=True),
        partial(ff.scaled_dot_product_attention, heads, heads, heads, is_causal=True),
        partial(ff.add_layer_norm, x, x, vector, vector),
        partial(ff.add_rms_norm, x, x, vector),
        partial(ff.feed_forward, x, matrix, vector, matrix, vector),
        partial(ff.cross_entropy, x, labels),
        partial(ff.linear_cross_entropy, x, matrix, labels),
    ]
    inference_only: list[partial[Any]] = [
        partial(ff.decode_attention, heads, heads, heads, offsets[1:]),
        partial(ff.beam_step, packed, randn(4, 2), 4),
    ]
    return calls if trainable else calls + inference_only


def least_cpu_seconds(call: Callable[[], Any], calls: int, rounds: int) -> float:
    return min(timeit.repeat(call, timer=time.thread_time, number=calls, repeat=rounds)) / calls


def time_ops(arch: str, calls: int = 100, rounds: int = 15) -> list[dict[str, Any]]:
    inference, training = _calls(False), _calls(True)
    with pretending(arch):
        inference_us, training_us = (
            {call.func.__name__: 1e6 * least_cpu_seconds(call, calls, rounds) for call in group}
            for group in (inference, training)
        )
    return [{"op": op, "inference_us": us, "training_us": training_us.get(op)} for op, us in inference_us.items()]


def time_import(rounds: int = 3) -> float:
    """Milliseconds beyond `import torch`."""
    return 1000 * statistics.median(
        float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(rounds)
    )
