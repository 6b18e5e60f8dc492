"""Telling that a function's code is code that we have read, whatever its class is called.

A digest is taken of the syntax tree, without comments, annotations, messages and the names of local variables. It
covers the functions of the same file that the code calls. Code without source, or that someone has wrapped, has none.

To print digests:  python -m fusedformer.adapters.known_code llama.LlamaDecoderLayer.forward
"""

import ast
import functools
import hashlib
import inspect
import pkgutil
import sys
import textwrap
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, NamedTuple

from fusedformer.ops.library import run_at_trace_time

_IDLE_DECORATORS = {"auto_docstring", "deprecate_kwarg", "use_kernel_forward_from_hub", "use_kernel_func_from_hub"}
_IDLE_FIELDS = {"annotation", "returns", "type_comment", "ctx", "kind", "simple"}
_JUDGED_APART = {"eager_attention_forward"}  # it runs only if the model chooses it


class KnownCode:
    """One function of transformers, such as "llama.LlamaMLP.forward", and its digests in the versions that we read."""

    def __init__(self, example: str, *digests: str) -> None:
        self.example, self.digests = example, digests

    def matches(self, function: Any) -> bool:
        """Quick enough to ask on each call."""
        return digest(function) in self.digests


def find_example(example: str) -> Any:
    family, _, name = example.partition(".")
    return pkgutil.resolve_name(f"transformers.models.{family}.modeling_{family}:{name}")


class _Reading(NamedTuple):
    digest: str | None
    helpers: tuple[tuple[dict[str, Any], str, Any], ...] = ()  # (globals, name, value): a patch voids the digest


@run_at_trace_time
def digest(function: Any) -> str | None:
    if type(function) is not FunctionType:
        return None
    reading = _read(function)
    for namespace, name, helper in reading.helpers:
        if namespace.get(name) is not helper:
            _read.cache_clear()
            return _read(function).digest
    return reading.digest


@functools.cache
def _read(function: FunctionType) -> _Reading:
    texts, helpers, pending = [], [], [function]
    for wrapped in pending:
        inner = undecorated(wrapped)
        tree = None if inner is None else _parse(inner)
        if inner is None or tree is None:
            return _Reading(None, tuple(helpers))
        texts.append(_spell(tree, _local_names(tree)))
        for name in sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - _JUDGED_APART):
            helper = inner.__globals__.get(name)
            if not callable(helper) or name in _IDLE_DECORATORS or not _is_called(name, tree):
                continue
            helpers.append((inner.__globals__, name, helper))
            if inspect.isfunction(helper) and inspect.unwrap(helper).__globals__ is inner.__globals__:
                pending += [] if helper in pending else [helper]
            elif not str(getattr(helper, "__module__", "")).startswith(("torch", "transformers.")):
                texts.append(f"{name} is foreign")
    return _Reading(hashlib.sha256("\n".join(texts).encode()).hexdigest()[:10], tuple(helpers))


def _is_called(name: str, tree: ast.AST) -> bool:
    return any(isinstance(node, ast.Call) and getattr(node.func, "id", None) == name for node in ast.walk(tree))


def undecorated(function: Any) -> FunctionType | None:
    """The function inside transformers' own decorators, or None if anyone else has wrapped it."""
    while type(function) is FunctionType and hasattr(function, "__wrapped__"):
        if not function.__globals__.get("__name__", "").startswith("transformers.utils."):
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


def _parse(function: FunctionType) -> ast.FunctionDef | None:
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
        print(_example, digest(find_example(_example)))
