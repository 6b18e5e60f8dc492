"""A module's weights as a value, where reading them does all that calling it would do."""

from typing import Any

from torch import Tensor, nn

from fusedformer._torch_compat import own_parameters
from fusedformer.kernels.calls import Norm
from fusedformer.ops.blocks.projection import Projection
from fusedformer.ops.support.guard import is_plain

_DENSE_OR_ABSENT = Tensor, nn.Parameter, type(None)
_STOCK_FORWARDS = {
    cls: cls.forward
    for cls in (nn.Linear, nn.LayerNorm, nn.RMSNorm)
    if cls.forward.__globals__["__name__"] == cls.__module__  # else it was patched before this import
}


def _parameters(module: nn.Module) -> tuple[Any, Any] | None:
    """Return (weight, bias) of a module of torch's own, or None if it has to be called."""
    if type(module).forward is not _STOCK_FORWARDS.get(type(module)) or not is_plain(module):
        return None
    parameters = own_parameters(module)
    if "weight" not in parameters or ("bias" not in parameters and type(module) is not nn.RMSNorm):
        return None  # something else computes it
    weight = parameters["weight"]
    bias = parameters.get("bias")
    return (weight, bias) if type(weight) in _DENSE_OR_ABSENT and type(bias) in _DENSE_OR_ABSENT else None


def read_norm(module: object) -> Norm | None:
    """Return the settings of an `nn.LayerNorm` or `nn.RMSNorm` over one axis, or None if it has to be called."""
    if type(module) is not nn.LayerNorm and type(module) is not nn.RMSNorm:
        return None
    parameters = _parameters(module)
    if parameters is None or len(module.normalized_shape) != 1 or module.eps is None:
        return None
    return Norm(*parameters, module.eps, type(module) is nn.RMSNorm)


def read_projection(module: object) -> Projection | None:
    """Return the weights of an `nn.Linear`, or None if it has to be called."""
    if type(module) is nn.Linear:  # exactly: a subclass may show a weight that is not all that it applies
        parameters = _parameters(module)
        return None if parameters is None else Projection(*parameters)
    return None
