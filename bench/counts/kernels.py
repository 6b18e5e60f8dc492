"""Each kernel's traffic and arithmetic in the interpreter, and its resources in the compiler's output."""

import re
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fusedformer as ff
from fusedformer.kernels.cuda import extension

_BYTES = 2  # bf16
_randn = partial(torch.randn, dtype=torch.bfloat16, requires_grad=True)


class Least(NamedTuple):
    """What a pass needs if it reads each input once, writes each result once and multiplies no padding."""

    bytes: int
    flops: int = 0


class Work(NamedTuple):
    name: str
    call: Callable[[], Tensor]
    forward: Least
    backward: Least | None = None


def _attention_least(elements: int, pairs: int, head: int, bias: int = 0) -> tuple[Least, Least]:
    """Forward moves q, k, v and the output. Backward moves q, k, v and four gradients, for five matmuls to two."""
    forward = Least(_BYTES * (4 * elements + bias), 4 * pairs * head)
    return forward, Least(_BYTES * (7 * elements + 2 * bias), 10 * pairs * head)


def ragged_attention(sequences: int = 64, heads: int = 2, head: int = 64) -> Work:
    lengths = 8 + torch.arange(sequences) * 17 % 41
    offsets = torch.cat([lengths[:1] * 0, lengths.cumsum(0)]).int()
    longest = int(lengths.max())
    q, k, v = (_randn(int(offsets[-1]), heads, head) for _ in range(3))
    return Work(
        f"ragged attention, lengths 8 to {longest}, head {head}",
        partial(ff.varlen_attention, q, k, v, offsets, offsets, longest, longest),
        *_attention_least(q.numel(), heads * int(lengths.square().sum()), head),
    )


def causal_attention(length: int = 1024, head: int = 64) -> Work:
    q, k, v = (_randn(1, 1, length, head) for _ in range(3))
    return Work(
        f"causal attention, length {length}, head {head}",
        partial(ff.attention, q, k, v, causal=True),
        *_attention_least(q.numel(), length * (length + 1) // 2, head),
    )


def biased_attention(batch: int = 2, length: int = 512, head: int = 64) -> Work:
    q, k, v = (_randn(batch, 1, length, head) for _ in range(3))
    return Work(
        f"attention with bias and dropout, length {length}, head {head}",
        partial(ff.attention, q, k, v, bias=_randn(1, 1, length, length), dropout_p=0.1),
        *_attention_least(q.numel(), batch * length**2, head, bias=length**2),
    )


def decode_attention(batch: int = 4, heads: int = 8, used: int = 200, head: int = 64) -> Work:
    q, k, v = (_randn(batch, heads, length, head).detach() for length in (1, 256, 256))
    return Work(
        f"decode attention, {used} keys, head {head}",
        partial(ff.decode_attention, q, k, v, torch.full((batch,), used)),
        Least(_BYTES * 2 * q.numel() * (used + 1), 4 * q.numel() * used),
    )


def norm(rows: int = 4096, width: int = 512) -> Work:
    """Each pass moves four such matrices, with the sum that backward needs."""
    inputs = _randn(rows, width), _randn(rows, width), _randn(width), _randn(width)
    least = Least(_BYTES * 4 * rows * width)
    return Work(
        f"dropout + add + LayerNorm, width {width}", partial(ff.add_layer_norm, *inputs, dropout_p=0.1), least, least
    )


def feed_forward(rows: int = 2048, width: int = 512, hidden: int = 2048) -> Work:
    """Only the product that each pass fuses with the activation; the others are cuBLAS's."""
    inputs = _randn(rows, width), _randn(hidden, width), _randn(hidden), _randn(width, hidden), _randn(width)
    factors = (rows + hidden) * width
    flops = 2 * rows * width * hidden
    return Work(
        f"FFN, {rows} x {width} x {hidden}",
        partial(ff.feed_forward, *inputs, dropout_p=0.1),
        Least(_BYTES * (factors + rows * hidden), flops),
        Least(_BYTES * (factors + 2 * rows * hidden), flops),
    )


def _launches_by_pass(work: Work, watch: Any) -> list[list[Any]]:
    with watch as launches:
        out = work.call()
        in_forward = len(launches)
        if work.backward:
            out.backward(torch.ones_like(out))
    return [launches[:in_forward], launches[in_forward:]]


def count_work(work: Work, arch: str) -> Iterator[dict[str, Any]]:
    interpreted = _launches_by_pass(work, ff.testing.interpret(arch))
    compiled = _launches_by_pass(work, ff.testing.compile_for(arch))
    passes = {"forward": work.forward, "backward": work.backward}
    for (name, least), runs, codes in zip(passes.items(), interpreted, compiled, strict=True):
        for run, code in zip(runs, codes, strict=True):
            assert least is not None
            yield {
                "work": f"{work.name}, {name}" if work.backward else work.name,
                "kernel": run.name,
                "bytes": run.bytes_moved,
                "least_bytes": least.bytes,
                "flops": run.flops,
                "least_flops": least.flops,
                "registers": code.registers,
                "spilled_bytes": code.spilled_bytes,
                "shared_memory": code.shared_memory,
            }


def count_triton(arch: str) -> Iterator[dict[str, Any]]:
    for make in ragged_attention, causal_attention, biased_attention, decode_attention, norm, feed_forward:
        yield from count_work(make(), arch)


def count_extension(arch: str) -> Iterator[dict[str, Any]]:
    """The most that any variant of each CUDA C++ kernel takes. Shared memory is the static part."""
    from triton import knobs

    if not extension.is_built():
        return
    command = [knobs.nvidia.cuobjdump.path, "-res-usage", "-arch", arch, str(extension.module().__file__)]
    pattern = r"\d([a-z_]+)_kernel\S*:\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)"
    variants: dict[str, list[list[int]]] = {}
    for name, *resources in re.findall(pattern, subprocess.check_output(command, text=True)):
        variants.setdefault(name, []).append([int(amount) for amount in resources])
    for name in sorted(variants.keys() - {"probe"}):
        most = map(max, zip(*variants[name], strict=True))
        yield {"work": "CUDA C++", "kernel": name} | dict(
            zip(("registers", "spilled_bytes", "shared_memory"), most, strict=True)
        )
