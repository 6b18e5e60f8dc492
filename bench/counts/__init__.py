"""What can be known of the kernel path without a GPU. None of it is a GPU's speed."""

import json
import statistics
import subprocess
import sys
from typing import Any

ARCH = "sm_90"
_IMPORT = "import time, torch; start = time.process_time(); import fusedformer; print(time.process_time() - start)"


def count_everything() -> dict[str, Any]:
    from bench.counts import kernels

    return {
        "arch": ARCH,
        "host": count_on_the_mock(),
        "import_ms": time_import(),
        "kernels": [*kernels.count_triton(ARCH), *kernels.count_extension(ARCH)],
    }


def count_on_the_mock() -> list[dict[str, Any]]:
    command = [sys.executable, "-m", "tests.mock_gpu", "--no-arithmetic", sys.executable, "-m", "bench.counts.host"]
    return json.loads(subprocess.check_output(command))


def time_import(rounds: int = 3) -> float:
    """Milliseconds beyond `import torch`."""
    return 1000 * statistics.median(
        float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(rounds)
    )
