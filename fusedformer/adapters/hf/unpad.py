"""Stacks of layers that drop their padding."""

from torch import nn

from fusedformer.adapters.adapter import Adapter


def recognise(module: nn.Module) -> Adapter | None:
    """The adapter of a stack that can run on packed tokens, if `module` is one."""
    return None
