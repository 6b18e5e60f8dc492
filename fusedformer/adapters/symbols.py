"""A stand-in for a tensor that holds a formula, so that two spellings of one computation compare equal.

A formula is a polynomial, multiplied out. What is no polynomial (the input, a weight, a mean, a tanh, a square root)
is one of its variables, an `Atom`. So `x / sqrt(v)` equals `x * rsqrt(v)`, and `F.silu(x)` equals `x * sigmoid(x)`.
A `Symbol` has only the methods that norms and MLPs need. Any other use, such as a branch, raises `Untraceable`.
"""

import collections
import copy
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch

from fusedformer._torch_compat import autocast_covers


class Untraceable(Exception):
    """Its message goes on from "its code"."""


class Dtypes(NamedTuple):
    """One setting that a module may be called in."""

    x: torch.dtype = torch.float32
    weight: torch.dtype = torch.float32
    autocast: bool = False  # CUDA's, which runs powers and norms in fp32

    @property
    def matmul(self) -> torch.dtype:
        return torch.bfloat16 if self.autocast else self.weight


@dataclass(frozen=True)
class Atom:
    kind: str
    detail: Any = None  # such as a weight's path
    formula: frozenset[Any] | None = None  # the operand's
    operand: Any = field(default=None, compare=False)


Product = frozenset[tuple[Atom, float]]  # (atom, power)


class Opaque:
    """A value that code may pass on, but not look at."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _refuse(self, *_: object) -> NoReturn:
        raise Untraceable(f"branches on {self.name}")

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __float__ = __index__ = _refuse


class Training(Opaque):
    """`module.training`, which only dropout may take."""

    def __init__(self, path: tuple[str, ...]) -> None:
        self.name, self.path = "the training mode", path


class _Shape(Opaque):
    def __getitem__(self, index: Any) -> Any:
        """The last axis may be named as the one to normalise."""
        return self if index == -1 else (self,) if index == slice(-1, None) else self._refuse()


class Symbol(Opaque):
    shape: Any = _Shape("the input's shape")

    def __init__(self, terms: dict[Product, float], dtype: torch.dtype, dtypes: Dtypes) -> None:
        self.name, self.dtype, self.dtypes = "a tensor's values", dtype, dtypes
        self.terms = {product: factor for product, factor in terms.items() if factor}

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") else Untraceable(f"uses Tensor.{name}")

    # Looking at a formula

    @property
    def formula(self) -> frozenset[Any]:
        """Equal for equal formulas. Constants count to fp32's precision, since people write out sqrt(2 / pi)."""
        return frozenset((product, float(f"{factor:.7g}")) for product, factor in self.terms.items())

    def atoms(self, kind: str) -> Iterator[Atom]:
        """At every depth, with repeats."""
        for atom in {atom for product in self.terms for atom, _ in product}:
            yield from [atom] if atom.kind == kind else []
            yield from [] if atom.operand is None else atom.operand.atoms(kind)

    def as_atom(self, kind: str) -> Atom | None:
        """The atom of this kind that is the whole formula, if one is."""
        return next((atom for atom in self.atoms(kind) if self.terms == {frozenset({(atom, 1)}): 1}), None)

    def of(self, atom: Atom, dtype: torch.dtype | None = None) -> "Symbol":
        return Symbol({frozenset({(atom, 1)}): 1}, dtype or self.dtype, self.dtypes)

    def through(self, kind: str, detail: Hashable = None, dtype: torch.dtype | None = None) -> "Symbol":
        """The result of a function that is no polynomial."""
        return self.of(Atom(kind, detail, self.formula, copy.copy(self)), dtype)

    # Arithmetic

    def _operand(self, other: Any) -> "Symbol":
        if isinstance(other, Symbol):
            return other
        if type(other) not in (int, float):
            raise Untraceable(f"computes with {getattr(other, 'name', type(other).__name__)}")
        return Symbol({frozenset(): other}, self.dtype, self.dtypes)

    def add(self, other: Any) -> "Symbol":
        other = self._operand(other)
        terms = {key: self.terms.get(key, 0) + other.terms.get(key, 0) for key in self.terms | other.terms}
        return Symbol(terms, torch.promote_types(self.dtype, other.dtype), self.dtypes)

    def mul(self, other: Any) -> "Symbol":
        other = self._operand(other)
        terms: dict[Product, Any] = collections.defaultdict(int)
        for left, left_factor in self.terms.items():
            for right, right_factor in other.terms.items():
                powers: dict[Atom, Any] = collections.defaultdict(int, left)
                for atom, power in right:
                    powers[atom] += power
                terms[frozenset(item for item in powers.items() if item[1])] += left_factor * right_factor
        return Symbol(terms, torch.promote_types(self.dtype, other.dtype), self.dtypes)

    def _power(self, exponent: Any) -> "Symbol":
        if type(exponent) not in (int, float):
            raise Untraceable("raises to a power that is no constant")
        if exponent in (1, 2, 3):
            return math.prod([self] * int(exponent))  # type: ignore[return-value]
        if exponent == -1 and len(self.terms) == 1:
            ((product, factor),) = self.terms.items()
            return Symbol({frozenset((atom, -power) for atom, power in product): 1 / factor}, self.dtype, self.dtypes)
        base = Atom("base", None, self.formula, copy.copy(self))
        return Symbol({frozenset({(base, exponent)}): 1}, self.dtype, self.dtypes)

    def _widened(self) -> "Symbol":
        return self.float() if self.dtypes.autocast else self

    def pow(self, exponent: Any) -> "Symbol":
        return self._widened()._power(exponent)

    def sub(self, other: Any) -> "Symbol":
        return self + self._operand(other) * -1

    def div(self, other: Any) -> "Symbol":
        return self * self._operand(other)._power(-1)

    def square(self) -> "Symbol":
        return self.pow(2)

    def sqrt(self) -> "Symbol":
        return self._power(0.5)

    def rsqrt(self) -> "Symbol":
        return self.pow(-0.5)

    def __rtruediv__(self, other: Any) -> "Symbol":
        return self.pow(-1) * other

    def _in_place(self, other: Any) -> NoReturn:
        raise Untraceable("changes a tensor in place")

    __add__ = __radd__ = add
    __mul__ = __rmul__ = mul
    __sub__, __truediv__, __pow__ = sub, div, pow
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _in_place

    # Casts, which may round no more coarsely than the module's own dtypes do

    def to(self, dtype: Any) -> "Symbol":
        dtype = dtype.dtype if isinstance(dtype, Symbol) else dtype
        if dtype not in (torch.float32, self.dtypes.x, self.dtypes.weight, self.dtypes.matmul):
            raise Untraceable(f"casts to {dtype}")
        return self if dtype == self.dtype else Symbol(self.terms, dtype, self.dtypes)

    type_as = to

    def float(self) -> "Symbol":
        return self.to(torch.float32)

    def contiguous(self) -> "Symbol":
        return self

    # Along the last axis

    def size(self, dim: int) -> Any:
        return self.shape[dim]

    def mean(self, dim: Any = None, keepdim: bool = False) -> "Symbol":
        if dim not in (-1, (-1,), [-1]) or not keepdim:
            raise Untraceable("takes a mean that is not along the last axis")
        return self.through("mean")

    def var(self, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: int = 1) -> "Symbol":
        if unbiased and correction:
            raise Untraceable("takes the unbiased variance")
        return (self - self.mean(dim, keepdim))._power(2).mean(dim, keepdim)

    def rms_norm(self, normalized_shape: Any, weight: Any = None, eps: Any = None) -> "Symbol":
        if len(normalized_shape) != 1:
            raise Untraceable("normalises over several axes")
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        out = self * (self._power(2).mean(-1, True) + eps)._power(-0.5) * (1 if weight is None else weight)
        return Symbol(out.terms, (self._widened() if autocast_covers("rms_norm") else self).dtype, self.dtypes)

    def layer_norm(self, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> "Symbol":
        out = (self - self.mean(-1, True)).rms_norm(normalized_shape, weight, eps) + (0 if bias is None else bias)
        return Symbol(out.terms, self._widened().dtype, self.dtypes)

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Symbol", "Symbol"]:
        if (chunks, dim) != (2, -1):
            raise Untraceable("splits a tensor other than in half")
        return self.through("half", 0), self.through("half", 1)

    # Elementwise

    def _result(self, result: "Symbol", inplace: bool) -> "Symbol":
        if inplace:
            self.terms = result.terms
        return result

    def tanh(self) -> "Symbol":
        return self.through("tanh")

    def erf(self) -> "Symbol":
        return self.through("erf")

    def sigmoid(self) -> "Symbol":
        return self.through("sigmoid")

    def relu(self, inplace: bool = False) -> "Symbol":
        return self._result(self.through("relu"), inplace)

    def silu(self, inplace: bool = False) -> "Symbol":
        return self._result(self * self.sigmoid(), inplace)

    def gelu(self, approximate: str = "none") -> "Symbol":
        if approximate == "tanh":
            return 0.5 * self * (1 + (math.sqrt(2 / math.pi) * (self + 0.044715 * self._power(3))).tanh())
        return 0.5 * self * (1 + (self / math.sqrt(2)).erf())

    def dropout(self, p: Any = 0.5, training: Any = True, inplace: bool = False) -> "Symbol":
        if not isinstance(training, Training):
            raise Untraceable("has a dropout that does not follow the training mode")
        return self._result(self.through("dropout", (p, training.path)), inplace)
