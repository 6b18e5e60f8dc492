"""What a benchmark case is, and the pieces that cases are built from."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from bench import agreement
from fusedformer.timing import Step, Timing, time_in_turns

OURS = "fusedformer"

Function = Callable[..., Tensor | Sequence[Tensor]]
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Setting:
    device: torch.device
    quick: bool = False  # small sizes, and no peer that must compile
    translator: Path | None = None  # a run of `fusedformer train`,
    lines: Path | None = None  # and text for it to translate

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.on_gpu else torch.float32

    def pick(self, *, gpu: Any, cpu: Any, quick: Any) -> Any:
        if self.quick:
            return quick
        return gpu if self.on_gpu else cpu

    def time(self, steps: Mapping[str, Step]) -> dict[str, Timing]:
        """Returns the timings of steps that have run before, and so need only one more call to warm up."""
        return time_in_turns(steps, self.device, warm_up=1, max_rounds=2 if self.quick else 15)

    def randn(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Returns a trainable input."""
        return (torch.randn(shape, device=self.device) * scale).to(self.dtype).requires_grad_()

    def eager_and_compiled(self, name: str, function: Function) -> dict[str, Function]:
        peers = {name: function}
        return peers if self.quick else peers | {f"{name}, compiled": torch.compile(function, dynamic=False)}


class Trial(NamedTuple):
    """A contender that is ready to run."""

    step: Step  # what is timed
    results: Callable[[], Sequence[Tensor]]  # outputs and gradients, which must agree with the first peer's
    graphed: Callable[[], Step] | None = None  # its own way to make `step` a CUDA graph, if it has one
    memory_is_visible: bool = True  # not if it is another library's, or lies in a CUDA graph's pool


Contender = Callable[[], Trial]
"""It is called under a fixed seed. One that raises, then or later, is listed as unable to do the case."""


@dataclasses.dataclass(frozen=True)
class Case:
    """The same work, done by each contender. The name's first part, up to a slash, is the topic."""

    name: str
    ours: Mapping[str, Contender]  # each gets a ratio of its own
    peers: Mapping[str, Contender]  # as their makers ship them
    equipped: Mapping[str, Contender] = dataclasses.field(default_factory=dict)  # peers with an advantage of ours
    aside: Mapping[str, Contender] = dataclasses.field(default_factory=dict)  # other work: timed, and in no ratio
    overhead: Sequence[str] = ()  # those of ours that, on this device, run the first peer's own code
    flops: int = 0  # the least that the work needs
    bytes: int = 0
    dtype: torch.dtype | None = None  # of the matmuls, if not the setting's: it picks the ceiling
    error: agreement.Error = agreement.relative_error
    tolerance: float = 0.05
    graphable: bool = False  # on a GPU, also time each step as a replayed CUDA graph
    threads: int | None = None  # of torch on the CPU

    def contenders(self) -> Iterator[tuple[str, str, Contender]]:
        """Yields each one's role, name and function."""
        roles = {"ours": self.ours, "peer": self.peers, "equipped": self.equipped, "aside": self.aside}
        for role, group in roles.items():
            yield from ((role, name, contender) for name, contender in group.items())


MakeInputs = Callable[[], Sequence[Tensor]]


def forward_backward(
    functions: Mapping[str, Function], make_inputs: MakeInputs, make_upstream: MakeInputs | None = None
) -> dict[str, Contender]:
    """Returns contenders that call a function, and take the gradient of every trainable input if there is one."""

    def contender(function: Function) -> Trial:
        inputs = _rotating(make_inputs)
        upstream = list(make_upstream()) if make_upstream else []

        def step() -> list[Tensor]:
            arguments = next(inputs)
            result = function(*arguments)
            outputs = [result] if isinstance(result, Tensor) else list(result)
            trainable = [value for value in arguments if value.requires_grad]
            if not trainable:
                return outputs
            if not upstream:
                torch.manual_seed(1)
                upstream.extend(map(_noise_like, outputs))
            return [*map(Tensor.detach, outputs), *torch.autograd.grad(outputs, trainable, upstream)]

        return Trial(step, step)

    return {name: partial(contender, function) for name, function in functions.items()}


def _rotating(make_inputs: MakeInputs) -> Iterator[Sequence[Tensor]]:
    """Yields inputs for ever: on a GPU, enough copies of the inputs that each call finds the L2 cache cold."""
    first = make_inputs()
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size if first[0].is_cuda else 0
    copies = min(2 * cache_bytes // sum(tensor.nbytes for tensor in first), 15)
    return itertools.cycle([first, *(make_inputs() for _ in range(copies))])


def _noise_like(output: Tensor) -> Tensor:
    """Returns noise laid out as `output` is, with values that do not depend on that layout."""
    return torch.empty_like(output).copy_(torch.randn(output.shape, device=output.device))


def within(scope: Callable[[], AbstractContextManager[object]], contender: Contender) -> Contender:
    """Returns the contender, with each of its calls inside `with scope():`."""

    def scoped(function: Callable[[], T]) -> Callable[[], T]:
        def call() -> T:
            with scope():
                return function()

        return call

    def prepare() -> Trial:
        trial = scoped(contender)()
        return trial._replace(step=scoped(trial.step), results=scoped(trial.results))

    return prepare
