"""Runs a probe in each way that a user's call can run: launched through Triton, replayed, and in a CUDA graph."""

import contextlib
import importlib.util
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.cli.probes import SEED, Probe
from fusedformer.graphs import Graph
from fusedformer.ops.support.backends import use_extension
from fusedformer.testing.accuracy import Error, Evaluator, Results, errors_of, reference_results
from fusedformer.testing.launches import Launch, interpret, record_launches, record_replays


class Outcome(NamedTuple):
    backend: str
    worst: Error  # of the ordinary launch's outputs and gradients, the nearest to its limit
    faults: list[str]
    replayed: str = ""  # for the table; empty where that way does not apply
    graphed: str = ""


def run(probe: Probe) -> Outcome:
    """Without a GPU there is only the ordinary launch, which is interpreted if Triton is installed."""
    tensor = next(iter(probe.inputs.values()))
    evaluate = Evaluator(probe.ours)
    with _watching_launches(tensor) as launches:
        exact, plain = reference_results(probe.reference, probe.inputs)
        torch.manual_seed(SEED)
        ordinary = evaluate(probe.inputs)
    worst = _worst(errors_of(ordinary, exact, plain))
    faults = [] if worst.passed else [f"{worst.name} is off by {worst.error:.2g}"]
    outcome = Outcome(_backend(probe, tensor, launches), worst, faults)
    if not (tensor.is_cuda and probe.capturable):
        return outcome

    # The graph's eager first call also records the launches. Its other addresses and values make a stale one show.
    graphed = _GraphedCall(evaluate, {name: _altered(value) for name, value in probe.inputs.items()})
    torch.manual_seed(SEED)
    with record_replays() as replays:
        replayed = evaluate(probe.inputs)
    if replays:
        differing = [name for name in ordinary if not torch.equal(ordinary[name], replayed[name])]
        faults += [f"replayed, {name} differs from the ordinary launch's" for name in differing[:1]]
        outcome = outcome._replace(replayed="differs" if differing else "same bits")

    torch.manual_seed(SEED)
    results = graphed.capture_and_replay(probe.inputs)
    if results is None:
        faults.append("it could not be captured in a CUDA graph")
        return outcome
    worst = _worst(errors_of(results, exact, plain))
    if not worst.passed:
        faults.append(f"in a CUDA graph, {worst.name} is off by {worst.error:.2g}")
    return outcome._replace(graphed=f"{worst.error:.1e}")


class _GraphedCall:
    """A call on tensors of its own, which has run once eagerly."""

    def __init__(self, evaluate: Evaluator, inputs: dict[str, Tensor]) -> None:
        self._evaluate = evaluate
        self._inputs = inputs
        self._results: Results = {}
        self._graph = Graph(next(iter(inputs.values())).device)
        self._graph.run(self._step)

    def _step(self) -> None:
        self._results = self._evaluate(self._inputs)

    def capture_and_replay(self, values: dict[str, Tensor]) -> Results | None:
        """Returns the graph's results for these values, or None if the capture failed."""
        for name, value in values.items():
            self._inputs[name].detach().copy_(value.detach())
        self._graph.run(self._step)
        return self._results if self._graph.is_captured else None


def _altered(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor.clone()
    return (tensor.detach() / 2).requires_grad_(tensor.requires_grad)


def _watching_launches(tensor: Tensor) -> contextlib.AbstractContextManager[list[Launch]]:
    if importlib.util.find_spec("triton") is None:
        return contextlib.nullcontext([])
    return record_launches() if tensor.is_cuda else interpret()


def _backend(probe: Probe, tensor: Tensor, launches: list[Launch]) -> str:
    if launches:
        return "Triton" if tensor.is_cuda else "Triton, interpreted"
    if not probe.in_triton and use_extension(probe.name, tensor):
        return "CUDA C++"
    return "torch"


def _worst(errors: Iterable[Error]) -> Error:
    return max(errors, key=lambda error: (not error.passed, error.error / error.allowed))
