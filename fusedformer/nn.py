"""torch.nn's Transformer classes, fused: the same constructors, calls and `state_dict` keys."""

import functools
from contextlib import ExitStack
from typing import Any, TypeVar

from torch import nn

from fusedformer.adapters.installing import STOCK_CLASSES, Adapter, adapted_forward, install
from fusedformer.adapters.parts.modules import NormModule
from fusedformer.adapters.recognising import torch_adapter

__all__ = [
    "LayerNorm",
    "MultiheadAttention",
    "RMSNorm",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]

_Class = TypeVar("_Class", bound=type[nn.Module])


def _adapter_of(cls: type) -> Adapter | None:
    return NormModule() if cls in (nn.LayerNorm, nn.RMSNorm) else torch_adapter(cls, check=False)


def _fused(cls: _Class) -> _Class:
    """Give the class what `swap` gives an instance, and have torch's constructor end by fusing the submodules."""
    stock: Any = cls.__base__
    STOCK_CLASSES[cls] = stock

    @functools.wraps(stock.__init__)
    def construct(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        stock.__init__(self, *args, **kwargs)
        for module in self.modules():
            inner_adapter = _adapter_of(type(module))
            if inner_adapter is not None:
                install(module, inner_adapter, ExitStack())

    members: dict[str, object] = {"__init__": construct, "fused_by": ()}
    adapter = _adapter_of(stock)
    if adapter is not None:
        members["forward"] = adapted_forward(stock, adapter, stock.forward, stock.forward)
        members["fused_by"] = (adapter,)
    for name, member in members.items():
        setattr(cls, name, member)
    return cls


@_fused
class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` on the norm kernel."""


@_fused
class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm` on the norm kernel."""


@_fused
class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, fused when called with `need_weights=False`, as the layers call it."""


@_fused
class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer` as an attention block and a feed-forward block."""


@_fused
class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    """`torch.nn.TransformerDecoderLayer` as two attention blocks and a feed-forward block."""


@_fused
class TransformerEncoder(nn.TransformerEncoder):
    """`torch.nn.TransformerEncoder` of fused layers."""


@_fused
class TransformerDecoder(nn.TransformerDecoder):
    """`torch.nn.TransformerDecoder` of fused layers."""


@_fused
class Transformer(nn.Transformer):
    """`torch.nn.Transformer` of fused layers."""
