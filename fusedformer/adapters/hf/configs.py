"""Pointing one Hugging Face model's attention at the kernels, which is a setting of its configs."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fusedformer.adapters.hf.attention import NAMES, Replaced
from fusedformer.adapters.hf.source import branches_on_sdpa, eager_function, uses_interface
from fusedformer.adapters.report import Entry


def _configs_in(module: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in list(vars(module).items()) if isinstance(value, PreTrainedConfig))


def _obstacle(config: Any, holders: list[Any]) -> str | None:
    """Why the modules that hold this config keep their attention, if they must."""
    current = config._attn_implementation
    if current in NAMES.values():
        return None
    if current not in NAMES or (current == "sdpa" and ALL_ATTENTION_FUNCTIONS[current] is not sdpa_attention_forward):
        return f"the model has chosen its own implementation, {current}"
    if any(branches_on_sdpa(type(module).__module__) for module in holders):
        return "the model's code depends on the implementation's name"
    if current == "eager":
        if config.output_attentions:
            return "the config asks for attention weights"
        models = [module for module in holders if isinstance(module, PreTrainedModel)]
        attentions = list(filter(uses_interface, holders))
        if (
            not (models and all(model._supports_sdpa or model._supports_flash_attn for model in models))
            or not all(eager_function(module) and not hasattr(module, "sinks") for module in attentions)
            or getattr(config, "reorder_and_upcast_attn", False)
        ):
            return "the model's eager attention is not known to be the standard one"
    return None


def swap_attention(model: nn.Module, undo: ExitStack) -> list[Entry]:
    holders: dict[int, list[nn.Module]] = {}
    for module in model.modules():
        for _, config in _configs_in(module):
            holders.setdefault(id(config), []).append(module)
    entries, chosen = [], []
    for path, module in model.named_modules():
        if uses_interface(module):
            config = module.config
            obstacle = _obstacle(config, holders.get(id(config), []))
            entries.append(Entry(path, type(module).__name__, "attention", obstacle))
            if obstacle is None and config._attn_implementation in NAMES:
                chosen.append((module, config._attn_implementation))
        elif isinstance(module, PreTrainedModel) and not any(map(uses_interface, module.modules())):
            entries.append(Entry(path, type(module).__name__, "attention", "it does not use the attention interface"))
    if chosen:
        _copy_configs(model, undo)
    for module, name in chosen:
        function: Any = sdpa_attention_forward if name == "sdpa" else eager_function(module)
        vars(module)["replaced_attention"] = Replaced(name, function)
        undo.callback(delattr, module, "replaced_attention")
        _set_implementation(module.config, NAMES[name])
    return entries


def _copy_configs(model: nn.Module, undo: ExitStack) -> None:
    """Another model may hold the same config objects. What is shared within this one stays shared."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, config in _configs_in(module):
            setattr(module, name, copy.deepcopy(config, copies))
            undo.callback(setattr, module, name, config)


def _set_implementation(config: Any, name: str) -> None:
    config._attn_implementation_internal = name  # the public setter would also change every sub-config


def restore_attention(model: nn.Module) -> None:
    for module in model.modules():
        replaced = vars(module).pop("replaced_attention", None)
        config: Any = getattr(module, "config", None)
        if replaced is not None and config._attn_implementation in NAMES.values():
            _set_implementation(config, replaced.name)
