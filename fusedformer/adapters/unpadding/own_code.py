"""The general route: a layer runs its own code on packed tokens, laid out as one long sequence."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedformer._torch_compat import edit_count
from fusedformer.adapters.gating import this_thread
from fusedformer.adapters.huggingface import caches
from fusedformer.adapters.installing import Adapter
from fusedformer.adapters.observing.graph import Argument
from fusedformer.adapters.observing.signatures import Arguments, arguments_of, call_with
from fusedformer.adapters.observing.twins import follow
from fusedformer.adapters.parts.attention import AttentionFunction
from fusedformer.adapters.unpadding.packing import Packing, RunPadded
from fusedformer.adapters.unpadding.routes import PaddedChild, Route
from fusedformer.ops.packing import Tokens
from fusedformer.ops.support.precision import autocast_dtype
from fusedformer.ops.torch_path.linear import linear


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.own_code: OwnCode | None = None


_this_thread = _ThreadState()


class OwnCode:
    """One layer's call. `arguments` are those that its packed code gets in place of the stack's."""

    def __init__(self, layer: nn.Module, packing: Packing, route: Route, arguments: Arguments) -> None:
        packing.require_masks()
        self._layer = layer
        self._packing = packing
        self._route = route
        self._padded = {follow(layer, path): child for path, child in route.padded.items()}
        self._originals: dict[int, Any] = {}  # by the id of what stands in for each
        self.arguments = {key: self._for_packed_keys(value) for key, value in arguments.items()}
        for place, layout in route.packed_arguments:
            original = place.of(arguments)
            packed = packing.once(packing.pack, original, layout)
            self._originals[id(packed)] = original
            self.arguments = _replaced(self.arguments, place, packed)

    def _for_packed_keys(self, value: Any) -> Any:
        """A KV cache is filled with padded keys, as stock code would fill it."""
        if not hasattr(value, "get_seq_length"):
            return value
        packing = self._packing  # `self` holds the stand-in, which must not hold it in turn

        def write(k: Tensor, v: Tensor, is_cross: bool, layer: int) -> None:
            tokens = packing.memory if is_cross and packing.memory else packing.tokens
            k, v = (tokens.unpack(_as_rows(x)).transpose(1, 2) for x in (k, v))
            caches.write(value, k, v, is_cross, layer)

        stand_in = caches.stand_in(write, caches.has_cross_attention(value))
        self._originals[id(stand_in)] = value
        return stand_in

    @contextlib.contextmanager
    def running(self, is_packed: bool = True) -> Iterator[None]:
        outer = _this_thread.own_code, this_thread.attend_packed
        _this_thread.own_code, this_thread.attend_packed = (self, self._attend) if is_packed else (None, None)
        try:
            yield
        finally:
            _this_thread.own_code, this_thread.attend_packed = outer

    def _attend(
        self, function: AttentionFunction | None, stock: Callable[..., Any], *args: Any, **keywords: Any
    ) -> tuple[Tensor, None]:
        """Transformers' attention interface, on [1, H, T, D]."""
        packing = self._packing
        q, k, v = map(_as_rows, args[:3])
        mask = args[3]
        is_cross = self._is_cross(function)
        options = None
        if function is not None:
            options = packing.attention_options((function.module, 0), self._route, function, is_cross, mask, keywords)
        if function is None or options is None:
            return packing.attend_padded(stock, is_cross, q, k, v, mask, **keywords).unsqueeze(0), None
        dtype = autocast_dtype(q) or v.dtype
        batch = packing.batch(is_cross, **options)
        out = batch.attention(
            *[x.to(dtype) for x in (q, k, v)], scale=keywords.get("scaling"), dropout_p=function.rate(keywords)
        )
        return out.unsqueeze(0), None

    def _is_cross(self, function: AttentionFunction | None) -> bool:
        crossing = self._route.cross_attention
        if function is None and crossing:
            raise RunPadded("its attention function is none that we know")
        return function is not None and any(follow(self._layer, path) is function.module for path in crossing)

    def call_padded(self, module: nn.Module, forward: Callable[..., Any], arguments: Arguments) -> Any:
        """Returns the child's result, packed again; or None if the child runs packed."""
        child = self._padded.get(module)
        if child is None:
            return None
        packing = self._packing
        rows = {}
        for place, layout in child.inputs:
            value = place.of(arguments)
            if id(value) in self._originals:
                arguments = _replaced(arguments, place, self._originals[id(value)])
            elif not any(value is given for given in _leaves_of(self.arguments)[1:]):
                padded = packing.unpack(value, layout)
                arguments = _replaced(arguments, place, padded)
                if layout == (1, True, False) and padded.dim() == 3:
                    rows[padded] = value.squeeze(0)
        arguments = {key: self._originals.get(id(value), value) for key, value in arguments.items()}
        with self.running(is_packed=False), self.packing_linears(child, rows):
            result = call_with(forward, arguments)
        for place, layout in child.outputs:
            result = _replaced(result, place, packing.pack(place.of(result), layout))
        return result

    def packing_linears(self, child: PaddedChild, rows: dict[Tensor, Tensor]) -> TorchFunctionMode:
        return _PackedLinears(self._packing.tokens, [follow(self._layer, path) for path in child.weights], rows)


def _leaves_of(arguments: Arguments) -> list[Any]:
    return [item for value in arguments.values() for item in (value if isinstance(value, tuple | list) else (value,))]


def _as_rows(heads: Tensor) -> Tensor:
    """[1, H, T, D] as [T, H, D]."""
    return heads.squeeze(0).transpose(0, 1)


def _replaced(container: Any, place: Argument, value: Any) -> Any:
    """Returns a copy of the arguments or the result, with `value` at `place`."""
    if not place.path:
        return value
    key, *rest = place.path
    item = _replaced(container[key], Argument(tuple(rest)), value)
    if isinstance(container, dict):
        return container | {key: item}
    return type(container)([item if index == key else each for index, each in enumerate(container)])


class _PackedLinears(TorchFunctionMode):
    """Inside code that has the padded batch, the linear layers still multiply the real tokens alone."""

    def __init__(self, tokens: Tokens, weights: list[Tensor], rows: dict[Tensor, Tensor]) -> None:
        self._tokens = tokens
        self._weights = set(map(id, weights))
        self._rows = {id(padded): (padded, edit_count(padded), packed) for padded, packed in rows.items()}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.linear or kwargs or len(args) != 3 or type(args[1]) not in (Tensor, nn.Parameter):
            return function(*args, **(kwargs or {}))
        x, weight, bias = args
        _, edits, rows = self._rows.get(id(x), (None, None, None))
        if rows is None or edits != edit_count(x):
            if id(weight) not in self._weights or x.shape[:-1] != self._tokens.shape:
                return linear(x, weight, bias)
            rows = self._tokens.pack(x)
        return self._tokens.unpack(linear(rows, weight, bias))


@dataclasses.dataclass(frozen=True)
class MixesTokens(Adapter):
    """A child that is given the padded batch while its layer runs packed."""

    def takes(self, module: nn.Module, x: Any) -> bool:
        return not torch.compiler.is_dynamo_compiling() and _this_thread.own_code is not None

    def run(self, module: nn.Module, x: Any, arguments: dict[str, Any]) -> Any:
        own_code = _this_thread.own_code
        assert own_code is not None
        return own_code.call_padded(
            module, lambda *args, **kwargs: self.proceed(module, *args, **kwargs), arguments_of((x,), arguments)
        )
