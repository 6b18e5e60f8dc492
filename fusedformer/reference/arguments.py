"""The package's own values that the reference is given. It imports none of them, so they are described here."""

from typing import Any, Protocol, TypeAlias, runtime_checkable

from torch import Tensor

Config: TypeAlias = Any  # an `ff.TransformerConfig`
Linear: TypeAlias = tuple[Tensor, Tensor | None]  # weight and bias, as in `ff.Linear`


@runtime_checkable
class Norm(Protocol):
    """An `ff.Norm`."""

    @property
    def weight(self) -> Tensor | None: ...
    @property
    def bias(self) -> Tensor | None: ...
    @property
    def eps(self) -> float: ...
    @property
    def rms(self) -> bool: ...
    @property
    def weight_offset(self) -> float: ...
