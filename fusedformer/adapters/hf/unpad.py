"""Stacks of layers that drop their padding."""

from contextlib import ExitStack

from torch import nn

from fusedformer.adapters.report import Entry


def unpad_stacks(model: nn.Module, undo: ExitStack) -> list[Entry]:
    """Runs after every other adapter is installed."""
    return []
