import contextlib
import functools
import itertools
import random
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import fusedformer as ff

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [pytest.param(getattr(torch, name), id=name) for name in ("float16", "bfloat16", "float32")]


@contextlib.contextmanager
def kernels_running():
    watch = ff.testing.record_launches if DEVICE == "cuda" else ff.testing.interpret
    with ff.backend("kernels"), watch() as launches:
        yield launches


@contextlib.contextmanager
def graphs_captured():
    """Yields a list that grows by one for each CUDA graph that is captured."""
    captures, capture_end = [], torch.cuda.CUDAGraph.capture_end

    def counted(graph):
        capture_end(graph)
        captures.append(id(graph))

    with mock.patch.object(torch.cuda.CUDAGraph, "capture_end", counted):
        yield captures


def randn(*shape, dtype=torch.float32, scale=1.0, trainable=True, device=DEVICE):
    """Drawn on the CPU, so that a test sees the same numbers on every machine."""
    return (torch.randn(shape, device="cpu") * scale).to(device, dtype).requires_grad_(trainable)


def names(launches):
    return [launch.name for launch in launches]


def assert_matches_reference(op, inputs, reference_options=None, **options):
    """The accuracy rule, for the public function `op` against its namesake in `ff.reference`."""
    ours = functools.partial(getattr(ff, op), **options)
    reference = functools.partial(getattr(ff.reference, op), **options, **(reference_options or {}))
    ff.testing.assert_accurate(ours, reference, inputs)


def subsets(items):
    """Every non-empty subset."""
    return [chosen for size in range(len(items)) for chosen in itertools.combinations(items, size + 1)]


def train_only(inputs, trainable):
    return {name: value.detach().requires_grad_(name in trainable) for name, value in inputs.items()}


def all_pairs(**choices):
    """A short list of settings in which every two values of different options meet."""
    generator = random.Random(0)

    def pairs_in(setting):
        return set(itertools.combinations(enumerate(setting), 2))

    sizes = [len(values) for values in choices.values()]
    missing = {
        ((first, a), (second, b))
        for first, second in itertools.combinations(range(len(sizes)), 2)
        for a, b in itertools.product(range(sizes[first]), range(sizes[second]))
    }
    settings = []
    while missing:
        candidates = [[generator.randrange(size) for size in sizes] for _ in range(100)]
        best = max(candidates, key=lambda setting: len(pairs_in(setting) & missing))
        missing -= pairs_in(best)
        settings.append({name: choices[name][index] for name, index in zip(choices, best, strict=True)})
    return settings


def describe(setting):
    return ",".join(f"{name}={value}" for name, value in setting.items() if value not in (None, False))


@contextlib.contextmanager
def saved_for_backward():
    """Yields a dict of the tensors that autograd saves, one per storage."""
    saved = {}

    def record(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        yield saved


def bytes_in(saved):
    return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())


class OpCalls(TorchDispatchMode):
    """Records every dispatched op as (op, arguments)."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **(kwargs or {}))

    def ours(self):
        calls = [(op, args) for op, args in self.calls if op.namespace == "fusedformer"]
        return tree_map_only(torch.Tensor, torch.Tensor.detach, calls)

    def names(self):
        return [op.overloadpacket.__name__ for op, _ in self.calls]
