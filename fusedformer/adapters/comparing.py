"""The first eager call of each kind of fused part is also run beside the stock code, and compared with it.

That catches a mistake in our matching, and a kernel that is wrong on this card. Both sides run on twins of the module,
without dropout and in a thread of their own, so hooks, gradients and the random generator stay as they are.
"""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer import _torch_compat
from fusedformer.adapters.gating import comparing, is_dense, this_thread
from fusedformer.adapters.observing.graph import leaves, map_leaves
from fusedformer.adapters.observing.signatures import Arguments, call_with
from fusedformer.adapters.observing.twins import in_isolation, twins_of
from fusedformer.ops.support.backends import can_read_values
from fusedformer.ops.support.precision import autocast_dtype, matmul_dtype

# Relative to a tensor's norm. In 16 bits, ours may also be off by a multiple of what the stock code is off by.
_FP32_TOLERANCE, _COARSE_TOLERANCE, _MULTIPLE_OF_STOCK = 2e-3, 2e-2, 4
_SMALLEST_SHARE = 0.05  # of the largest gradient. A smaller one, such as the keys' bias's, may be rounding alone
_MOST_OVERFLOWS = 4  # calls whose stock result is not finite, before we stop trying

mismatches: dict[str, str | None] = {}
"""By kind of part: how it differed from the stock code, or None if it agreed. Each swap starts anew."""
_overflows: collections.Counter[str] = collections.Counter()


class Example(NamedTuple):
    arguments: Arguments  # the tokens come first
    real: Tensor | None = None  # [B, L]: the positions to compare, if not all
    extra: dict[str, Any] | None = None  # more keywords for our side


def two_rows(arguments: Arguments, rows: Any = slice(2)) -> Arguments:
    """A slice of the batch. A KV cache, and packed documents, which stock code ignores, are left out."""
    x = arguments[0]

    def sliced(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value[rows] if value.dim() > 1 and x.dim() > 2 and value.shape[0] == x.shape[0] else value
        return None if hasattr(value, "get_seq_length") else value

    return {key: map_leaves(sliced, value) for key, value in arguments.items() if "cu_seq_lens" not in str(key)}


def find_mismatch(module: nn.Module, kind: str, x: Tensor, example: Callable[[], Example]) -> str | None:
    """Returns how this kind of part differs from its stock code, if it does. Only the first call compares them."""
    if kind not in mismatches:
        in_backward = _torch_compat.running_node_number() is not None  # whose thread ours would wait for
        if this_thread.is_comparing or in_backward or not can_read_values(x) or not x.numel() or x.is_meta:
            return None
        context = _Context(x, wants_gradients=module.training or torch.is_grad_enabled())
        try:
            mismatches[kind] = in_isolation(lambda: _compare(module, example, context))
        except FloatingPointError:
            _overflows[kind] += 1
            if _overflows[kind] % _MOST_OVERFLOWS == 0:
                mismatches[kind] = None
    return mismatches.get(kind)


class _Context:
    """What the other thread needs of this one."""

    def __init__(self, x: Tensor, wants_gradients: bool) -> None:
        self.device = x.device
        self.stream = torch.cuda.current_stream(x.device) if x.is_cuda else None
        self.autocast = autocast_dtype(x)
        self.is_16_bit = matmul_dtype(x).itemsize == 2
        self.is_coarse = self.is_16_bit or (x.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32")
        self.wants_gradients = wants_gradients


def _compare(module: nn.Module, make_example: Callable[[], Example], context: _Context) -> str | None:
    """Raises a FloatingPointError if this batch cannot tell, as when it overflows."""
    gpus = [] if context.stream is None else [context.device]
    with torch.cuda.stream(context.stream), torch.random.fork_rng(gpus), comparing():
        try:
            example = make_example()
            stock = _results(module, example, context)
            exact = _results(module, example, context, in_fp32=True) if context.is_16_bit else stock
        except Exception:  # no twin can run it: its weights are offloaded, say
            return None
        if not all(tensor.isfinite().all() for tensor in stock.values()):
            raise FloatingPointError
        this_thread.runs_stock = False
        try:
            ours = _results(module, example, context)
        except torch.OutOfMemoryError:
            return None
        except Exception as error:
            return f"it failed in a trial ({type(error).__name__}: {error})"
        return _difference(ours, stock, exact, _COARSE_TOLERANCE if context.is_coarse else _FP32_TOLERANCE)


def _results(module: nn.Module, example: Example, context: _Context, in_fp32: bool = False) -> dict[str, Tensor]:
    """The output, and the gradients of the tokens and of the trained weights, by name."""

    def widened(tensor: Tensor) -> Tensor:
        return tensor.detach().float() if in_fp32 and tensor.is_floating_point() else tensor.detach()

    def weight(tensor: Tensor) -> Tensor:
        return widened(tensor).requires_grad_(tensor.requires_grad) if is_dense(tensor) else tensor

    copies: dict[int, Tensor] = {}  # one tensor in two places stays one

    def argument(value: Any) -> Any:
        return copies.setdefault(id(value), widened(value).clone()) if isinstance(value, Tensor) else value

    arguments = map_leaves(argument, example.arguments)
    x = arguments[0].requires_grad_(context.wants_gradients)
    with twins_of(module, weight) as twins, torch.set_grad_enabled(context.wants_gradients):
        twin = twins[module]
        for each in twins.values():
            vars(each)["training"] = False
        if example.extra is not None and not this_thread.runs_stock:
            arguments |= example.extra
        with torch.autocast(context.device.type, context.autocast, context.autocast is not None and not in_fp32):
            out = leaves(call_with(type(twin).forward.__get__(twin), arguments), Tensor)[0]
        out = out if example.real is None else out[example.real.to(out.device)]
        results = {"output": out.detach()}
        if context.wants_gradients:
            inputs = {"input": x} | {name: each for name, each in twin.named_parameters() if each.requires_grad}
            direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(out)
            gradients = torch.autograd.grad(out, list(inputs.values()), direction, materialize_grads=True)
            results |= {f"gradient of {name}": each for name, each in zip(inputs, gradients, strict=True)}
    return results


def _difference(
    ours: dict[str, Tensor], stock: dict[str, Tensor], exact: dict[str, Tensor], tolerance: float
) -> str | None:
    sizes = {name: float(tensor.float().norm()) for name, tensor in exact.items()}
    largest = max((size for name, size in sizes.items() if name != "output"), default=0.0)
    for name, expected in exact.items():
        if ours[name].shape != expected.shape or ours[name].dtype != stock[name].dtype:
            return f"its {name} had another shape or dtype than the stock code's"
        size = sizes[name] if name == "output" else max(sizes[name], _SMALLEST_SHARE * largest)
        error, stock_error = (float((each[name].float() - expected.float()).norm()) for each in (ours, stock))
        if not error <= tolerance * size + _MULTIPLE_OF_STOCK * stock_error:
            return f"its {name} differed from the stock code's by {error / (size or 1):.2g} of its norm"
    return None
