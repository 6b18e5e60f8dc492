"""Fused attention and RoPE in a module of transformers that runs its own code.

Its `forward` runs as a private copy, in which two kinds of global mean something else: the table of attention
functions, and RoPE functions. The config, and so the implementation's name and the masks, stay as they were.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import transformers
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedformer._torch_compat import forward_hooks_alone
from fusedformer.adapters.comparing import Example, find_mismatch, two_rows
from fusedformer.adapters.gating import should_fuse, this_thread
from fusedformer.adapters.huggingface.rope import apply_rotary, try_rotary_function
from fusedformer.adapters.installing import Adapter, Fusions, stock_class, stock_forward
from fusedformer.adapters.matching.attention_functions import Semantics, semantics_of
from fusedformer.adapters.observing.signatures import arguments_of
from fusedformer.adapters.observing.twins import is_recording, recorded_key
from fusedformer.adapters.parts.attention import AttentionFunction, is_worth_fusing
from fusedformer.adapters.parts.describing import module_at
from fusedformer.adapters.refusal import log_refusal
from fusedformer.adapters.wrappers import copy_function, with_replaced
from fusedformer.ops.support.library import run_at_trace_time
from fusedformer.ops.support.precision import autocast_dtype

NAME = "fusedformer"


@dataclasses.dataclass(frozen=True)
class AttentionModule(Adapter):
    table: str  # the name of its file's table of attention functions
    rotations: tuple[str, ...]  # and those of its RoPE functions
    has_other_rotations: bool
    check: bool

    def fusions(self, module: Any) -> Fusions:
        fusions = {"attention": self._why_left(module)}
        return fusions | ({"RoPE": None} if self.rotations and not self.has_other_rotations else {})

    def _why_left(self, module: Any) -> str | None:
        name = getattr(getattr(module, "config", None), "_attn_implementation", None) or "eager"
        if name == NAME:
            return None
        forward = inspect.unwrap(stock_forward(module))
        function = forward.__globals__[self.table].get(name, default_function(forward))
        semantics = None if function is None else semantics_of(module, function)
        if semantics is None:
            return f"its attention function, {name!r}, is none that we have a kernel for; load the model with 'sdpa'"
        if _may_want_weights(module, semantics):
            return "its attention weights may be wanted, by its config, its code or a hook; load the model with 'sdpa'"
        if getattr(module, "attn_logit_softcapping", None) and "softcap" not in semantics.extras:
            return f"{name!r} does not apply its soft cap; load the model with 'eager'"
        if semantics.eager and getattr(module, "reorder_and_upcast_attn", False):
            return "reorder_and_upcast_attn is on; load the model with 'sdpa'"
        return None

    def takes(self, module: Any, x: Any) -> bool:
        """Only to compare it. All else happens in the copy of `forward`."""
        return self.check and not is_dynamo_compiling() and should_fuse("swap", x) and this_thread.attend_packed is None

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        kind = f"{stock_class(module)} {x.device} {x.dtype} {autocast_dtype(x)} {module.training}"
        mismatch = find_mismatch(module, kind, x, lambda: Example(two_rows(arguments_of((x,), arguments))))
        if mismatch is None:
            return None
        log_refusal(module, mismatch)
        return stock_forward(module)(module, x, **arguments)

    def rewrite(self, forward: Any) -> Callable[..., Any]:
        inner = inspect.unwrap(forward)
        file = inner.__globals__
        replacements: dict[str, Any] = {self.table: _Table(file[self.table])}
        replacements |= {name: functools.partial(_rotate, file, name) for name in self.rotations}
        names = [name for name in _names_in(inner.__code__) if name in file and name not in replacements]
        namespace = replacements | {name: file[name] for name in (*names, "__package__", "__builtins__")}
        copy = with_replaced(forward, inner, copy_function(inner, namespace, inner.__closure__))

        @run_at_trace_time
        def see_patches() -> None:
            namespace.update({name: file[name] for name in names})

        def rewritten(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling() and this_thread.runs_stock:
                return forward(module, *args, **kwargs)
            see_patches()
            return copy(module, *args, **kwargs)

        return rewritten


def recognise_attention(module: nn.Module, check: bool) -> AttentionModule | None:
    """The adapter of a module whose code looks its attention function up in transformers' table."""
    forward = inspect.unwrap(stock_forward(module))
    named = _globals_of(forward)
    tables = [name for name, value in named.items() if isinstance(value, transformers.AttentionInterface)]
    if len(tables) != 1:
        return None
    trials = {name: try_rotary_function(value) for name, value in named.items()}
    rotations = tuple(name for name, is_ours in trials.items() if is_ours)
    return AttentionModule(tables[0], rotations, False in trials.values(), check)


def default_function(forward: Any) -> Any:
    """The attention function that a `forward` falls back on: of those it names, the one with five arguments or more."""
    named = [value for value in _globals_of(forward).values() if inspect.isfunction(value)]
    functions = [each for each in named if _required_arguments(inspect.unwrap(each)) >= 5]
    return functions[0] if len(functions) == 1 else None


def _required_arguments(function: FunctionType) -> int:
    return function.__code__.co_argcount - len(function.__defaults__ or ())


def _globals_of(function: Any) -> dict[str, Any]:
    if not inspect.isfunction(function):
        return {}
    return {name: function.__globals__[name] for name in _names_in(function.__code__) if name in function.__globals__}


def _names_in(code: CodeType) -> list[str]:
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each)]
    return list(dict.fromkeys([*code.co_names, *inner]))


def _rotate(file: dict[str, Any], name: str, *args: Any, **kwargs: Any) -> Any:
    return apply_rotary(file[name], *args, **kwargs)


class _Table:
    """A file's table of attention functions, each of which tries the kernels first."""

    def __init__(self, table: Any) -> None:
        self.table = table

    def get_interface(self, name: str, default: Any) -> Any:
        return functools.partial(attend, self.table.get_interface(name, default))

    def __getitem__(self, name: str) -> Any:
        return functools.partial(attend, self.table[name])


def attend(stock: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *others: Any, **keywords: Any) -> Any:
    """`stock`, with the arguments of transformers' interface, on the kernels where they are the faster."""
    if not others and "attention_mask" in keywords:
        others = (keywords.pop("attention_mask"),)
    attend_packed = None if is_dynamo_compiling() else this_thread.attend_packed
    has_documents = keywords.get("cu_seq_lens_q") is not None
    is_paged = "read_index" in keywords  # such a cache comes with a mask
    semantics = None
    if len(others) == 1 and not is_paged and (attend_packed or has_documents or is_worth_fusing(query)):
        semantics = (
            _semantics_at_trace_time(id(module), stock) if is_dynamo_compiling() else semantics_of(module, stock)
        )
    function = None
    if semantics is not None:
        function = AttentionFunction(stock, module, semantics, _may_want_weights(module, semantics))
    if attend_packed is not None:
        return attend_packed(function, functools.partial(stock, module), query, key, value, *others, **keywords)
    if function is None:
        return stock(module, query, key, value, *others, **keywords)
    return function(query, key, value, *others, **keywords)


@run_at_trace_time
def _semantics_at_trace_time(address: int, function: Any) -> Semantics | None:
    return semantics_of(module_at(address), function)


def _may_want_weights(module: Any, semantics: Semantics) -> bool:
    if not semantics.eager:
        return False
    hooks = forward_hooks_alone(module)
    keys = tuple(key for key in map(recorded_key, hooks or ()) if key is not None)
    if hooks is None or len(keys) < len(hooks) or is_recording(keys):
        return True
    return module.config.output_attentions or _may_use_weights(stock_class(module).__module__)


@run_at_trace_time
def _may_use_weights(file: str) -> bool:
    return _search_for_use_of_weights(file)


@functools.cache
def _search_for_use_of_weights(file: str) -> bool:
    """Unless a model also runs on functions that return none, and records them by hooks, which we can see."""
    models = [x for x in vars(sys.modules[file]).values() if getattr(x, "__module__", None) == file]
    models = [x for x in models if isinstance(x, type) and issubclass(x, transformers.PreTrainedModel)]
    return not any((x._supports_sdpa or x._supports_flash_attn) and x._can_record_outputs for x in models)
