"""The layers' own tensors, whose addresses a graph holds."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fusedformer._torch_compat import own_tensors
from fusedformer.adapters.observing.graph import leaves
from fusedformer.adapters.refusal import Refusal


class Weights:
    """Parameters, buffers and tensors in plain attributes. The guard sees none move, nor the last kind be replaced."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        """Raises a `Refusal` if a graph cannot hold them."""
        modules = [module for layer in layers for module in layer.modules()]
        registered = {id(tensor): tensor for module in modules for tensor in own_tensors(module)}
        self.tensors = list(registered.values())
        self._attributes: list[tuple[dict[str, Any], str]] = [
            (vars(module), name)
            for module in modules
            for name, value in vars(module).items()
            if any(id(tensor) not in registered for tensor in leaves(value, Tensor))
        ]
        tensors = self._all()
        if any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors):
            raise Refusal("its weights are sharded or quantised")
        if len({tensor.device for tensor in tensors}) > 1:
            raise Refusal("its layers' tensors lie on several devices")
        self._addresses = list(map(Tensor.data_ptr, tensors))

    def are_in_place(self) -> bool:
        return list(map(Tensor.data_ptr, self._all())) == self._addresses

    def are_same_as(self, other: "Weights") -> bool:
        return self._addresses == other._addresses and list(map(id, self.tensors)) == list(map(id, other.tensors))

    def _all(self) -> list[Tensor]:
        return self.tensors + leaves([namespace.get(name) for namespace, name in self._attributes], Tensor)
