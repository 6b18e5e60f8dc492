"""What the device can do at best: copy memory, and multiply large matrices."""

from functools import partial
from typing import TypedDict

import torch
import torch.nn.functional as F

from bench.case import Case, Setting
from fusedformer.ops.torch_path.linear import linear
from fusedformer.timing import Step

_PASSES = 2


class Ceilings(TypedDict):
    bytes: float  # read and written, a second
    flops: dict[str, float]  # a second, by dtype


def measure_ceilings(setting: Setting) -> Ceilings:
    """Returns the best rate of any round and method. One slow spell, as when threads start, must not lower it."""

    def rate(work: int, *methods: Step) -> float:
        steps = {str(index): method for index, method in enumerate(methods)}
        timings = [timing for _ in range(_PASSES) for timing in setting.time(steps).values()]
        return 1000 * work / min(min(timing.samples_ms) for timing in timings)

    size = setting.pick(gpu=8192, cpu=2048, quick=256)
    flops = {}
    for dtype in torch.float32, torch.bfloat16:
        left, right = torch.randn(2, size, size, dtype=dtype, device=setting.device)
        flops[str(dtype)] = rate(2 * size**3, partial(F.linear, left, right), partial(linear, left, right))
    source = torch.rand(setting.pick(gpu=2**28, cpu=2**26, quick=2**20), device=setting.device)
    copy = torch.zeros_like(source)
    bandwidth = rate(2 * source.nbytes, partial(copy.copy_, source), partial(torch.neg, source, out=copy))
    return {"bytes": bandwidth, "flops": flops}


def least_milliseconds(case: Case, setting: Setting, ceilings: Ceilings) -> float:
    """Returns the roofline: the longer of the case's least traffic and least arithmetic; 0 if it states neither."""
    return 1000 * max(case.bytes / ceilings["bytes"], case.flops / ceilings["flops"][str(case.dtype or setting.dtype)])
