"""A CUDA graph's rules on the CPU: capture runs nothing, and a replay repeats the ops on the same memory."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fusedformer import graphs
from tests.helpers import DEVICE


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        for argument in op._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                written = [value for value in tree_leaves(given.get(argument.name)) if value is not None]
                self.overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = op(*args, **kwargs)
        if not op.is_view:
            # Aliases, since autograd may later swap a tensor's memory for another's.
            self.ops.append((op, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs, result))))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, recorded in self.ops:
            for old, new in zip(tree_leaves(recorded), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor):
                    assert old.shape == new.shape, f"{op} takes its shape from the data"
                    old.copy_(new)
                else:  # only checks of CPU tensors read a value, and theirs never changes
                    assert old == new, f"{op} reads a value that changes"


class RecorderOnCpu:
    def warm_up(self, step):
        step()

    def capture(self, step):
        with RecordedGraph() as graph:
            step()
        with torch.no_grad():
            for tensor, before in reversed(graph.overwritten):
                tensor.copy_(before)
        return graph.replay


@contextlib.contextmanager
def graphs_in_use():
    """Yields the list of captures: of real graphs on a GPU, of stand-ins otherwise."""
    captures, real_recorder_for = [], graphs.recorder_for

    def recorder_for(device, brief):
        recorder = real_recorder_for(device, brief) if DEVICE == "cuda" else RecorderOnCpu()
        return SimpleNamespace(
            warm_up=recorder.warm_up, capture=lambda step: captures.append(brief) or recorder.capture(step)
        )

    with (
        mock.patch.object(graphs, "can_capture", return_value=True),
        mock.patch.object(graphs, "recorder_for", recorder_for),
    ):
        yield captures
