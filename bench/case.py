"""What a benchmark case is, and the pieces that cases are built from."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

OURS = "fusedformer"
_LARGEST_L2_CACHE = 128 * 2**20

Step = Callable[[], Tensor]
"""One timed unit of work. It returns a tensor by which its result is checked against the peers'."""


@dataclasses.dataclass(frozen=True)
class Setting:
    device: torch.device
    quick: bool  # small sizes, and no peer that must compile

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.on_gpu else torch.float32

    def pick(self, *, gpu: Any, cpu: Any, quick: Any) -> Any:
        return quick if self.quick else gpu if self.on_gpu else cpu

    def randn(self, *shape: int, scale: float = 1.0) -> Tensor:
        """A trainable input."""
        return (torch.randn(shape, device=self.device) * scale).to(self.dtype).requires_grad_()

    def eager_and_compiled(self, name: str, function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
        peers = {name: function}
        return peers if self.quick else peers | {f"{name}, compiled": torch.compile(function)}


@dataclasses.dataclass(frozen=True)
class Case:
    """The same work, done by each contender. Those whose names start with `OURS` are ours.

    A contender is a function that prepares and returns its step, under a fixed seed. If either raises, the
    contender is listed as unable to do the case.
    """

    name: str
    contenders: Mapping[str, Callable[[], Step]]
    target: float | None = None  # the goal for the fastest peer's time over ours, on this device
    flops: int = 0  # the least that the work needs
    bytes: int = 0
    tolerance: float | None = 0.05  # on the relative error of a step's result; None compares nothing
    random: bool = False  # contenders draw different dropout masks, so only magnitudes are compared
    graphable: bool = False  # also time the step as a replayed CUDA graph
    dtype: torch.dtype | None = None  # of the products, if not the setting's: it picks the ceiling


def forward_backward(
    functions: Mapping[str, Any],
    make_inputs: Callable[[], Sequence[Any]],
    scope: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> dict[str, Callable[[], Step]]:
    """Contenders that call a function and take the gradient of every trainable input, if there is one.

    On a GPU they rotate through enough copies of the inputs to defeat the L2 cache.
    """

    def contender(function: Callable[..., Tensor]) -> Callable[[], Step]:
        def prepare() -> Step:
            first = make_inputs()
            tensors = [value for value in first if isinstance(value, Tensor)]
            copies = min(2 * _LARGEST_L2_CACHE // sum(tensor.nbytes for tensor in tensors), 15)
            inputs = itertools.cycle([first, *(make_inputs() for _ in range(copies * tensors[0].is_cuda))])
            upstream: list[Tensor] = []

            def step() -> Tensor:
                arguments = next(inputs)
                with scope():
                    out = function(*arguments)
                if out.requires_grad:
                    if not upstream:
                        upstream.append(torch.randn_like(out))
                    trainable = [value for value in arguments if getattr(value, "requires_grad", False)]
                    torch.autograd.grad(out, trainable, upstream)
                return out.detach()

            return step

        return prepare

    return {name: contender(function) for name, function in functions.items()}
