"""The two adapters of the fused loss. The model's own code runs, and its output layer hands it `Logits`."""

import inspect
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer._torch_compat import can_defer_values, has_hooks, in_forward_mode, never_compiled
from fusedformer.adapters.gating import is_dense, is_ordinary
from fusedformer.adapters.installing import Adapter, Fusions, adapters_of, install, stock_class
from fusedformer.adapters.loss.deferred import map_tensors, with_items
from fusedformer.adapters.loss.logits import Logits, Origin, autograd_state, logits_of
from fusedformer.adapters.refusal import log_refusal
from fusedformer.adapters.unpadding.heads import Reads, can_break_graph, current_reads
from fusedformer.ops.support.guard import is_patched
from fusedformer.ops.support.precision import matmul_dtype

LOSS_OF_LOGITS = "fusedformer_loss"
"""A keyword of the swapped `forward`: a function of the logits, to take the place of the model's own loss."""

_LABELS = "labels", "targets", "target"


class _Call:
    """A language model's call that is in progress, and that the compiler traces from start to end."""

    def __init__(self, output_layer: nn.Module, reads: Reads | None) -> None:
        self.output_layer = output_layer
        self._reads = reads
        self._autograd_state = autograd_state()
        self._origins: list[Origin] = []

    def logits(self, hidden: Tensor) -> Tensor | None:
        """The output layer's result, or None if it must run its stock code."""
        layer: Any = self.output_layer
        weight, bias = layer.weight, layer.bias
        if not (is_ordinary(hidden) and is_dense(weight) and is_dense(bias)) or in_forward_mode():
            return None
        if hidden.dim() < 2 or hidden.shape[-1] != weight.shape[1] or matmul_dtype(hidden) != matmul_dtype(weight):
            return None
        if autograd_state() != self._autograd_state:
            return None
        logits = logits_of(hidden, weight, bias, self._reads)
        self._origins.append(logits.origin)
        return logits

    def has_missed_the_loss(self) -> bool:
        """The compiler runs an `nn.CrossEntropyLoss` that `forward` builds as one node, which `Logits` never see."""
        return any(origin.is_unread() and not origin.has_fused_loss for origin in self._origins)

    def finish(self, outputs: list[Any], loss_of_logits: Callable[[Tensor], Tensor] | None) -> tuple[Any, bool]:
        """The output without its logits, and whether those were never computed.

        The output is taken out of its list, since logits that anything still holds cost a copy of the weights.
        """
        output = outputs.pop()
        if loss_of_logits is not None and isinstance(output, dict) and isinstance(output.get("logits"), Logits):
            output = with_items(output, {**output, "loss": loss_of_logits(output["logits"])})
        output = map_tensors(_as_returned, output)
        spared = [origin.close() for origin in self._origins]
        return output, any(spared)


class _EagerCall(_Call):
    """Any other call. A graph that ended inside it would have to return the logits, and so to compute them."""

    logits = never_compiled(_Call.logits)
    finish = never_compiled(_Call.finish)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.call: _Call | None = None


_this_thread = _ThreadState()


@dataclass(frozen=True)
class LanguageModel(Adapter):
    """In training, drops the logits whose only use was a cross-entropy."""

    path: tuple[str, ...]  # to the output layer

    def fusions(self, module: nn.Module) -> Fusions:
        return {"loss": self._why_unsupported(module)}

    def takes(self, module: nn.Module, x: object) -> bool:
        return module.training and len(adapters_of(module)) > 0  # accelerate keeps `forward` past `restore`

    def run(self, module: nn.Module, x: object, arguments: dict[str, Any]) -> Any:
        loss_of_logits = arguments.pop(LOSS_OF_LOGITS, None)
        if loss_of_logits is None and all(arguments.get(name) is None for name in _LABELS):
            return None
        reason = self._why_unsupported(module)
        if reason is not None:
            log_refusal(module, reason)
            return self.proceed(module, x, **arguments)
        output_layer = self._modules_on_path(module)[-1]
        if not adapters_of(output_layer) and not torch.compiler.is_dynamo_compiling():
            install(output_layer, OutputLayer(), ExitStack())  # resizing the vocabulary makes a new one

        call_class = _Call if torch.compiler.is_dynamo_compiling() else _EagerCall
        call = call_class(output_layer, current_reads())
        outer_call = _this_thread.call
        _this_thread.call = call
        try:
            outputs = [self.proceed(module, x, **arguments)]
            if call_class is _Call and call.has_missed_the_loss() and can_break_graph():
                _break_graph()  # inside `try`, any break makes the compiler leave this whole function to Python
        finally:
            _this_thread.call = outer_call
        output, is_fused = call.finish(outputs, loss_of_logits)
        if not is_fused:
            log_refusal(module, "its logits were read, or reached no cross-entropy that can be fused")
        return output

    def _modules_on_path(self, model: nn.Module) -> list[nn.Module]:
        modules = [model]
        for name in self.path:
            modules.append(getattr(modules[-1], name))
        return modules[1:]

    def _why_unsupported(self, model: nn.Module) -> str | None:
        *parents, output_layer = self._modules_on_path(model)
        if any(has_hooks(parent) for parent in parents):  # FSDP's would free the weight before the loss reads it
            return "a module around the output layer has hooks"
        if has_hooks(output_layer) or not _is_linear(output_layer):
            return "the output layer has LoRA or hooks, or is sharded; keep it a plain nn.Linear"
        if not can_defer_values():
            return "this release of torch lacks what it takes"
        if hasattr(model, "_loss_function"):
            return "the model has its own loss_function; call ff.linear_cross_entropy in its place"
        return None


@dataclass(frozen=True)
class OutputLayer(Adapter):
    """Returns `Logits` to its language model, and to any other caller what it always did."""

    def takes(self, module: nn.Module, x: Any) -> bool:
        call = _this_thread.call
        return call is not None and call.output_layer is module and isinstance(x, Tensor)

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Tensor | None:
        call = _this_thread.call
        assert call is not None
        if type(call) is _EagerCall and torch.compiler.is_dynamo_compiling() and not can_break_graph():
            return None
        return call.logits(x)


@never_compiled
def _break_graph() -> None:
    pass


def _is_linear(layer: nn.Module) -> bool:
    return stock_class(layer) is nn.Linear and not is_patched(nn.Linear.forward, nn.Linear.__module__)


def _as_returned(tensor: Tensor) -> Tensor | None:
    """Return None for the logits of a fused loss, and an ordinary tensor for any others."""
    if not isinstance(tensor, Logits):
        return tensor
    return None if tensor.has_formula() and tensor.origin.has_fused_loss else tensor.plain()


def loss_adapters(model: nn.Module) -> dict[nn.Module, Adapter]:
    """The adapters that fuse `model`'s loss, by the module that gets each. Empty if it is no language model.

    This only chooses where to try. Whether a call's loss is fused follows from what the call does with its logits.
    """
    if isinstance(model, nn.Linear) or next(model.children(), None) is None:
        return {}
    parameters = inspect.signature(stock_class(model).forward).parameters
    if parameters.keys().isdisjoint(_LABELS):
        return {}
    layer = _output_layer(model)
    path = next((path for path, module in model.named_modules() if module is layer), None)
    if layer is None or not path:
        return {}
    adapters: dict[nn.Module, Adapter] = {model: LanguageModel(tuple(path.split(".")))}
    if type(layer) is nn.Linear:
        adapters[layer] = OutputLayer()
    return adapters


def _output_layer(model: Any) -> nn.Module | None:
    """Hugging Face's models say which it is. Elsewhere it is `lm_head`, or is tied to an embedding."""
    if hasattr(type(model), "get_output_embeddings"):
        return model.get_output_embeddings()
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for name, child in model.named_children():
        is_tied = id(getattr(child, "weight", None)) in tables and not isinstance(child, nn.Embedding)
        if name == "lm_head" or is_tied:
            return child
    return None
