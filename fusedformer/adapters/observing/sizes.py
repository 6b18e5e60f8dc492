"""Batch sizes and lengths that show where they go.

Each is a prime that divides none of the model's own sizes, so an axis of tokens can be told by its size, even when it
has been merged with another. Code that reads one from a shape gets a `Size`, which reports a branch on it.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

BATCH = "batch"
LENGTH = "length"
OTHER = "other"  # a second length, such as the memory's
ROWS = "rows"  # a third axis before the features, as when each head is normalised
_NAMES = BATCH, LENGTH, OTHER, ROWS
Primes = Mapping[str, int]


class Symbolic(NamedTuple):
    """A size by its name, or as a function of others."""

    function: Any  # with no operands, the name
    operands: tuple["Symbolic | int", ...] = ()

    def evaluate(self, sizes: Primes) -> int:
        if not self.operands:
            return sizes[self.function]
        return self.function(*[x.evaluate(sizes) if isinstance(x, Symbolic) else x for x in self.operands])


def choose_primes(taken: Iterable[int], second_set: bool = False) -> dict[str, int]:
    """Primes that divide none of `taken`."""
    sizes = set(taken) - {0}
    primes = (n for n in itertools.count(5) if all(n % d for d in range(2, n)) and all(size % n for size in sizes))
    return dict(zip(_NAMES, itertools.islice(primes, len(_NAMES) if second_set else 0, None), strict=False))


class Size(int):
    """Calls `on_branch(is_corner)` when code looks at it. A corner compares it with 0, 1 or another size."""

    symbolic: Symbolic
    on_branch: Callable[[bool], None]

    def __new__(cls, value: int, symbolic: Symbolic, on_branch: Callable[[bool], None]) -> "Size":
        size = super().__new__(cls, value)
        size.symbolic = symbolic
        size.on_branch = on_branch
        return size

    @classmethod
    def of(cls, value: int, primes: Primes, on_branch: Callable[[bool], None]) -> int:
        """The size of an axis: a `Size` if it counts tokens, and otherwise `value` itself."""
        for name, prime in primes.items():
            if value and value % prime == 0:
                size = cls(prime, Symbolic(name), on_branch)
                return size if value == prime else size * cls.of(value // prime, primes, on_branch)
        return value


def plain(value: Any) -> Any:
    """A `Size` as an int, without counting that as a look at it."""
    return int.__int__(value) if type(value) is Size else value


def _arithmetic(function: Callable[..., int], reflected: bool) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not all(isinstance(operand, int) for operand in operands):
            return _look(function, reflected)(*operands)
        on_branch = operands[0].on_branch
        operands = operands[::-1] if reflected else operands
        symbolic = Symbolic(function, tuple(x.symbolic if type(x) is Size else x for x in operands))
        return Size(function(*map(plain, operands)), symbolic, on_branch)

    return method


def _look(function: Callable[..., Any], reflected: bool = False, compares: bool = False) -> Callable[..., Any]:
    def method(size: Size, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        values = [plain(size), *map(plain, others)]
        is_size = bool(others) and type(others[0]) is Size
        if not (compares and is_size and values[0] == values[1]):  # equal by construction, at any size
            size.on_branch(compares and (is_size or not others or values[1] <= 1))
        return function(*(values[::-1] if reflected else values))

    return method


for _name in ("add", "sub", "mul", "floordiv"):
    setattr(Size, f"__{_name}__", _arithmetic(getattr(operator, _name), reflected=False))
    setattr(Size, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _name in ("mod", "truediv", "pow"):
    setattr(Size, f"__{_name}__", _look(getattr(operator, _name)))
    setattr(Size, f"__r{_name}__", _look(getattr(operator, _name), reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Size, f"__{_name}__", _look(getattr(operator, _name), compares=True))
for _name, _method in (
    ("neg", _arithmetic(operator.neg, reflected=False)),
    ("bool", _look(bool, compares=True)),
    ("float", _look(float)),
    ("int", _look(int)),
):
    setattr(Size, f"__{_name}__", _method)
