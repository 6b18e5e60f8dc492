"""The search behind `fusedformer tune`. It runs only on request, never inside a user's call."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fusedformer.kernels.launching import runtime, tiles, tuned
from fusedformer.kernels.launching.runtime import Tile
from fusedformer.ops.support.backends import backend
from fusedformer.ops.tuning.candidates import candidates
from fusedformer.ops.tuning.workloads import Workload

Result = TypeVar("Result")
Step = Callable[[], list[Tensor]]
Timer = Callable[[Step], float]
Screen = Callable[[Mapping[Tile, Step]], dict[Tile, str]]
"""Given a step for each candidate, it returns those that must not be run, and why."""

_LEAST_GAIN = 1.02  # less could be noise


class Finding(NamedTuple):
    slot: str
    choice: Tile
    gain: float  # the workload's time before over its time after
    rejected: dict[Tile, str]  # candidates, and why


def tune(
    workloads: Iterable[Workload],
    device: torch.device,
    timer: Timer,
    screen: Screen = lambda steps: {},
    skip: Collection[str] = (),
) -> Iterator[Finding]:
    """Choose a tile for each slot that the workloads use and `skip` lacks. Each is stored, and then yielded."""
    gpu = runtime.gpu_of(torch.empty(0, device=device))
    done = set(skip)
    for workload in workloads:
        torch.manual_seed(0)
        step = functools.partial(_forward_and_backward, workload.function, workload.make_inputs(device))
        with tiles.recording() as in_use:
            expected = _seeded(step)
        for (kernel, slot), current in in_use.items():
            if slot in done:
                continue
            done.add(slot)
            rivals = [tile for tile in candidates(kernel, current) if tile != current]
            rejected = _rejections({tile: _with_tile(kernel, tile, step) for tile in rivals}, expected, screen)
            sound = [tile for tile in rivals if tile not in rejected]
            choice, gain = _fastest(kernel, current, sound, functools.partial(timer, step))
            tuned.save(gpu, tuned.load(gpu) | {slot: choice})
            yield Finding(slot, choice, gain, rejected)


def _forward_and_backward(function: Callable[..., Tensor], inputs: dict[str, Any]) -> list[Tensor]:
    """Returns the output and the gradients, detached: a live autograd node would tie the inputs to its stream."""
    with backend("kernels"):
        out = function(**inputs)
    trainable = [value for value in inputs.values() if isinstance(value, Tensor) and value.requires_grad]
    gradients = torch.autograd.grad(out, trainable, out) if trainable else ()
    return [out.detach(), *gradients]


def _seeded(step: Step) -> list[Tensor]:
    """Tiles do not change dropout masks, so one seed makes results comparable."""
    torch.manual_seed(0)
    return step()


def _with_tile(kernel: str, tile: Tile, function: Callable[[], Result]) -> Callable[[], Result]:
    def call() -> Result:
        with tiles.override(**{kernel: tile}):
            return function()

    return call


def _rejections(steps: Mapping[Tile, Step], expected: list[Tensor], screen: Screen) -> dict[Tile, str]:
    rejected = screen(steps)
    for tile, step in steps.items():
        if tile not in rejected and (fault := _fault(step, expected)):
            rejected[tile] = fault
    return rejected


def _fastest(kernel: str, current: Tile, rivals: list[Tile], time_step: Callable[[], float]) -> tuple[Tile, float]:
    """Returns the tile to use, and its gain. `current` stays unless a rival is clearly faster, twice."""

    def time_with(tile: Tile) -> float:
        return _with_tile(kernel, tile, time_step)()

    if not rivals:
        return current, 1.0
    before = time_with(current)
    times = {tile: time_with(tile) for tile in rivals}
    best = min(times, key=times.__getitem__)
    if before / times[best] < _LEAST_GAIN:
        return current, 1.0
    # The best of many timings owes something to luck, so it must win again.
    gain = time_with(current) / time_with(best)
    return (best, gain) if gain >= _LEAST_GAIN else (current, 1.0)


def _fault(step: Step, expected: list[Tensor]) -> str | None:
    """Returns what is wrong with the step's results, if anything."""
    try:
        actual = _seeded(step)
    except Exception as error:  # whatever Triton or its assembler raises for a shape that it cannot do
        return type(error).__name__
    return None if all(map(_agrees, actual, expected)) else "wrong result"


def _agrees(actual: Tensor, expected: Tensor) -> bool:
    """Within a few roundings, at the worst element and overall. NaN never agrees."""
    error = actual.float() - expected.float()
    allowed = 4 * torch.finfo(expected.dtype).eps
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    return all(norm(error, order) <= allowed * norm(expected, order) for order in (2, torch.inf))
