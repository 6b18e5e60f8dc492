"""Where a model runs: the device, its precision, and the processes that torchrun started."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Ranks(NamedTuple):
    device: torch.device
    rank: int = 0
    size: int = 1

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def any(self, *flags: bool) -> list[bool]:
        """Whether each flag is set on any rank. The hosts agree on it, so no GPU is waited for."""
        return self.sum(torch.tensor(flags, dtype=torch.int64)).bool().tolist()

    def on_first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work. Every rank gets its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (ValueError, OSError) as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, device=torch.device("cpu"))
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]


@contextlib.contextmanager
def joined_ranks(device: torch.device) -> Iterator[Ranks]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks(device)
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks(device, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()


def choose_device(name: str | torch.device | None) -> torch.device:
    """Returns the device: by default the GPU, if there is one, and under torchrun this process's own."""
    name = str(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in present:
        raise ValueError(f"there is no device {name} here, only {', '.join(present)}")
    return torch.device(name)


def is_fast_at_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
