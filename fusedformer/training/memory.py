"""Running out of memory with one line that says what to do."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import torch


def is_out_of_memory(error: BaseException) -> bool:
    # torch has a class for this on GPUs only.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)


@contextlib.contextmanager
def explaining_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise MemoryError(f"out of memory. {advice}") from error


@contextlib.contextmanager
def within_free_memory(device: torch.device) -> Iterator[None]:
    """Makes an allocation fail once the host's memory is used up. Linux would grant it, and later kill the process."""
    free = _free_bytes() if device.type == "cpu" else None
    if free is None:
        yield
        return
    import resource  # only here, since Windows has none

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = 1024 * (_read_number("/proc/self/status", "VmData:") or 0) + free
    if soft != resource.RLIM_INFINITY:
        limit = min(limit, soft)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _free_bytes() -> int | None:
    """Returns what the machine, and a container's limit, leave to this process; None if the system does not say."""
    available_kib = _read_number("/proc/meminfo", "MemAvailable:")
    if available_kib is None:
        return None
    container_limit = _read_number("/sys/fs/cgroup/memory.max", "")
    if container_limit is None:
        return 1024 * available_kib
    return min(1024 * available_kib, container_limit - (_read_number("/sys/fs/cgroup/memory.stat", "anon ") or 0))


def _read_number(path: str, label: str) -> int | None:
    try:
        found = re.search(rf"^{label}\s*(\d+)", Path(path).read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(found[1]) if found else None
