"""Triton's interpreter spends a third of its time building the same few types again. This remembers them."""

from typing import Any

import triton.language as tl
from triton.runtime import interpreter as stock

_stock_numpy_dtype = stock._get_np_dtype
_stock_block_type = tl.block_type.__init__
_stock_tensor = tl.tensor.__init__

# By Triton's name for a type, such as "pointer<fp16>", which is quicker to compare than the type.
_numpy_dtypes: dict[str, Any] = {}
_block_types: dict[tuple[Any, ...], dict[str, Any]] = {}
_tensors: dict[str, dict[str, Any]] = {}


def remember_types(scope: Any) -> None:
    """Until Triton's patch `scope` is restored."""
    scope.set_attr(stock, "_get_np_dtype", _numpy_dtype)
    scope.set_attr(tl.block_type, "__init__", _build_block_type)
    scope.set_attr(tl.tensor, "__init__", _build_tensor)


def _numpy_dtype(dtype: tl.dtype) -> Any:
    if dtype.name not in _numpy_dtypes:
        _numpy_dtypes[dtype.name] = _stock_numpy_dtype(dtype)
    return _numpy_dtypes[dtype.name]


def _build_block_type(self: tl.block_type, element_ty: tl.dtype, shape: Any) -> None:
    key = element_ty.name, *[getattr(size, "value", size) for size in shape]
    if key not in _block_types:
        _stock_block_type(self, element_ty, shape)
        _block_types[key] = dict(vars(self))
    vars(self).update(_block_types[key], element_ty=element_ty)


def _build_tensor(self: tl.tensor, handle: Any, type: tl.dtype) -> None:
    if type.name not in _tensors:
        _stock_tensor(self, None, type)
        _tensors[type.name] = dict(vars(self))
    vars(self).update(_tensors[type.name], handle=handle, type=type, dtype=type.scalar)
