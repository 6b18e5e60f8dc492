"""A language model's training loss, computed from the hidden states so that the logits never exist.

The model's own `forward` runs, on a stand-in for `self` whose output layer returns `Logits`. So the model still shifts,
scales and caps as it likes, and nothing shared is touched: a hook or a thread that calls the layer gets real logits.
"""

import ast
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.adapters.adapter import Adapter, Fusions, fall_back, positional_names, stock_class
from fusedformer.adapters.conditions import is_bare, is_ordinary
from fusedformer.adapters.hf.heads import READS, Reads
from fusedformer.adapters.known_code import is_own_code, parse, rebound, redecorated, undecorated
from fusedformer.adapters.logits import METHODS, Logits, computed
from fusedformer.adapters.mlp import linear_parameters
from fusedformer.adapters.tracing import Path, follow, is_projection
from fusedformer.ops.support.library import run_at_trace_time
from fusedformer.ops.support.precision import matmul_dtype

LOSS_OF_LOGITS = "fusedformer_loss"
"""A keyword of the swapped `forward`: a function of the logits, to take the place of the model's own loss."""

_LABELS = ("labels", "targets", "target")
_STOCK_LOSSES = {"transformers.loss.loss_utils.ForCausalLMLoss", "transformers.loss.loss_utils.ForMaskedLMLoss"}


@dataclass(frozen=True)
class LossAdapter(Adapter):
    head: Path
    criteria: tuple[str, ...]  # attributes of the model that its code hands the logits to

    def fusions(self, module: Any) -> Fusions:
        return {"loss": self._obstacle(module)}

    def _obstacle(self, model: Any) -> str | None:
        for count in range(1, len(self.head)):
            parent = follow(model, self.head[:count])
            if not is_bare(parent) or not _passes_logits_on(stock_class(parent).forward, self.head[count]):
                return f"{self.head[count - 1]}, around the output layer, has hooks or code of its own"
        if linear_parameters(follow(model, self.head)) is None:
            return "the output layer has LoRA or hooks, or is sharded; keep it a plain nn.Linear"
        if not _uses_torchs_cross_entropy(stock_class(model).forward, F.cross_entropy):
            return "torch's cross-entropy is patched"
        for name in self.criteria:
            if not _is_stock_criterion(_criterion(model, name)):
                return f"the model has its own {name}; call ff.linear_cross_entropy in its place"
        return None

    def takes(self, module: Any, x: Any) -> bool:
        return False

    def rewrite(self, method: Any) -> Callable[..., Any]:
        forward: Any = undecorated(method)
        fusable_forward = rebound(forward, {"CrossEntropyLoss": _cross_entropy_loss})
        names = positional_names(forward)
        labels = next(name for name in _LABELS if name in forward.__code__.co_varnames)
        position = names.index(labels) if labels in names else len(names) + 1

        def without_logits(model: Any, *args: Any, **kwargs: Any) -> Any:
            loss_of = kwargs.pop(LOSS_OF_LOGITS, None)
            given = loss_of or (args[position] if position < len(args) else kwargs.get(labels))
            # Accelerate keeps a reference to `forward`, which outlives `restore`.
            if given is None or not model.training or not hasattr(model, "fused_by"):
                return forward(model, *args, **kwargs)
            obstacle = self._obstacle(model)
            if obstacle is not None:
                fall_back(model, obstacle)
                return forward(model, *args, **kwargs)
            losses: list[Tensor] = []
            output = fusable_forward(_StandIn(model, self.head, losses, kwargs.get(READS)), *args, **kwargs)
            if loss_of is not None and isinstance(output, dict) and isinstance(output.get("logits"), Logits):
                output = type(output)(loss=loss_of(output["logits"]), **output)
            if not losses:
                fall_back(model, "its logits did not reach a cross-entropy in a form that we can fuse")
            return _without_stand_ins(output, drop=len(losses) > 0)

        return redecorated(method, without_logits)


class _StandIn:
    """A module, but for the output layer at `path` below it."""

    def __init__(self, module: nn.Module, path: Path, losses: list[Tensor], reads: Reads | None) -> None:
        object.__setattr__(self, "_stands_for", (module, path, losses, reads))

    def __getattr__(self, name: str) -> Any:
        module, path, losses, reads = self._stands_for
        if name == "loss_function":
            return _criterion(module, name)
        value = getattr(module, name)
        return _StandIn(value, path[1:], losses, reads) if path and name == path[0] else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._stands_for[0], name, computed(value))

    def __call__(self, hidden: Any, *args: Any, **kwargs: Any) -> Any:
        module, path, losses, reads = self._stands_for
        if path:
            return stock_class(module).forward(self, hidden, *args, **kwargs)
        if not is_ordinary(hidden) or hidden.dim() < 2:
            return module(hidden)
        weight, bias = linear_parameters(module)  # type: ignore[misc]
        return Logits(hidden, weight, bias, matmul_dtype(hidden), losses, reads)


def _without_stand_ins(output: Any, drop: bool) -> Any:
    if isinstance(output, Logits):
        return None if drop else output.compute()
    if type(output) in (tuple, list):
        return type(output)([_without_stand_ins(value, drop) for value in output])
    if isinstance(output, dict):
        return type(output)(**{name: _without_stand_ins(value, drop) for name, value in output.items()})
    return output


def _criterion(model: Any, name: str) -> Any:
    if name != "loss_function" or not hasattr(model, "loss_type") or hasattr(model, "_loss_function"):
        return getattr(model, name)
    from transformers.loss.loss_utils import LOSS_MAPPING

    return LOSS_MAPPING.get(model.loss_type, LOSS_MAPPING["ForCausalLM"])  # as the property does, which also logs


@run_at_trace_time
def _uses_torchs_cross_entropy(method: Any, function: Any) -> bool:
    cls = inspect.unwrap(method).__globals__.get("CrossEntropyLoss", nn.CrossEntropyLoss)
    return is_own_code(function, "torch.") and is_own_code(getattr(cls, "forward", None), "torch.")


def _cross_entropy_loss(*args: Any, **kwargs: Any) -> Any:
    """`nn.CrossEntropyLoss`, to which the compiler of torch 2.11 passes nothing but tensors."""
    if not torch.compiler.is_dynamo_compiling():
        return nn.CrossEntropyLoss(*args, **kwargs)
    return lambda logits, target: F.cross_entropy(logits, target, *args, **kwargs)


def _is_stock_criterion(criterion: Any) -> bool:
    if isinstance(criterion, nn.Module):
        return type(criterion) is nn.CrossEntropyLoss and is_bare(criterion)
    return type(criterion) is type(_criterion) and _is_stock_function(criterion)


@run_at_trace_time
def _is_stock_function(function: Any) -> bool:
    helper = function.__globals__.get("fixed_cross_entropy")
    is_patched = getattr(helper, "__globals__", None) is not function.__globals__ or function.__closure__ is not None
    return f"{function.__globals__.get('__name__')}.{function.__name__}" in _STOCK_LOSSES and not is_patched


def recognise_loss(model: nn.Module) -> LossAdapter | str | None:
    """None if `model` is no language model that takes labels."""
    method = stock_class(model).forward
    head = _output_layer(model) if any(name in _LABELS for name in _parameter_names(method)) else None
    if head is None:
        return None
    found = _criteria_in(method, head[0])
    if isinstance(found, str) or not found:
        reason = found or "hands its logits to no cross-entropy"
        return f"its code {reason}; call ff.linear_cross_entropy on its hidden states"
    return LossAdapter(head, tuple(name for name in found if name))


@functools.cache
def _parameter_names(method: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters)


def _output_layer(model: Any) -> Path | None:
    """Hugging Face's models name it. Elsewhere it is called lm_head, or is tied to an embedding."""
    if hasattr(type(model), "get_output_embeddings"):
        layers = [model.get_output_embeddings()]
    else:
        tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
        children = model.named_children()
        layers = [
            child for name, child in children if name == "lm_head" or id(getattr(child, "weight", None)) in tables
        ]
    paths = [path for path, module in model.named_modules() if module in layers and is_projection(module)]
    return tuple(paths[0].split(".")) if paths else None


@run_at_trace_time
def _passes_logits_on(method: Any, name: str) -> bool:
    return not hasattr(method, "__wrapped__") and _criteria_in(method, name) == ()


@functools.cache
def _criteria_in(method: Any, name: str) -> tuple[str, ...] | str:
    """What the code hands the result of `self.<name>(...)` to: attributes of `self`, and "" for torch's cross-entropy.

    If it may reach any other code, which could count on a real tensor, the reason why not.
    """
    function = undecorated(method)
    tree = None if function is None else parse(function)
    if function is None or tree is None:
        return "is wrapped, or has no source file"
    nodes: list[Any] = [node for node in ast.walk(tree) if isinstance(node, ast.expr | ast.stmt)]
    nodes.sort(key=lambda node: (node.end_lineno, node.end_col_offset, isinstance(node, ast.stmt)))  # as they run
    calls = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    uses_of_self = sum(isinstance(node, ast.Name) and node.id == "self" for node in nodes)
    reads_of_self = sum(isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self" for node in nodes)
    lookups = sum(isinstance(node, ast.Call) and ast.unparse(node).startswith(_LOOKUPS) for node in nodes)
    if f"self.{name}" not in calls or "super" in calls or uses_of_self != reads_of_self + lookups:
        return "does not call its output layer directly"
    holders, losses, criteria = set(), set(_CROSS_ENTROPY), []

    def is_loss(node: ast.AST) -> bool:
        callee = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        return callee in losses or _CRITERION.fullmatch(callee) is not None

    def sources(node: ast.AST) -> Iterator[ast.AST]:
        """The parts of an expression that may be the logits."""
        if (isinstance(node, ast.Name) and node.id in holders) or (
            isinstance(node, ast.Call) and ast.unparse(node.func) == f"self.{name}"
        ):
            yield node
        elif not is_loss(node) and getattr(node, "attr", None) not in ("device", "dtype", "shape", "size"):
            for child in ast.iter_child_nodes(node):
                yield from sources(child)

    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = {part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)}
            names.discard("self")
            holders |= names if any(sources(node.value)) else set()
            losses |= names if ast.unparse(getattr(node.value, "func", node)).endswith("CrossEntropyLoss") else set()
        if isinstance(node, ast.Call) and any(any(sources(part)) for part in ast.iter_child_nodes(node)):
            callee = ast.unparse(node.func)
            if is_loss(node):
                criteria.append(callee.removeprefix("self.") if callee.startswith("self.") else "")
            elif callee.rpartition(".")[2] not in METHODS and not _is_model_output(function.__globals__.get(callee)):
                return f"hands its logits to {callee}"
        elif isinstance(node, _OPERATIONS) and not _is_supported(node) and any(sources(node)):
            return f"does more to its logits than scale and cap them ({ast.unparse(node)[:40]})"
    return tuple(criteria)


_LOOKUPS = "getattr(self,", "hasattr(self,"
_CROSS_ENTROPY = "F.cross_entropy", "nn.functional.cross_entropy", "torch.nn.functional.cross_entropy"
_CRITERION = re.compile(r"self\.\w*(loss|criterion)\w*|(torch\.)?(nn\.)?CrossEntropyLoss\(.*\)")
_OPERATIONS = ast.BinOp, ast.AugAssign, ast.UnaryOp, ast.Compare, ast.Subscript


def _is_supported(node: Any) -> bool:
    if isinstance(node, ast.Subscript):
        return isinstance(node.ctx, ast.Load)
    if isinstance(node, ast.Compare):
        return isinstance(node.ops[0], ast.Is | ast.IsNot)
    return isinstance(node.op, ast.Add | ast.Mult | ast.Div)


def _is_model_output(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, dict)
