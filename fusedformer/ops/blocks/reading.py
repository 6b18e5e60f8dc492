"""A module's weights as a value, where reading them does all that calling it would do.

Classes must match exactly: a subclass may show a weight that is not all that it applies. Those of other packages are
first tried on a small example, so a release or a patch that computes something else is called.
"""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fusedformer._torch_compat import own_parameters
from fusedformer.kernels.calls import Norm
from fusedformer.log import log_once
from fusedformer.ops.blocks.projection import Lora, Projection
from fusedformer.ops.support.guard import is_patched, is_plain

Finding = TypeVar("Finding")

_DENSE_OR_ABSENT = Tensor, nn.Parameter, type(None)


def _is_stock(module: nn.Module, *classes: type[nn.Module]) -> bool:
    """Whether `module` is of exactly one of these classes of torch's, and a call of it runs torch's code alone."""
    cls = type(module)
    if cls not in classes or is_patched(cls.forward, cls.__module__):
        return False
    return cls.forward.__qualname__ == cls.__name__ + ".forward" and is_plain(module)


def _weight_and_bias(module: nn.Module) -> tuple[Any, Any] | None:
    """Return None if something computes them, or if they are sharded or quantised."""
    parameters = own_parameters(module)
    if "weight" not in parameters or ("bias" not in parameters and type(module) is not nn.RMSNorm):
        return None
    weight = parameters["weight"]
    bias = parameters.get("bias")
    return (weight, bias) if type(weight) in _DENSE_OR_ABSENT and type(bias) in _DENSE_OR_ABSENT else None


def read_norm(module: object) -> Norm | None:
    """Return the settings of an `nn.LayerNorm` or `nn.RMSNorm` over one axis, or None if it has to be called."""
    if not (isinstance(module, (nn.LayerNorm, nn.RMSNorm)) and _is_stock(module, nn.LayerNorm, nn.RMSNorm)):
        return None
    parameters = _weight_and_bias(module)
    if parameters is None or len(module.normalized_shape) != 1 or module.eps is None:
        return None
    return Norm(*parameters, module.eps, type(module) is nn.RMSNorm)


def read_projection(module: object) -> Projection | None:
    """Return the weights of a linear layer, or None if it has to be called.

    It reads `nn.Linear`, GPT-2's `Conv1D`, and PEFT's plain LoRA around either, as that is switched just now.
    """
    if type(module) is nn.Linear:
        parameters = _weight_and_bias(module) if _is_stock(module, nn.Linear) else None
        return None if parameters is None else Projection(*parameters)
    if not isinstance(module, nn.Module) or torch.compiler.is_compiling():  # which traces the call, and fuses it
        return None
    cls: Any = type(module)
    path = f"{cls.__module__}.{cls.__name__}"
    if path == "transformers.pytorch_utils.Conv1D" and is_plain(module) and _tried(_conv1d_is_linear, cls, cls.forward):
        parameters = _weight_and_bias(module)
        return None if parameters is None else Projection(*parameters, transposed=True)
    if path == "peft.tuners.lora.layer.Linear" and is_plain(module):
        example = _tried(_plain_lora_example, cls, cls.forward)
        return None if example is None else _read_lora_layer(module, example)
    return None


@functools.cache
def _tried(trial: Callable[[Any], Finding | None], cls: type, _forward: object) -> Finding | None:
    """Return what `trial` finds out about a class with this `forward`, or None if it fails."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # a new thread is free of the caller's modes
        outcome = pool.submit(trial, cls)
    finding = None if outcome.exception() else outcome.result()
    if not finding:
        log_once(f"{cls.__module__}.{cls.__name__} is called and not fused, because it does not compute what we expect")
    return finding


def _with_example_values(module: nn.Module) -> nn.Module:
    """Give values to a module that was built on the meta device. Drawing them would move torch's generator."""
    module.to_empty(device="cpu").double().requires_grad_(False)
    for index, parameter in enumerate(module.parameters()):
        parameter.copy_(_example_values(*parameter.shape).add(index).cos())
    return module


def _example_values(*shape: int) -> Tensor:
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64, device="cpu").view(shape).square().sin()


def _conv1d_is_linear(cls: Any) -> bool:
    with torch.device("meta"):
        layer = cls(5, 3)
    _with_example_values(layer)
    x = _example_values(2, 4, 3)
    return torch.allclose(layer(x), x @ layer.weight + layer.bias)


# PEFT

_ADAPTER = "default"
_READ_OR_HARMLESS = frozenset(
    (
        *vars(nn.Module()),
        *("base_layer", "lora_A", "lora_B", "lora_dropout", "scaling"),
        *("_active_adapter", "_disable_adapters", "merged_adapters"),
        *("r", "lora_alpha", "use_rslora"),  # these have gone into `scaling`
        *("in_features", "out_features", "fan_in_fan_out", "is_target_conv_1d_layer", "ephemeral_gpu_offload"),
    )
)


def _plain_lora_example(cls: Any) -> dict[str, Any] | None:
    """Return the other settings of a plain LoRA layer, if it computes what `Lora` says: on, off and merged."""
    import peft  # loaded already, since one of its layers is being read

    with torch.device("meta"):
        model = nn.ModuleDict({"layer": nn.Linear(3, 5)})
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=3, target_modules=["layer"]), model)
    layer: Any = _with_example_values(model["layer"])
    settings = {name: value for name, value in _settings(layer).items() if name not in _READ_OR_HARMLESS}

    x = _example_values(2, 4, 3)
    layer.lora_dropout[_ADAPTER] = nn.Tanh()  # shows where the dropout acts
    layer.scaling[_ADAPTER] = 0.7
    base = layer.base_layer(x)
    update = 0.7 * x.tanh() @ layer.lora_A[_ADAPTER].weight.T @ layer.lora_B[_ADAPTER].weight.T
    holds = type(layer) is cls and layer.active_adapters == [_ADAPTER] and torch.allclose(layer(x), base + update)
    layer.enable_adapters(False)
    holds = holds and layer.disable_adapters and torch.allclose(layer(x), base)
    layer.enable_adapters(True)
    layer.merge()
    holds = holds and layer.merged and torch.allclose(layer(x), layer.base_layer(x))
    return settings if holds else None


def _settings(layer: nn.Module) -> dict[str, Any]:
    return vars(layer) | dict(layer.named_children())


def _is_like_example(layer: nn.Module, adapter: str, example: dict[str, Any]) -> bool:
    """Whether all else about this adapter is as in plain LoRA. A variant such as DoRA shows here, whatever its name."""
    settings = _settings(layer)
    for name, plain in example.items():
        value: Any = settings.get(name)
        if isinstance(plain, (dict, nn.ModuleDict, nn.ParameterDict)) and type(value) is type(plain):
            value = value[adapter] if adapter in value else None  # noqa: SIM401 (a ModuleDict has no `get`)
            plain = plain[_ADAPTER] if _ADAPTER in plain else None  # noqa: SIM401
        if type(value) is not type(plain) or value != plain:
            return False
    return all(name in example or name in _READ_OR_HARMLESS for name, _ in layer.named_children())


def _read_lora_layer(layer: Any, example: dict[str, Any]) -> Projection | None:
    base = read_projection(layer.base_layer)
    adapters = [name for name in layer.active_adapters if name in layer.lora_A]
    if base is None or base.lora is not None or not all(_is_like_example(layer, name, example) for name in adapters):
        return None
    if layer.disable_adapters and layer.merged:  # its next call takes the update out of the weight
        return None
    if layer.disable_adapters or layer.merged or not adapters:
        return base
    if len(adapters) > 1:
        return None

    (name,) = adapters
    a = read_projection(layer.lora_A[name])
    b = read_projection(layer.lora_B[name])
    dropout = layer.lora_dropout[name]
    scale = layer.scaling[name]
    if a is None or b is None or not (_is_bare(a) and _is_bare(b)) or not isinstance(scale, (int, float)):
        return None
    if not _is_stock(dropout, nn.Dropout, nn.Identity):
        return None
    rate = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
    return base._replace(lora=Lora(a.weight, b.weight, float(scale), float(rate)))


def _is_bare(projection: Projection) -> bool:
    return projection.bias is None and projection.lora is None and not projection.transposed
