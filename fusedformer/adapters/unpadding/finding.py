"""At the swap: which stacks of a model may drop their padding, and the adapters that this takes."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusedformer.adapters.installing import Adapter, has_adapter, install, reaches_forward, stock_class, stock_forward
from fusedformer.adapters.observing.signatures import Kinds, Signature
from fusedformer.adapters.observing.sizes import BATCH, LENGTH, OTHER
from fusedformer.adapters.observing.twins import follow
from fusedformer.adapters.refusal import Refusal
from fusedformer.adapters.report.entries import UNPADDING, Entry
from fusedformer.adapters.report.rows import from_what_size
from fusedformer.adapters.unpadding.heads import recognise_head
from fusedformer.adapters.unpadding.layers import PackedLayer
from fusedformer.adapters.unpadding.own_code import MixesTokens
from fusedformer.adapters.unpadding.stack import Unpadded
from fusedformer.adapters.unpadding.stack_plan import StackPlan, observe_stack, plan_stack
from fusedformer.ops.support.backends import forced_backend


def unpad_stacks(
    model: nn.Module, all_blocks: set[nn.Module], cuda_graph: bool, check: bool, undo: ExitStack
) -> list[Entry]:
    """Runs after every other adapter is installed. `all_blocks` holds the layers that call no code of their own."""
    entries = []
    for path, top in _outermost_models(model, ""):
        models = {module: name for name, module in top.named_modules(prefix=path) if _defining_class(module)}
        stacks = [module for module in models if not any(inner in models for inner in list(module.modules())[1:])]
        try:
            heads = {module: _head_of(module) for module in models if module not in stacks}
        except Refusal as refusal:
            entries.append(Entry(path, type(top).__name__, UNPADDING, str(refusal)))
            continue
        encoders = {module.encoder for module in heads if hasattr(module, "decoder") and hasattr(module, "encoder")}
        for stack in stacks:
            try:
                runs = _unpad(stack, all_blocks, stack in encoders, cuda_graph, check, undo)
                entries.append(Entry(models[stack], type(stack).__name__, UNPADDING, None, runs))
            except Refusal as refusal:
                entries.append(Entry(models[stack], type(stack).__name__, UNPADDING, str(refusal)))
        for module, head in heads.items():
            if head is not None and any(has_adapter(stack, Unpadded) for stack in stacks):
                _install_once(module, head, undo)
    return entries or [Entry("", type(model).__name__, UNPADDING, "it holds no model of transformers")]


def _outermost_models(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if _defining_class(module) is not None:
        yield path, module
        return
    for name, child in module.named_children():
        yield from _outermost_models(child, f"{path}.{name}" if path else name)


def _defining_class(module: nn.Module) -> type | None:
    """The nearest class that is a model of transformers' own or, for a model from elsewhere, its class."""
    if not isinstance(module, PreTrainedModel) or stock_class(module).forward is nn.Module.forward:
        return None
    classes = (cls for cls in stock_class(module).__mro__ if cls.__module__.startswith("transformers.models."))
    return next((cls for cls in classes if cls.forward is not nn.Module.forward), stock_class(module))


def _head_of(model: nn.Module) -> Adapter | None:
    """What a user's own `forward` reads is found from its gradient."""
    cls = _defining_class(model)
    assert cls is not None
    if not cls.__module__.startswith("transformers.") and not cls.__name__.endswith("ForQuestionAnswering"):
        return None
    return recognise_head(model, cls)


def _unpad(
    stack: nn.Module, all_blocks: set[nn.Module], feeds_decoder: bool, cuda_graph: bool, check: bool, undo: ExitStack
) -> str:
    """Returns how its layers run."""
    if not reaches_forward(stack):
        raise Refusal("its forward is replaced on this instance")
    plan = _plan_with_examples(stack)
    layers = {follow(stack, path): route for path, route in plan.routes.items()}
    for layer, route in layers.items():
        _install_once(layer, PackedLayer(), undo)
        for path in route.padded.keys() - {""}:
            _install_once(follow(layer, path), MixesTokens(), undo)
    is_all_blocks = all_blocks >= layers.keys()
    adapter = Unpadded(
        width=plan.width,
        is_causal=plan.is_causal,
        reads_first_token=plan.reads_first_token,
        is_all_blocks=is_all_blocks,
        feeds_decoder=feeds_decoder,
        check=check,
        cuda_graph=cuda_graph,
    )
    _install_once(stack, adapter, undo)
    words = ["unpadded" + _sizes_of(adapter, next(stack.parameters()))]
    if not is_all_blocks:
        words[0] += ", on its own code"
        padded = {type(follow(layer, path)).__name__ for layer, route in layers.items() for path in route.padded}
        words += [f"in {', '.join(sorted(padded))}, only the linear layers"] if padded else []
    return "; ".join([*words, "replayed as CUDA graphs on a GPU"] if cuda_graph else words)


def _sizes_of(adapter: Unpadded, weight: Tensor) -> str:
    """Returns the report's words for the rule in `Unpadded._gains`."""
    if not weight.is_cuda or forced_backend() is not None:
        return ""
    if adapter.cuda_graph or (adapter.is_all_blocks and not adapter.is_causal):
        return " and fused at any size"
    sizes = from_what_size(weight, adapter.width)
    return f" in training, and in inference {sizes}" if adapter.is_all_blocks else f" {sizes}"


def _plan_with_examples(stack: nn.Module) -> StackPlan:
    """A decoder is observed with a memory if its layers then attend to one."""
    parameters = inspect.signature(stock_forward(stack)).parameters
    if list(parameters)[1:2] != ["input_ids"] or "attention_mask" not in parameters:
        raise Refusal("it takes no input_ids and attention_mask")
    ids = "tensor", (BATCH, LENGTH), torch.int64, False
    arguments = (0, ids), ("attention_mask", ids), ("use_cache", False)
    candidates: list[Kinds] = [arguments]
    weight = next(stack.parameters())
    if "encoder_hidden_states" in parameters and getattr(stack.config, "is_encoder_decoder", False):
        memory = "tensor", (BATCH, OTHER, getattr(stack.config, "hidden_size", weight.shape[-1])), weight.dtype, True
        candidates.insert(0, (*arguments, ("encoder_hidden_states", memory)))
    layers = set(_layers_in(stack))
    refusal = Refusal()
    for candidate in candidates:
        try:
            observation = observe_stack(stack, Signature(candidate, weight.device, None, False), training=True)
        except Refusal as failure:
            refusal = failure
            continue
        return plan_stack(observation, layers.__contains__, reaches_forward)
    raise refusal


def _layers_in(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists, but for embeddings and other modules that have no children."""
    for child in module.children():
        is_list = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        if is_list and next(child.children(), None) is not None:
            yield child
        else:
            yield from _layers_in(child)


def _install_once(module: nn.Module, adapter: Adapter, undo: ExitStack) -> None:
    if not has_adapter(module, type(adapter)):
        install(module, adapter, undo)
