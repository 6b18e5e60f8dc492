"""Triton's interpreter, repaired to behave as compiled code does, and wired to the memory checks.

Stock, it computes bf16 on raw bits and truncates to it, keeps loop variables and float arguments as Python
numbers, and reads zeros where a GPU reads garbage.
"""

import ast
import contextlib
import functools
import inspect
import textwrap
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton import JITFunction
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from fusedformer.testing.memory_checks import CheckedMemory, KernelFault
from fusedformer.testing.type_cache import remember_types

core = tl.core  # Triton patches the language modules that it finds among a function's globals


def _widen(handle: TensorHandle) -> TensorHandle:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bf16(values: np.ndarray) -> TensorHandle:
    rounded = torch.from_numpy(np.array(values, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _active_addresses(pointers: TensorHandle, mask: TensorHandle) -> np.ndarray:
    return pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)]


class _Builder(InterpreterBuilder):
    """Executes each Triton operation on NumPy arrays."""

    def __init__(self, memory: CheckedMemory, debug: bool) -> None:
        super().__init__()
        self.memory = memory
        self.options = stock.InterpreterOptions(debug=debug, sanitize_overflow=False)

    def get_bf16(self, value: float) -> TensorHandle:
        return _to_bf16(np.array([value]))

    def cast_impl(self, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        if dtype.scalar == tl.bfloat16:
            return _to_bf16(_widen(source).data)
        return super().cast_impl(_widen(source), dtype)

    def binary_op(self, left: TensorHandle, right: TensorHandle, op: Callable[..., Any]) -> TensorHandle:
        result = super().binary_op(_widen(left), _widen(right), op)
        if result.data.dtype == bool:  # stock, a comparison keeps its operands' type, and so makes a mask of numbers
            return TensorHandle(result.data, tl.int1)
        return _to_bf16(result.data) if left.dtype.scalar == tl.bfloat16 else result

    def create_dot(self, left: TensorHandle, right: TensorHandle, *rest: Any) -> TensorHandle:
        self.memory.flops += 2 * left.data.size * right.data.shape[-1]
        return super().create_dot(_widen(left), _widen(right), *rest)

    def create_masked_load(
        self, pointers: TensorHandle, mask: TensorHandle, other: TensorHandle | None, *rest: Any
    ) -> TensorHandle:
        self.memory.load(_active_addresses(pointers, mask))
        dtype = pointers.get_element_ty()
        if other is None and dtype.is_floating():
            other = self.cast_impl(TensorHandle(np.full(pointers.data.shape, np.nan), tl.float64), dtype)
        return super().create_masked_load(pointers, mask, other, *rest)

    def create_masked_store(self, pointers: TensorHandle, values: TensorHandle, mask: TensorHandle, *rest: Any) -> None:
        self.memory.store(_active_addresses(pointers, mask))
        super().create_masked_store(pointers, values, mask, *rest)

    def create_barrier(self) -> None:
        self.memory.barrier()

    def create_assert(self, condition: TensorHandle, message: str) -> None:
        if not condition:
            raise KernelFault(f"device-side assertion: {message}")

    def create_inline_asm(self, assembly: str, *rest: Any) -> None:
        if "trap" not in assembly:
            raise NotImplementedError(f"the interpreter cannot run {assembly!r}")
        raise KernelFault(f"device-side assertion: {assembly.partition('$0 ')[2]}")


def _scalar(value: float, dtype: tl.dtype) -> tl.tensor:
    return tl.tensor(TensorHandle(np.array([value], stock._get_np_dtype(dtype)), dtype), dtype)


def _tensor_range(*bounds: Any, **_pipelining: Any) -> Iterator[tl.tensor]:
    """`range` as the compiler sees it: the loop variable is a tensor as wide as the widest bound."""
    dtype = tl.int64 if any(getattr(bound, "dtype", None) == tl.int64 for bound in bounds) else tl.int32
    return (_scalar(index, dtype) for index in range(*bounds))


class _Rewriter(ast.NodeTransformer):
    """Makes Python's loops and assignments mean what they mean to the compiler."""

    def visit_For(self, node: ast.For) -> ast.For:
        self.generic_visit(node)
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func) in ("range", "tl.range"):
            node.iter.func = ast.Name("_tensor_range", ast.Load())
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.Assign:
        node.value = ast.Call(ast.Name("_assigned", ast.Load()), [node.value], [])
        return node


def _assigned(value: Any) -> Any:
    """A number becomes a tensor when it is given a name that is not declared constexpr."""
    if isinstance(value, tuple):
        return _map_tuple(_assigned, value)
    number = _unwrapped(value)
    return stock.interpreter_semantic.to_tensor(number) if isinstance(number, int | float) else value


def _unwrapped(value: Any) -> Any:
    """Constants run as plain Python values, which defer to a tensor on their right as a constexpr does not."""
    return value.value if isinstance(value, tl.constexpr) else value


def _map_tuple(function: Callable[[Any], Any], values: tuple[Any, ...]) -> tuple[Any, ...]:
    return getattr(values, "_make", tuple)(map(function, values))


@functools.cache
def _as_python(function: Callable[..., Any]) -> Callable[..., Any]:
    lines, first_line = inspect.getsourcelines(function)
    tree = _Rewriter().visit(ast.parse(textwrap.dedent("".join(lines))))
    tree.body[0].decorator_list = []
    ast.increment_lineno(ast.fix_missing_locations(tree), first_line - 1)
    scope = {name: _unwrapped(value) for name, value in function.__globals__.items()}
    scope |= {"_tensor_range": _tensor_range, "_assigned": _assigned}
    exec(compile(tree, inspect.getfile(function), "exec"), scope)
    return scope[function.__name__]


def _as_argument(value: Any) -> Any:
    if isinstance(value, tuple):
        return _map_tuple(_as_argument, value)
    if isinstance(value, float):
        return _scalar(value, tl.float32)
    return _unwrapped(stock._implicit_cvt(value))


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors_in(item)


@contextlib.contextmanager
def _language_executed_by(builder: _Builder) -> Iterator[None]:
    scope = stock._LangPatchScope()
    scope.set_attr(stock, "interpreter_builder", builder)
    scope.set_attr(stock.interpreter_semantic, "builder", builder)
    language = stock._patch_lang(_language_executed_by.__wrapped__)  # type: ignore[attr-defined]
    remember_types(scope)
    scope.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
    scope.set_attr(JITFunction, "__call__", lambda jitted, *args, **kw: _as_python(jitted.fn)(*args, **kw))
    try:
        # A GPU computes with infinities and NaN in silence.
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            yield
    finally:
        scope.restore()
        language.restore()


def run(kernel: JITFunction, programs: int, args: tuple[Any, ...], options: dict[str, Any]) -> CheckedMemory:
    """Run a launch, one program after another, and return its counts."""
    memory = CheckedMemory(_tensors_in(args))
    builder = _Builder(memory, options.get("debug", False))
    builder.set_grid_dim(programs, 1, 1)
    with _language_executed_by(builder):
        arguments = [
            value if parameter.is_constexpr else _as_argument(value)
            for parameter, value in zip(kernel.params, args, strict=True)
        ]
        for program in range(programs):
            builder.set_grid_idx(program, 0, 0)
            memory.start_program()
            try:
                kernel(*arguments)
            except KernelFault as fault:
                fault.add_note(f"in program {program} of {kernel.__name__}")
                raise
    return memory
