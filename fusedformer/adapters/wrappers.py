"""Others' wrappers around a `forward`, such as accelerate's and TRL's, hold the function that they were made for."""

import copy
import functools
import inspect
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

_DEEPEST_WRAPPER = 8


def with_replaced(wrapper: Any, old: object, new: object, depth: int = _DEEPEST_WRAPPER) -> Any:
    """Returns a copy of `wrapper` that calls `new` where it would call `old`, or `wrapper` itself if it does not."""
    if wrapper is old:
        return new
    if not depth or not callable(wrapper) or isinstance(wrapper, nn.Module | type):
        return wrapper
    if isinstance(wrapper, MethodType):
        function = with_replaced(wrapper.__func__, old, new, depth - 1)
        return wrapper if function is wrapper.__func__ else MethodType(function, wrapper.__self__)

    def redirected(value: object) -> Any:
        return value if value is wrapper else with_replaced(value, old, new, depth - 1)

    def redirected_cell(cell: CellType) -> CellType:
        is_empty = cell == CellType()
        if is_empty or (value := redirected(cell.cell_contents)) is cell.cell_contents:
            return cell
        return CellType(value)

    cells = getattr(wrapper, "__closure__", None) or ()
    attributes = getattr(wrapper, "__dict__", {})
    new_cells = tuple(map(redirected_cell, cells))
    new_attributes = {name: redirected(value) for name, value in attributes.items()}
    pairs = zip((*cells, *attributes.values()), (*new_cells, *new_attributes.values()), strict=True)
    if all(before is after for before, after in pairs):
        return wrapper

    twin: Any
    if isinstance(wrapper, FunctionType):
        twin = copy_function(wrapper, wrapper.__globals__, new_cells)
    elif isinstance(wrapper, functools.partial):
        twin = copy.copy(wrapper)
    elif inspect.isfunction(type(wrapper).__call__):  # accelerate's refuses `copy.copy`
        twin = object.__new__(type(wrapper))
    else:
        return wrapper
    twin.__dict__ = new_attributes
    return twin


def copy_function(
    function: FunctionType, namespace: dict[str, Any], cells: tuple[CellType, ...] | None
) -> FunctionType:
    twin = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
