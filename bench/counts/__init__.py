"""What can be known of the kernel path without a GPU. None of it is a GPU's speed."""

from typing import Any

ARCH = "sm_90"


def count_everything() -> dict[str, Any]:
    from bench.counts import host, kernels, steps

    return {
        "arch": ARCH,
        "kernels": [*kernels.count_triton(ARCH), *kernels.count_extension(ARCH)],
        "ops": host.time_ops(ARCH),
        "import_ms": host.time_import(),
        "steps": steps.count_steps(ARCH),
    }
