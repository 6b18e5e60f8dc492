"""Nested tuples of tensors and settings, taken apart for an autograd Function, which sees only flat arguments."""

import functools
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")

TENSOR = ...  # marks a tensor's place in a structure


class Interned(Generic[Value]):
    """Stands for a nested value in the key of a recording. Equal values get one object, which hashes by identity."""

    def __init__(self, value: Value) -> None:
        self.value = value


def intern(value: Value) -> Interned[Value]:
    return Interned(value) if torch.compiler.is_compiling() else _interned(value)


_interned = functools.lru_cache(maxsize=4096)(Interned)


class Flat(NamedTuple):
    structure: Interned[tuple[Any, ...]]  # the tuples and settings, without the tensors
    tensors: list[Tensor]


def flatten(tree: tuple[Any, ...]) -> Flat:
    tensors: list[Tensor] = []
    return Flat(intern(_without_tensors(tree, tensors)), tensors)


def _without_tensors(tree: tuple[Any, ...], tensors: list[Tensor]) -> tuple[Any, ...]:
    items = list(tree)
    for index, item in enumerate(tree):
        if isinstance(item, tuple):
            items[index] = _without_tensors(item, tensors)
        elif item is not None and isinstance(item, Tensor):
            tensors.append(item)
            items[index] = TENSOR
    return _like(tree, items)


def unflatten(structure: Any, tensors: Iterator[Any]) -> Any:
    """Return the tree that `flatten` took apart, with the next of `tensors` in each tensor's place."""
    if isinstance(structure, Interned):
        structure = structure.value
    if structure is TENSOR:
        return next(tensors)
    if isinstance(structure, tuple):
        return _like(structure, [unflatten(item, tensors) for item in structure])
    return structure


def _like(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    kind = type(original)
    return tuple(items) if kind is tuple else kind(*items)
