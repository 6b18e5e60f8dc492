"""The processes that torchrun started, or this one alone."""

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
    own: int = 0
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
        if self.own == 0:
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
