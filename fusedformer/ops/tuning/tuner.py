"""The search behind `fusedformer tune`. It runs only on request, never inside a user's call."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.launching import runtime, tiles, tuned
from fusedformer.kernels.launching.runtime import Tile
from fusedformer.ops.support.backends import backend
from fusedformer.ops.tuning.candidates import candidates
from fusedformer.ops.tuning.workloads import Workload

Step = Callable[[], list[Tensor]]
Timer = Callable[[Step], float]

_LEAST_GAIN = 1.02  # less could be noise


class Finding(NamedTuple):
    slot: str
    choice: Tile
    gain: float  # the workload's time before over its time after
    rejected: dict[Tile, str]  # candidates, and why


def tune(workloads: Iterable[Workload], device: torch.device, timer: Timer) -> Iterator[Finding]:
    """Choose a tile for each slot that the workloads use, and store each choice as it is made."""
    gpu = runtime.gpu_of(torch.empty(0, device=device))
    tuning = tuned.load(gpu)
    done = set()
    for workload in workloads:
        torch.manual_seed(0)
        inputs = workload.make_inputs(device)
        step = functools.partial(_run_kernels, workload.function, inputs)
        with tiles.recording() as in_use:
            expected = _seeded(step)
        for (kernel, slot), current in in_use.items():
            if slot not in done:
                done.add(slot)
                finding = _best_tile(kernel, slot, current, step, expected, timer)
                tuning = tuning | {slot: finding.choice}
                tuned.save(gpu, tuning)
                yield finding


def _run(function: Callable[..., Tensor], inputs: dict[str, Any]) -> list[Tensor]:
    """The output and the gradients."""
    out = function(**inputs)
    trainable = [value for value in inputs.values() if isinstance(value, Tensor) and value.requires_grad]
    return [out, *(torch.autograd.grad(out, trainable, out) if trainable else ())]


def _run_kernels(function: Callable[..., Tensor], inputs: dict[str, Any]) -> list[Tensor]:
    with backend("kernels"):
        return _run(function, inputs)


def _seeded(step: Step) -> list[Tensor]:
    """Tiles do not change dropout masks, so one seed makes results comparable."""
    torch.manual_seed(0)
    return step()


def _best_tile(kernel: str, slot: str, current: Tile, step: Step, expected: list[Tensor], timer: Timer) -> Finding:
    def step_with(tile: Tile) -> list[Tensor]:
        with tiles.override(**{kernel: tile}):
            return step()

    rivals = {tile: functools.partial(step_with, tile) for tile in candidates(kernel, current) if tile != current}
    return _contest(slot, current, functools.partial(step_with, current), rivals, expected, timer)


def _contest(
    slot: str, holder: Tile, step: Step, rivals: Mapping[Tile, Step], expected: list[Tensor], timer: Timer
) -> Finding:
    """The holder stays unless a rival is right, and clearly faster."""
    rejected = {rival: fault for rival, attempt in rivals.items() if (fault := _fault(attempt, expected))}
    before = timer(step)
    gains = {rival: before / timer(attempt) for rival, attempt in rivals.items() if rival not in rejected}
    gains = {holder: 1.0} | {rival: gain for rival, gain in gains.items() if gain >= _LEAST_GAIN}
    winner = max(gains, key=gains.__getitem__)
    return Finding(slot, winner, gains[winner], rejected)


def _fault(step: Step, expected: list[Tensor]) -> str | None:
    try:
        actual = _seeded(step)
    except Exception as error:  # whatever Triton or its assembler raises for a shape that it cannot do
        return type(error).__name__
    return None if all(map(_agrees, actual, expected)) else "wrong result"


def _agrees(actual: Tensor, expected: Tensor) -> bool:
    """Within a few roundings, at the worst element and overall. NaN never agrees."""
    error = actual.detach().float() - expected.detach().float()
    allowed = 4 * torch.finfo(expected.dtype).eps
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    return all(norm(error, order) <= allowed * norm(expected.detach(), order) for order in (2, torch.inf))
