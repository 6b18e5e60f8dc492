"""At the swap: which adapter a module gets. It is observed in training mode, on arguments that are guessed."""

import dataclasses
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fusedformer.adapters.installing import Adapter, Fusions, positional_names, stock_class, stock_forward
from fusedformer.adapters.matching.attention import AttentionPlan
from fusedformer.adapters.matching.layers import ChildPlan, LayerPlan
from fusedformer.adapters.matching.mlps import MlpPlan
from fusedformer.adapters.observing.recorder import FailedRun
from fusedformer.adapters.observing.signatures import Kinds, Signature
from fusedformer.adapters.observing.sizes import BATCH, LENGTH, OTHER
from fusedformer.adapters.parts.describing import Part, find_plan
from fusedformer.adapters.parts.layer import WholeLayer
from fusedformer.adapters.parts.modules import MlpModule, NormModule, OutputModule, bind_mlp, mlp_fusions
from fusedformer.adapters.parts.rope import RotaryTables
from fusedformer.adapters.parts.torch_attention import TorchAttention
from fusedformer.adapters.parts.torch_layers import LAYERS, TorchEncoder, TorchLayer
from fusedformer.adapters.refusal import Refusal
from fusedformer.ops.blocks import read_norm
from fusedformer.ops.support.guard import settings_of

# Counts of linear layers. They only spare the time of observing a module as what it cannot be.
_LINEARS_IN_A_NORM = range(5)  # which it may hold, and not use
_LINEARS_IN_AN_MLP = range(2, 5)
_LINEARS_IN_A_LAYER = range(4, 12)  # at most two attentions and a gated MLP
_ANY_WIDTH = 16  # for a module without weights


@dataclasses.dataclass(frozen=True)
class Recognised:
    adapter: Adapter | None = None
    fusions: Fusions = dataclasses.field(default_factory=dict)
    plan: LayerPlan | None = None  # of a whole layer
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)  # why it is no norm, and no MLP


def may_hold_transformers() -> bool:
    return "transformers.modeling_utils" in sys.modules


def torch_adapter(cls: type, check: bool) -> Adapter | None:
    """The adapter of one of torch.nn's own Transformer classes."""
    if cls is nn.MultiheadAttention:
        return TorchAttention(check)
    if cls is nn.TransformerEncoder:
        return TorchEncoder()
    return TorchLayer(check) if cls in LAYERS else None


class Recogniser:
    """Modules with equal settings, such as a model's norms, are observed once."""

    def __init__(self, check: bool) -> None:
        self._check = check
        self._plans: dict[object, Any] = {}

    def recognise(self, module: nn.Module, is_in_layer: bool, model_width: int | None) -> Recognised:
        """`model_width` is given for the children of an attention module."""
        adapter = torch_adapter(stock_class(module), self._check) or self._attention_adapter(module)
        if isinstance(adapter, TorchLayer):
            plan = self._plan(TorchLayer, module, [_tokens(width_of(module) or _ANY_WIDTH)])
            if isinstance(plan, Refusal):
                return Recognised(adapter, {"add + norm": str(plan), "feed-forward": str(plan)})
            return _layer(module, adapter, plan)
        if adapter is not None:
            return Recognised(adapter, adapter.fusions(module))
        norm = Recognised(NormModule(self._check, model_width), {"norm": None})
        if read_norm(module) is not None:
            return norm
        if isinstance(module, nn.LayerNorm | nn.RMSNorm) and len(module.normalized_shape) > 1:
            return Recognised(reasons={"norm": "it normalises several axes"})
        if stock_forward(module) is nn.Module.forward or is_linear(module) or isinstance(module, nn.Embedding):
            return Recognised()

        linears = _linears_in(module)
        required = _required_arguments(module)
        guesses = [_tokens(width) for width in _input_widths(module, linears)]
        reasons = {}
        if not required and len(linears) in _LINEARS_IN_AN_MLP:
            plan = self._plan(MlpModule, module, guesses)
            if not isinstance(plan, Refusal):
                return Recognised(MlpModule(self._check), mlp_fusions(bind_mlp(module, plan.mlp)))
            reasons["feed-forward"] = str(plan)
        if not required and len(linears) in _LINEARS_IN_A_NORM:
            plan = self._plan(NormModule, module, guesses)
            if not isinstance(plan, Refusal):
                return norm
            reasons["norm"] = str(plan)
        if len(required) == 1 and len(linears) == 1:
            inputs, outputs = _features(linears[0])
            guess = *_tokens(inputs), (required[0], _tensor(BATCH, LENGTH, outputs))
            if not isinstance(self._plan(OutputModule, module, [guess]), Refusal):
                return Recognised(OutputModule(self._check, outputs), {"add + norm": None})
        if not is_in_layer and len(linears) in _LINEARS_IN_A_LAYER and not _is_wrapper(module, linears):
            guesses = list(_layer_arguments(module, required))
            plan = self._plan(WholeLayer, module, guesses)
            if isinstance(plan, FailedRun):
                plan = self._plan(WholeLayer, module, guesses[-1:], pairs_for_failures=True)
            if not isinstance(plan, Refusal):
                return _layer(module, WholeLayer(self._check), plan)
        if required and _holds_only_buffers(module):
            return Recognised(RotaryTables())  # which is observed in its calls, and only notes what it finds
        return Recognised(reasons=reasons)

    def _attention_adapter(self, module: nn.Module) -> Adapter | None:
        if not may_hold_transformers():
            return None
        from fusedformer.adapters.huggingface.attention import recognise_attention

        return recognise_attention(module, self._check)

    def _plan(self, part: type[Part], module: nn.Module, guesses: list[Kinds], pairs_for_failures: bool = False) -> Any:
        """Returns the first plan that a guess gives, or else the `Refusal` of the first guess that could be run."""
        dtype = next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.float32)
        settings = settings_of(module)
        refusals = []
        for guess in guesses:
            signature = Signature(_with_dtype(guess, dtype), torch.device("cpu"), None, True)
            key = part, settings, signature, pairs_for_failures
            if key not in self._plans:
                finding = find_plan(part, module, signature, training=True, pairs_for_failures=pairs_for_failures)
                self._plans[key] = finding.plan
            if not isinstance(self._plans[key], Refusal):
                return self._plans[key]
            refusals.append(self._plans[key])
        return next((each for each in refusals if not isinstance(each, FailedRun)), refusals[-1])


def _layer(module: nn.Module, adapter: Adapter, plan: LayerPlan) -> Recognised:
    fusions: Fusions = {"add + norm": None}
    for step in plan.steps:
        if isinstance(step.branch, MlpPlan):
            fusions |= mlp_fusions(bind_mlp(module, step.branch))
        elif isinstance(step.branch, AttentionPlan):
            fusions |= {"attention": None} | ({} if step.branch.rope is None else {"RoPE": None})
    return Recognised(adapter, fusions, plan)


def called_paths(plan: LayerPlan) -> list[str]:
    return [step.branch.module for step in plan.steps if isinstance(step.branch, ChildPlan)]


def _tensor(*shape: int | str) -> tuple[Any, ...]:
    return "tensor", shape, torch.float32, True


def _tokens(width: int) -> Kinds:
    return ((0, _tensor(BATCH, LENGTH, width)),)


def _with_dtype(kind: Any, dtype: torch.dtype) -> Any:
    if isinstance(kind, tuple):
        return tuple(_with_dtype(item, dtype) for item in kind)
    return dtype if kind is torch.float32 else kind


def _layer_arguments(module: nn.Module, required: list[str]) -> Iterator[Kinds]:
    """What transformers' layers commonly take, with a memory and without. A wrong guess only fails."""
    width = width_of(module) or _ANY_WIDTH
    names = positional_names(stock_forward(module))
    arguments: dict[Any, Any] = dict(_tokens(width)) | dict.fromkeys(required)
    if "position_embeddings" in names:
        sizes = [
            size
            for inner in module.modules()
            for name in ("head_dim", "attention_head_size")
            if type(size := vars(inner).get(name)) is int
        ]
        for table_width in (sizes[0], sizes[0] // 2) if sizes else ():
            table = "tensor", (BATCH, LENGTH, table_width), torch.float32, False
            yield (*(arguments | {"position_embeddings": ("tuple", table, table)}).items(),)
    elif "encoder_hidden_states" in names:
        yield (*(arguments | {"encoder_hidden_states": _tensor(BATCH, OTHER, width)}).items(),)
    yield (*arguments.items(),)


def _required_arguments(module: nn.Module) -> list[str]:
    """Their names, but for the first."""
    parameters = list(inspect.signature(stock_forward(module)).parameters.values())[2:]
    return [each.name for each in parameters if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD]


def is_linear(module: nn.Module) -> bool:
    """Whether it says so, as torch's, PEFT's and quantised ones do, and GPT-2's Conv1D."""
    return isinstance(getattr(module, "out_features", getattr(module, "nf", None)), int)


def _features(linear: Any) -> tuple[int, int]:
    return (linear.in_features, linear.out_features) if hasattr(linear, "in_features") else (linear.nx, linear.nf)


def _linears_in(module: nn.Module) -> list[nn.Module]:
    return [inner for child in module.children() for inner in ([child] if is_linear(child) else _linears_in(child))]


def _is_wrapper(module: nn.Module, linears: list[nn.Module]) -> bool:
    """Whether it is a whole model, or only lies around one layer."""
    members = [
        member for each in module.modules() if isinstance(each, nn.ModuleList | nn.Sequential) for member in each
    ]
    return hasattr(module, "base_model") or any(len(_linears_in(each)) == len(linears) for each in members)


def _holds_only_buffers(module: nn.Module) -> bool:
    return not list(module.parameters()) and bool(list(module.buffers(recurse=False)))


def _last_sizes(module: nn.Module) -> list[int]:
    return [each.shape[-1] for each in module.parameters() if not nn.parameter.is_lazy(each) and each.dim()]


def _input_widths(module: nn.Module, linears: list[nn.Module]) -> list[int]:
    """Returns the likeliest two."""
    widths = [_features(linear)[0] for linear in linears] or _last_sizes(module)
    shape = getattr(module, "normalized_shape", None)
    if isinstance(shape, tuple):
        widths += shape[-1:]
    return list(dict.fromkeys(width for width in widths if width))[:2] or [_ANY_WIDTH]


def width_of(module: nn.Module) -> int | None:
    """The model's width: what a lone linear layer gives, what the first of several takes, or a norm's size."""
    linears = _linears_in(module)
    if len(linears) == 1:
        return _features(linears[0])[1]
    return _features(linears[0])[0] if linears else next(iter(_last_sizes(module)), None)
