"""What the device can do at best: copy memory, and multiply large matrices."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from bench.case import Case, Setting
from fusedformer.ops.torch_path.linear import linear


def measure_ceilings(setting: Setting) -> dict[str, Any]:
    """Bytes read and written a second, and FLOP/s by dtype. Each is the best round of the best method."""

    def rate(work: int, *methods: partial[Any]) -> float:
        timings = setting.time({str(index): method for index, method in enumerate(methods)})
        return 1000 * work / min(min(timing.samples_ms) for timing in timings.values())

    source = torch.rand(setting.pick(gpu=2**28, cpu=2**26, quick=2**20), device=setting.device)
    size = setting.pick(gpu=8192, cpu=1024, quick=256)
    flops = {}
    for dtype in torch.float32, torch.bfloat16:
        left, right = torch.randn(2, size, size, dtype=dtype, device=setting.device)
        flops[str(dtype)] = rate(2 * size**3, partial(F.linear, left, right), partial(linear, left, right))
    copy = torch.zeros_like(source)
    methods = partial(copy.copy_, source), partial(torch.neg, source, out=copy)
    return {"bytes": rate(2 * source.nbytes, *methods), "flops": flops}


def least_milliseconds(case: Case, setting: Setting, ceilings: Mapping[str, Any]) -> float:
    """The roofline: the longer of the case's least traffic and its least arithmetic. 0 if it states neither."""
    return 1000 * max(case.bytes / ceilings["bytes"], case.flops / ceilings["flops"][str(case.dtype or setting.dtype)])
