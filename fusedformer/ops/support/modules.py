"""Whether a module's weights may be read in place of calling it.

This is asked on every call, since hooks, LoRA, pruning and sharding can arrive at any time.
"""

from typing import Any

from torch import Tensor, nn

from fusedformer._torch_compat import has_hooks, own_parameters
from fusedformer.kernels.calls import Linear, Norm

__all__ = ["has_hooks", "is_plain", "read_linear", "read_norm"]

_DENSE_OR_ABSENT = Tensor, nn.Parameter, type(None)
_STOCK_FORWARDS = {
    cls: cls.forward
    for cls in (nn.Linear, nn.LayerNorm, nn.RMSNorm)
    if cls.forward.__globals__["__name__"] == cls.__module__  # else it was patched before this import
}


def is_plain(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's `forward` and nothing else, so that nobody would miss the call."""
    return not (has_hooks(module) or "forward" in module.__dict__)


def _parameters(module: Any) -> tuple[Any, Any] | None:
    """(weight, bias) of a plain module of torch's own.

    The class must match exactly: a LoRA layer shows its base's weight, and reading that would drop the adapter.
    """
    cls = type(module)
    if cls not in _STOCK_FORWARDS or cls.forward is not _STOCK_FORWARDS[cls] or not is_plain(module):
        return None
    parameters = own_parameters(module)
    if "weight" not in parameters or ("bias" not in parameters and cls is not nn.RMSNorm):
        return None  # something else computes it
    weight, bias = parameters["weight"], parameters.get("bias")
    return (weight, bias) if type(weight) in _DENSE_OR_ABSENT and type(bias) in _DENSE_OR_ABSENT else None


def read_linear(layer: Any) -> Linear | None:
    """The tensors of an `nn.Linear`, or None if the layer has to be called."""
    parameters = _parameters(layer) if type(layer) is nn.Linear else None
    return None if parameters is None else Linear(*parameters)


def read_norm(norm: Any) -> Norm | None:
    """The settings of an `nn.LayerNorm` or `nn.RMSNorm` over one axis, or None if it has to be called."""
    parameters = None if type(norm) is nn.Linear else _parameters(norm)
    if parameters is None or len(norm.normalized_shape) != 1 or norm.eps is None:
        return None
    return Norm(*parameters, norm.eps, type(norm) is nn.RMSNorm)
