"""Telling that a function's code is code that we have read, whatever its class is called.

A digest is taken of the syntax tree, without comments, annotations, messages and the names of local variables. It
covers the methods and functions of the same file that the code calls. Code that is wrapped, or has no source, has none.

To print digests:  python -m fusedformer.adapters.known_code llama.LlamaDecoderLayer
"""

import ast
import dataclasses
import dis
import functools
import hashlib
import inspect
import pkgutil
import sys
import textwrap
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any, NamedTuple

from fusedformer.adapters.adapter import stock_class
from fusedformer.ops.support.library import run_at_trace_time

_IDLE_DECORATORS = {"auto_docstring", "deprecate_kwarg", "use_kernel_forward_from_hub", "use_kernel_func_from_hub"}
_IDLE_FIELDS = {"annotation", "returns", "type_comment", "ctx", "kind", "simple"}
_JUDGED_APART = {"eager_attention_forward"}  # it runs only if the model chooses it


@dataclasses.dataclass(frozen=True, init=False)
class KnownCode:
    """One class of transformers, such as "llama.LlamaAttention", and its digests in the versions that we have read."""

    example: str
    digests: tuple[str, ...]

    def __init__(self, example: str, *digests: str) -> None:
        vars(self).update(example=example, digests=digests)

    def matches(self, module: Any) -> bool:
        """Whether the `forward` of the module's class is this code, right now. Quick enough to ask on each call."""
        cls = stock_class(module)
        return _method_digest(cls, cls.forward) in self.digests


def example_digest(example: str) -> str | None:
    """The digest of a class or function of the installed transformers."""
    family, _, name = example.partition(".")
    found: Any = pkgutil.resolve_name(f"transformers.models.{family}.modeling_{family}:{name}")
    return _method_digest(found, found.forward) if issubclass(type(found), type) else digest(found)


def digest(function: Any) -> str | None:
    function = _behind_hub_kernel(function)
    return _method_digest(object, function) if type(function) is FunctionType else None


class _Reading(NamedTuple):
    digest: str | None
    callees: list[tuple[Any, str, Any]]  # (owner, name, value): a patch of one voids the digest


@run_at_trace_time
def _method_digest(cls: type, function: Any) -> str | None:
    reading = _read(cls, function)
    for owner, name, callee in reading.callees:
        if getattr(owner, name, None) is not callee:
            _read.cache_clear()
            return _read(cls, function).digest
    return reading.digest


@functools.cache
def _read(cls: type, function: Any) -> _Reading:
    callees: list[tuple[Any, str, Any]] = []
    texts, pending = [], [function]
    for wrapped in pending:
        inner = undecorated(wrapped)
        tree = None if inner is None else parse(inner)
        if inner is None or tree is None:
            return _Reading(None, callees)
        texts.append(_spell(tree, _local_names(tree)))
        file = sys.modules.get(inner.__globals__.get("__name__", ""))
        for owner, name in _calls(tree, cls, file):
            callee = getattr(owner, name, None)
            if not callable(callee) or name in _IDLE_DECORATORS or name in _JUDGED_APART:
                continue
            callees.append((owner, name, callee))
            callee = _behind_hub_kernel(callee)
            home = str(getattr(callee, "__module__", ""))
            if inspect.isfunction(callee) and home == inner.__module__:
                pending += [] if callee in pending else [callee]
            elif not home.startswith(("torch", "transformers.")):
                texts.append(f"{name} is foreign")
    return _Reading(hashlib.sha256("\n".join(texts).encode()).hexdigest()[:10], callees)


@run_at_trace_time
def is_own_code(function: Any, package: str | tuple[str, ...]) -> bool:
    """Whether `function` was written in this package, and so is nobody's patch."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith(package)


def _behind_hub_kernel(callee: Any) -> Any:
    """Where the `kernels` package is installed, it turns the functions that it has a kernel for into modules."""
    if not type(callee).__qualname__.startswith("_create_func_module."):
        return callee
    return inspect.getclosurevars(type(callee).forward).nonlocals.get("func", callee)


def _calls(tree: ast.AST, cls: type, file: Any) -> Iterator[tuple[Any, str]]:
    """(owner, name) for each `name(...)` and each `self.name`, which may be a method that is handed on."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            yield file, node.func.id
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
            yield cls, node.attr


def undecorated(function: Any) -> FunctionType | None:
    """The function inside transformers' own decorators, or None if anyone else has wrapped it."""
    while type(function) is FunctionType and hasattr(function, "__wrapped__"):
        if not function.__globals__.get("__name__", "").startswith(("transformers.", "kernels.")):
            return None
        function = function.__wrapped__
    return function if type(function) is FunctionType else None


def redecorated(function: Any, inner: Callable[..., Any]) -> Callable[..., Any]:
    """`inner`, inside copies of the decorators that `undecorated` takes off `function`."""
    if not hasattr(function, "__wrapped__"):
        return inner
    old, new = function.__wrapped__, redecorated(function.__wrapped__, inner)
    cells = tuple(CellType(new) if cell.cell_contents is old else cell for cell in function.__closure__)
    copy = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def global_names(function: Any) -> set[str]:
    """The names that the function's own code uses as globals, and in no other way."""
    uses = [(step.argval, step.opname) for step in dis.get_instructions(function) if step.opcode in dis.hasname]
    return {name for name, _ in uses} - {name for name, how in uses if how != "LOAD_GLOBAL"}


def rebound(function: Any, replacements: dict[str, Any]) -> Callable[..., Any]:
    """A copy of `function` that finds these in the place of the globals of the same names.

    It looks them up under new names, which are added to its file. So it still sees patches of any other global, and
    nothing changes for other code.
    """
    renamed = {name: f"_fusedformer_{name}" for name in replacements.keys() & global_names(function)}
    for name, new_name in renamed.items():
        function.__globals__.setdefault(new_name, replacements[name])
    code = function.__code__.replace(co_names=tuple(renamed.get(name, name) for name in function.__code__.co_names))
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def parse(function: FunctionType) -> ast.FunctionDef | None:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    except (OSError, SyntaxError):
        return None
    if not isinstance(tree, ast.FunctionDef):
        return None
    tree.name, tree.body = "", tree.body[1:] if ast.get_docstring(tree) else tree.body
    tree.decorator_list = [x for x in tree.decorator_list if ast.unparse(x).split("(")[0] not in _IDLE_DECORATORS]
    return tree


def _local_names(tree: ast.FunctionDef) -> dict[str, str]:
    """Numbers in place of the names of local variables. Arguments keep theirs, which callers use."""
    arguments = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    stored = (node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return {name: str(index) for index, name in enumerate(dict.fromkeys(x for x in stored if x not in arguments))}


def _spell(node: Any, local_names: dict[str, str]) -> str:
    """Like `ast.dump`, but the same in every version of Python."""
    if isinstance(node, list):
        return f"[{','.join(_spell(item, local_names) for item in node)}]"
    if isinstance(node, ast.Name):
        return local_names.get(node.id, node.id)
    if isinstance(node, ast.JoinedStr) or (isinstance(node, str) and " " in node):
        return "message"
    if isinstance(node, ast.AnnAssign) and node.value is not None:
        node = ast.Assign([node.target], node.value)
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = [(name, x) for name, x in ast.iter_fields(node) if name not in _IDLE_FIELDS and x not in (None, [])]
    return f"{type(node).__name__}({','.join(f'{name}={_spell(x, local_names)}' for name, x in fields)})"


if __name__ == "__main__":
    for _example in sys.argv[1:]:
        print(_example, example_digest(_example))
