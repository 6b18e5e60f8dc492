"""A module's attribute as a value that can be compared, and the containers in which it may change."""

import operator
import sys
from collections.abc import Iterable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

Containers = dict[int, Iterable[object]]
"""Each is a live view, under the id of what it shows."""

DEEPEST_SETTING = 3  # as in `module.config.rope_parameters["rope_theta"]`
_LARGEST_SETTING = 256  # entries. A larger container is data, such as a table of labels
_SCALARS = (type(None), bool, int, float, str, torch.dtype, torch.device)
_LIBRARIES = {
    "torch",
    "numpy",
    "transformers",
    "peft",
    "accelerate",
    "kernels",
    "fusedformer",
    *sys.stdlib_module_names,
}

tensor_facts = operator.attrgetter("dtype", "shape", "device", "requires_grad")


def read_setting(value: object, containers: Containers, depth: int = DEEPEST_SETTING) -> object:
    """Return a value that is equal for equal settings. What may change in place in it is added to `containers`."""
    if isinstance(value, _SCALARS):
        return type(value), value
    if isinstance(value, Tensor):
        return type(value), () if nn.parameter.is_lazy(value) else tensor_facts(value)
    if isinstance(value, nn.Module):
        return type(value)
    if callable(value):
        parts = _parts_of(value, containers) if depth else ()
        return _Identity(value), *[read_setting(part, containers, depth - 1) for part in parts]
    is_container = isinstance(value, dict | list | tuple | set | frozenset)
    items = value if is_container else getattr(value, "__dict__", value)
    if not depth or not isinstance(items, dict | list | tuple | set | frozenset) or len(items) > _LARGEST_SETTING:
        return _Identity(value)
    values = items.values() if isinstance(items, dict) else items
    if not isinstance(items, tuple | frozenset):
        containers[id(items)] = items
    keys = tuple(items) if isinstance(items, dict) else ()
    return type(value), keys, tuple([read_setting(item, containers, depth - 1) for item in values])


def _parts_of(value: object, containers: Containers) -> Iterable[object]:
    """Return what a user's class or function holds, such as a switch in its closure, and add it to `containers`."""
    if isinstance(value, MethodType):
        value = value.__func__
    if isinstance(value, type) and not is_library(package_of(value)):
        containers[id(value)] = vars(value).values()
        return [item for name, item in vars(value).items() if not name.startswith("__") and not callable(item)]
    if isinstance(value, FunctionType) and value.__closure__ and not is_library(package_of(value.__globals__)):
        containers[id(value)] = _Closure(value.__closure__)
        return containers[id(value)]
    return ()


def package_of(owner: type | dict[str, Any]) -> str:
    """Return the top package of a class, or of a file's globals."""
    name = owner.get("__name__") if isinstance(owner, dict) else owner.__module__
    return str(name).partition(".")[0]


def is_library(package: str) -> bool:
    """Whether this package's own state is known to hold no settings of a model."""
    return package in _LIBRARIES


class _Closure:
    """A live view of what its cells hold."""

    def __init__(self, cells: tuple[CellType, ...]) -> None:
        self._cells = [cell for cell in cells if cell != CellType()]

    def __iter__(self) -> Iterator[object]:
        return map(operator.attrgetter("cell_contents"), self._cells)


class _Identity:
    """Equal only for one object, which it keeps alive so that its id is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value
